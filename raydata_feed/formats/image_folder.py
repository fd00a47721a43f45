"""A folder with one folder of images for each class. Each file is a shard, and holds one row."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import running_total, strings, wrap
from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DOTS, DataError, Option
from raydata_feed.formats.file_source import FileSource, OnError
from raydata_feed.formats.side_files import report_left_out
from raydata_feed.formats.signatures import refuse_pointers
from raydata_feed.formats.source import Block, Report, Sample, Shards
from raydata_feed.ordering import IMAGE_SAMPLE_BYTES, IMAGE_SAMPLE_FILES
from raydata_feed.storage.base import PASSED_OVER, Ints, Storage, shared_folder
from raydata_feed.storage.listing import Found, NoFilesError, Paths, entries, folders_named

FILE_BYTES = 1 << 30  # the largest file that becomes one value

# Types that decode_image refuses are rows too: the user may decode them, and otherwise gets an error for each.
_IMAGE_SUFFIX = re.compile(
    r"jpe?g|jpe|jfif?|pjpeg|mpo|a?png|gif|bmp|dib|webp|tiff?|avif|hei[cf]|jxl|jp2|j2k|p[bgpnfa]m|tga|pcx|ico|psd|svg"
    r"|exr|hdr|qoi|dds|dcm|dng|cr[23]|nef|arw|orf|raf|rw2"
)
_OTHER_SUFFIX = re.compile(r"txt|md|csv|tsv|jsonl?|xml|ya?ml|html?|xmp|np[yz]|mat")  # often one beside each image
_IN_THUMBNAILS = re.compile(r"(.*/)_?thumb(?:nail)?s/[^/]*", re.IGNORECASE | re.DOTALL)
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{4}\0{4}",
    "WebP": rb"RIFF.{4}WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "HEIF": rb".{4}ftyp(?:hei[cx]|mif1)",
    "AVIF": rb".{4}ftypavi[fs]",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%b>%b)" % (name.encode(), text) for name, text in _SIGNATURES.items()), re.S)
_SIGNATURE_BYTES = 12


def image_type(data: bytes | memoryview) -> str | None:
    """The name of the image format that `data` starts like."""
    match = _SIGNATURE.match(data)
    return match.lastgroup if match else None


def too_large(size: int) -> str:
    return f"the file has {size:,} bytes, and the limit for one value is {FILE_BYTES:,}; split or remove it"


def read_whole(storage: Storage, files: Ints) -> pa.Array:
    """The bytes of these files, as a column."""
    sizes = storage.sizes[files]
    offsets = running_total(sizes)
    data = np.empty(offsets[-1], np.uint8)
    storage.read_ranges(files, np.zeros_like(sizes), sizes, data, offsets[:-1])
    return pa.Array.from_buffers(pa.large_binary(), len(files), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


class ImageFolderSource(FileSource):
    kind, placed = "read_images", True

    def __init__(self, root: Paths, classes: Iterable[str] | None, *, on_error: OnError, key_column: str | None):
        named, given = None if classes is None else _checked(classes), entries(root)
        super().__init__(given, on_error=on_error, key_column=key_column)
        self._files = _images_among(self.storage)
        if not len(self._files):
            raise NoFilesError(f"no file in {given[0]!s} is an image; check the path, and unpack any archives")
        images = [self.storage.paths[file] for file in self._files.tolist()]
        self.names, self.classes, self._labels = _labelled(images, folders_named(given), named)
        self._sizes = self.storage.sizes[self._files]
        # A shard of size zero would be in no block, and an empty file must be reported, not lost.
        self.shards = Shards(self.names, np.maximum(self._sizes, 1), np.zeros(len(self.names), np.bool_))
        self.set_columns(pa.schema({"image": pa.large_binary(), "label": pa.int64(), "path": pa.large_string()}))

    def choose_files(self, found: list[Found]) -> list[Found]:
        """Other files than images are passed over later, by their suffix or content."""
        return [_without_thumbnails(each) for each in found]

    def check_formats(self) -> None:
        """Any other file that is named like an image is a row, which decode_image can report or skip."""
        refuse_pointers(self.storage, _has_image_suffix)

    def arguments(self) -> dict[str, object]:
        return {"classes": self.classes}

    def stored(self) -> tuple[Ints, Ints]:
        return self._sizes, self.storage.modified[self._files]

    def known_count(self) -> int | None:
        return len(self.names) if self._sizes.max() <= FILE_BYTES else None

    def row_counts(self) -> Ints:
        return np.ones_like(self._sizes)

    def sample(self) -> Sample:
        shards = np.unique(np.arange(IMAGE_SAMPLE_FILES) * len(self.names) // IMAGE_SAMPLE_FILES)
        shards = shards[self._sizes[shards] <= FILE_BYTES]
        shards = shards[:: 1 + int(self._sizes[shards].sum()) // IMAGE_SAMPLE_BYTES]
        return Sample(self._rows(shards), float(self.shards.sizes[shards].sum()))

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        shards = np.array([shard for shard, start, _ in blocks if not start], np.int64)
        fits = self._sizes[shards] <= FILE_BYTES
        for shard in shards[~fits].tolist():
            self.reject(shard, 0, too_large(int(self._sizes[shard])), report)
        shards = shards[fits]
        batch = np.cumsum(self._sizes[shards]) // self.storage.tuning.batch_bytes
        if len(shards):
            yield from map(self._rows, np.split(shards, np.flatnonzero(np.diff(batch)) + 1))

    def place(self, shard: int, offset: int) -> tuple[str | None, int]:
        return self.storage.paths[self._files[shard]], offset

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        return DataError(cause, self.storage.paths[self._files[shard]])

    def _rows(self, shards: Ints) -> Rows:
        paths = strings([self.names[shard] for shard in shards.tolist()])
        columns = [read_whole(self.storage, self._files[shards]), wrap(self._labels[shards]), paths]
        rows = pa.RecordBatch.from_arrays(columns, names=["image", "label", "path"])
        return self.finish(rows, shards, np.zeros_like(shards))


def _checked(classes: Iterable[str]) -> tuple[str, ...]:
    if isinstance(classes, str | set | frozenset | dict) or not isinstance(classes, Iterable):
        raise TypeError(f"classes is a {type(classes).__name__}; it must be a list of folder names in label order")
    names = tuple(classes)
    for name, count in Counter(names).items():
        if not isinstance(name, str):
            raise TypeError(f"classes holds {name!r}; each class must be the name of a folder, as a str")
        if count > 1:
            raise ValueError(f"classes holds {name!r} {count} times; name each class once")
    return tuple(map(str, names))


def _has_image_suffix(path: str) -> bool:
    return _IMAGE_SUFFIX.fullmatch(path.rpartition(".")[2].lower()) is not None


def _without_thumbnails(found: Found) -> Found:
    """Leaves out a folder such as `thumbs` that lies beside images. Beside folders alone, it may be a class."""
    inside = {
        path: match[1] for path in found.files if "humb" in path.lower() and (match := _IN_THUMBNAILS.match(path))
    }
    if not inside or not found.folders:
        return found
    with_images = {path[: path.rfind("/") + 1] for path in found.files if _has_image_suffix(path)}
    thumbnails = {path for path, parent in inside.items() if parent in with_images}
    report_left_out(sorted(thumbnails), "thumbnails")
    return found._replace(files={path: file for path, file in found.files.items() if path not in thumbnails})


def _images_among(storage: Storage) -> Ints:
    """The files that are images: by suffix or, where that says nothing, by their first bytes."""
    suffixes = [path[path.rfind(".") + 1 :].lower() if "." in path[-6:] else "" for path in storage.paths]
    images = {suffix for suffix in set(suffixes) if _IMAGE_SUFFIX.fullmatch(suffix)}
    known = images | {suffix for suffix in set(suffixes) if _OTHER_SUFFIX.fullmatch(suffix)}
    chosen = np.array([suffix in images for suffix in suffixes])
    doubtful = np.flatnonzero(np.array([suffix not in known for suffix in suffixes]) & (storage.sizes > 0))
    chosen[doubtful] = [image_type(head.data) is not None for head in storage.read_heads(doubtful, _SIGNATURE_BYTES)]
    return np.flatnonzero(chosen)


def _labelled(
    images: list[str], given: dict[str, list[str]], classes: tuple[str, ...] | None
) -> tuple[list[str], tuple[str, ...], Ints]:
    """Each image's name below the folder that holds all roots, the class names, and each image's label."""
    folders = set(given)
    parents = [image[: image.rfind("/") + 1] for image in images]
    # Folders that hold nothing but loose images cannot be roots, so they are the classes themselves.
    if len(folders) > 1 and folders.issuperset(parents):
        roots, possible = set(), folders
    else:
        roots, possible = folders, set().union(*given.values())
    homes = _class_folders(parents, roots)
    names = {parent: os.path.basename(home[:-1]) for parent, home in homes.items()}
    found = set(names.values())
    if classes is None:
        classes = tuple(sorted(found))
        if len(found) == 1 and len(distinct := sorted(set(homes.values()))) > 1:
            raise ValueError(
                f"{distinct[0]!r} and {distinct[1]!r} would both be the only class, {classes[0]!r}. Give the folder "
                "that holds the class folders as root or, if there is only that class, pass "
                + Option("classes", list(classes))
            )
        # Counting such a folder, or not, would be a guess that shifts every later label.
        for folder in sorted(possible):
            name = os.path.basename(folder[:-1])
            if name not in found and not PASSED_OVER.fullmatch(name):
                raise ValueError(
                    f"the folder {folder[:-1]!r} holds no image, so it is not clear whether it is a class. "
                    "Name the classes with " + Option("classes", [DOTS]) + ", or remove it"
                )
    labels = {name: label for label, name in enumerate(classes)}
    for parent, name in names.items():
        if name not in labels:
            raise ValueError(
                f"the folder {homes[parent][:-1]!r} holds images, but classes does not name it. "
                "Name every class, and leave out those you do not want with filter"
            )
    shared = len(shared_folder([home[:-1] for home in homes.values()]))
    return [image[shared:] for image in images], classes, np.array([labels[names[p]] for p in parents], np.int64)


def _class_folders(parents: list[str], roots: set[str]) -> dict[str, str]:
    """For each folder that holds images, the folder just below its root, or itself if it has none. All end in '/'."""
    homes = {}
    for parent in dict.fromkeys(parents):
        above = [parent[: slash.end()] for slash in re.finditer("/", parent) if parent[: slash.end()] in roots]
        if len(above) > 1:
            raise ValueError(f"the root {above[1]!r} lies in the root {above[0]!r}; give only one of them")
        if above == [parent]:
            raise ValueError(
                f"the images right in {parent!r} are in no class folder. Move them into one, or give the "
                "folder above as root. For images without labels, list their paths and use load_files"
            )
        homes[parent] = parent[: parent.index("/", len(above[0])) + 1] if above else parent
    depths = {home.count("/"): home for home in homes.values()}
    if len(depths) > 1 and any(os.path.join(os.path.dirname(home[:-1]), "") not in roots for home in homes.values()):
        raise ValueError(
            f"the images in {depths[min(depths)]!r} and {depths[max(depths)]!r} lie at different depths, so it "
            "is not clear which folders are the classes; give the folder that holds the class folders as root"
        )
    return homes
