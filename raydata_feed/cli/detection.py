"""Tells a format by a file's first bytes, then by its name, then by the look of its text."""

from __future__ import annotations

import codecs
import math
import os
import re
import struct
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.cli.flags import READERS
from raydata_feed.errors import DataError
from raydata_feed.formats.image_folder import image_type
from raydata_feed.formats.side_files import ANY_FORMAT, without_side_files
from raydata_feed.formats.signatures import compression_of, signature_of
from raydata_feed.formats.tfrecord.framing import TFRecordFraming
from raydata_feed.storage.base import Storage
from raydata_feed.storage.compression import head_of, spread
from raydata_feed.storage.listing import Found, storage_of
from raydata_feed.storage.tuning import DEFAULT

_FILES, _HEAD = 32, 32 << 10
_SUFFIXES = {
    "tfrecord": r"tfrecords?|tfrec|tfr",
    "parquet": r"parquet|parq|pq",
    "webdataset": r"tar|tgz|tzst|tbz2?|txz",
    "csv": r"csv|tsv|psv|tab",
    "jsonl": r"jsonl?|ndjson|ldjson",
    "images": r"jpe?g|png",
}
_AFTER_SUFFIX = r"(?:[-_.]\d+(?:-of-\d+)?)?(?:\.(?:gz|gzip|zlib|zz|z|zstd?|bz2|xz))?$"
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SIGNED = ("tfrecord", "parquet", "webdataset")  # the formats that their first bytes prove
_ONLY_CSV = {"names", "header", "na_values", "delimiter", "quote", "decimal", "thousands", "skip_rows", "trim"}
_ONLY_TEXT = {"skip_header_lines", "split_on_cr"}
_is_tfrecord = TFRecordFraming().is_plain


class Told(NamedTuple):
    format: str
    options: tuple[tuple[str, Any], ...] = ()  # what the file says of itself
    guessed: bool = False  # by the look of its text alone

    def __str__(self) -> str:
        return f"idx of dtype {self.options[0][1]}" if self.options else self.format


def data_files(found: list[Found], format: str) -> Storage:
    """The files that this format's reader would take."""
    return storage_of(without_side_files(found, READERS[format].__name__, quiet=True), DEFAULT)


def detect(files: list[Found], options: Collection[str], *, lenient: bool) -> Told:
    """The format of a few of the data files. Unless `lenient`, which takes the commonest, they must agree."""
    if "dtype" in options:
        return Told("fixed-length")
    storage = storage_of(without_side_files(files, ANY_FORMAT, quiet=True), DEFAULT)
    found = _tell_some(storage, options)
    votes = Counter(map(str, found.values()))
    tables = sum(told.format in (*_SIGNED, "csv") and not told.guessed for told in found.values())
    # Each image may have a caption and a label beside it, and other data may have a preview.
    if 3 * votes["images"] >= len(found) and votes["images"] > max(tables, 1):
        return Told("images")
    if len(votes) > 1:
        # Shards may have labels, previews or tables of metadata beside them, which their own reader leaves out.
        sizes = dict(zip(storage.paths, storage.sizes.tolist(), strict=True))
        main = max(found, key=lambda path: (found[path].format in _SIGNED, not found[path].guessed, sizes[path]))
        if found[main].format in _SIGNED:
            found = _tell_some(data_files(files, found[main].format), options)
        found = {path: told for path, told in found.items() if told.format != "images"}
        votes = Counter(map(str, found.values()))
    path = min(found, key=lambda path: (-votes[str(found[path])], found[path].guessed))
    for other, told in found.items():
        if str(told) != str(found[path]) and not lenient:
            raise ValueError(
                f"{path!r} is {found[path]}, but {other!r} is {told}; "
                "choose the files of one kind with a glob, or name their format with --format"
            )
    return found[path]


def _tell_some(storage: Storage, options: Collection[str]) -> dict[str, Told]:
    """The formats of a few files, by path. Raises if none can be told."""
    filled = np.flatnonzero(storage.sizes)
    shards = spread(filled if len(filled) else np.arange(len(storage.sizes)), _FILES).tolist()
    found, failure = {}, None
    for shard in shards:
        try:
            if told := _tell(storage, shard, options):
                found[storage.paths[shard]] = told
        except DataError as error:
            failure = failure or error
    if not found:
        fault = "the format cannot be told from the file's name or first bytes" if len(filled) else "the file is empty"
        fix = "name its format with --format, or give --dtype for fixed-length records"
        raise failure or DataError(f"{fault}; {fix}", storage.paths[shards[0]])
    return found


def idx_layout(storage: Storage, shard: int) -> tuple[Told, int] | None:
    """How to read a file in MNIST's idx format, and the number of records that its header declares."""
    head, compressed = _head(storage, shard)
    if len(head) < 8 or head[:2] != b"\0\0" or head[2] not in _IDX_TYPES or not 0 < head[3] <= len(head) // 4 - 1:
        return None
    count, *shape = struct.unpack_from(f">{head[3]}I", head, 4)
    base, header = _IDX_TYPES[head[2]], 4 + 4 * head[3]
    fits = storage.sizes[shard] == header + count * math.prod(shape) * np.dtype(base).itemsize
    if not (fits or compressed or "idx" in os.path.basename(storage.paths[shard]).lower()):
        return None  # pixels can start with these four bytes too
    dtype = [("image" if len(shape) > 1 else "item", base, tuple(shape))] if shape else base
    return Told("fixed-length", (("dtype", dtype), ("header_bytes", header))), count


def _head(storage: Storage, shard: int) -> tuple[bytes, bool]:
    """A file's first bytes after decompression, and whether it is compressed."""
    compression = compression_of(storage, shard)
    return head_of(storage, shard, compression, _HEAD), bool(compression)


def _tell(storage: Storage, shard: int, options: Collection[str]) -> Told | None:
    head, _ = _head(storage, shard)
    if _is_tfrecord(head):
        return Told("tfrecord")
    if head.startswith(b"PAR1") and not head[4:5].decode("latin-1").isprintable():
        return Told("parquet")
    if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
        return Told("webdataset")
    if image_type(head):
        return Told("images")
    if layout := idx_layout(storage, shard):
        return layout[0]
    for format, suffix in _SUFFIXES.items():
        if re.search(rf"\.(?:{suffix}){_AFTER_SUFFIX}", storage.paths[shard], re.IGNORECASE):
            return Told(format)
    if (signature := signature_of(head)) and not (signature.short or signature.stands_in):
        raise DataError(signature.cause(), storage.paths[shard])
    if _ONLY_CSV.intersection(options):
        return Told("csv")
    if _ONLY_TEXT.intersection(options):
        return Told("text")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return Told("csv", guessed=True)  # the one reader that takes it
    if not head or (re.search(rb"[\0-\x08\x0e-\x19]", head[:512]) and "encoding" not in options):
        return None
    text = head.removeprefix(codecs.BOM_UTF8).strip()
    if re.match(rb'(\[\s*)?\{\s*["}]', text):
        return Told("jsonl")
    return Told("csv" if _is_table(text) else "text", guessed=True)


def _is_table(text: bytes) -> bool:
    """Whether most lines have the same number of one delimiter, outside quotes."""
    lines = [line for line in re.sub(rb'"[^"]*"', b"x", text).splitlines() if line.strip()]
    for delimiter in b",\t;|":
        for count, alike in Counter(line.count(delimiter) for line in lines).most_common(1):
            if count and alike >= max(2, 0.75 * len(lines)):
                return True
    return False
