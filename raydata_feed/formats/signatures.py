"""What a file plainly is by its first bytes, so that a reader can name a file that is not its own."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from raydata_feed.errors import DataError
from raydata_feed.formats.tfrecord.framing import TFRecordFraming
from raydata_feed.storage.base import Ints, Storage
from raydata_feed.storage.compression import Compression, head_of, probe, spread

HEAD_BYTES = 512
_ALL_FILES = 256  # up to so many, every file is looked at
_SOME_FILES, _SOME_LOCAL_FILES = 32, 4096
_INFLATED_FILES = 2
_POINTER_BYTES = (100, 1024)


class Signature(NamedTuple):
    name: str
    start: bytes  # a regular expression
    fix: str
    readers: tuple[str, ...] = ()  # the kinds of source that take it
    short: bool = False  # whether plain numbers may start so too
    stands_in: bool = False  # whether it is what a failed download leaves in place of the data

    def cause(self, among_others: bool = False) -> str:
        leave_out = ", or leave it out with a glob" * (among_others and not self.stands_in)
        return f"this is {self.name}; {self.fix}{leave_out}"


_UNPACK, _OWN_FUNCTION = "unpack it", "convert it, or read it with from_files"
_ARRAYS = ("read_numpy", "read_tokens")
POINTER = Signature(
    "a Git LFS pointer, not the file that it stands for",
    rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n",
    "fetch the data with `git lfs pull`",
    stands_in=True,
)
WEB_PAGE = Signature(
    "an HTML or XML page, such as a server sends in place of a file that it refuses",
    rb"(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)?(?:(?i:<!doctype html|<html[\s>])|<Error>\s*<Code>)",
    "download the data again. To read web pages with read_text, end their names in .html",
    stands_in=True,
)
NPY = Signature("a NumPy .npy file", rb"\x93NUMPY[\1-\3]\0", "read it with read_numpy", _ARRAYS)
_TFRECORD = Signature(
    "a TFRecord file", b"", "read it with read_tfrecord", ("read_tfrecord", "read_tokens"), short=True
)
_SIGNATURES = (
    # First, since a tar starts with a member's name, which may be anything.
    Signature(
        "a tar archive", rb".{99}\0.{157}ustar[\0 ]", "unpack it, or read it with read_webdataset", ("read_webdataset",)
    ),
    POINTER,
    WEB_PAGE,
    NPY,
    Signature(
        "a git-annex pointer", rb"/annex/objects/\w+-s\d+-", "fetch the data with `git annex get`", stands_in=True
    ),
    Signature("a Parquet file", rb"PAR1[\x15\x16]", "read it with read_parquet", ("read_parquet",)),
    Signature("a NumPy .npz file", rb"PK\x03\x04.{26}[ -~]{1,200}\.npy", "read it with read_numpy", ("read_numpy",)),
    Signature("a zip archive", rb"PK\x03\x04", "unpack it, or save a workbook as CSV", ("read_numpy",)),
    Signature("a 7z archive", rb"7z\xbc\xaf\x27\x1c", _UNPACK),
    Signature("a RAR archive", rb"Rar!\x1a\x07", _UNPACK),
    Signature("an Arrow file", rb"ARROW1\0\0", "read it with read_arrow", ("read_arrow",)),
    Signature(
        "an Arrow stream",
        rb"\xff{4}...\0[\4-\x20]\0\0\0",
        "read it with read_arrow",
        ("read_arrow", "read_tokens"),
        short=True,
    ),
    Signature("the index of Megatron's tokens", rb"MMIDIDX\0\0", "read it with read_tokens", ("read_tokens",)),
    Signature(
        "a token file of llm.c",
        rb"(?:\x88\xd8\x34\x01[\1\2]|\xa1\xd9\x34\x01\x07)\0\0\0",
        "read it with read_tokens",
        ("read_tokens",),
    ),
    Signature("an HDF5 file", rb"\x89HDF\r\n", _OWN_FUNCTION),
    Signature("an Avro file", rb"Obj\x01.{1,3}avro\.", _OWN_FUNCTION),
    Signature("an SQLite database", rb"SQLite format 3\0", _OWN_FUNCTION),
    Signature("a PDF document", rb"%PDF-\d\.\d", _OWN_FUNCTION),
    Signature("an Excel workbook or another Office file", rb"\xd0\xcf\x11\xe0\xa1\xb1", "save it as CSV"),
    Signature("a pickle", rb"\x80(?:[\4\5]\x95|[\2\3][]}c(])", _OWN_FUNCTION, ("read_tokens",), short=True),
    Signature("a PNG image", rb"\x89PNG\r\n", "read it with read_images"),
    Signature(
        "a JPEG image", rb"\xff\xd8\xff[\xdb\xe0-\xef]", "read it with read_images", ("read_tokens",), short=True
    ),
)
_ANY = re.compile(b"|".join(b"(%b)" % signature.start for signature in _SIGNATURES), re.DOTALL)
_is_tfrecord = TFRecordFraming().is_plain


def signature_of(head: bytes) -> Signature | None:
    """What a file that starts with these bytes is. None for text, and for all that has no signature."""
    if _is_tfrecord(head):
        return _TFRECORD
    match = _ANY.match(head)
    return _SIGNATURES[match.lastindex - 1] if match and match.lastindex else None


def npy_header_bytes(head: bytes) -> int:
    """Where the values of a .npy file start."""
    start = 10 if head[6] == 1 else 12
    return start + int.from_bytes(head[8:start], "little")


def sampled_heads(storage: Storage) -> Iterator[tuple[int, bytes]]:
    """Files with their first bytes: all of a few, or a sample of many. The first and last come decompressed too."""
    shards = filled = np.flatnonzero(storage.sizes)
    if len(filled) > _ALL_FILES:
        # What a failed download leaves is small.
        smallest = filled[np.argsort(storage.sizes[filled], kind="stable")[: _SOME_FILES // 4]]
        shards = np.union1d(_some(storage, filled), smallest)
    yield from zip(shards.tolist(), storage.first_bytes(HEAD_BYTES, shards), strict=True)
    for shard in spread(filled, _INFLATED_FILES).tolist():
        with suppress(DataError):  # which its reader reports
            yield shard, head_of(storage, shard, compression_of(storage, shard), HEAD_BYTES)


def compression_of(storage: Storage, shard: int) -> Compression:
    """For a file whose format is still to be told."""
    return Compression(probe(storage, np.array([shard]), _is_tfrecord)[0])


def refuse_pointers(storage: Storage, is_data: Callable[[str], bool] = bool) -> None:
    """Raises for a Git LFS pointer whose path `is_data`. Only files of about its size are looked at."""
    least, most = _POINTER_BYTES
    small = np.flatnonzero((storage.sizes >= least) & (storage.sizes < most)).tolist()
    shards = _some(storage, np.array([shard for shard in small if is_data(storage.paths[shard])], np.int64))
    for shard, head in zip(shards.tolist(), storage.first_bytes(HEAD_BYTES, shards), strict=True):
        if signature_of(head) is POINTER:
            raise DataError(POINTER.cause(), storage.paths[shard])


def _some(storage: Storage, shards: Ints) -> Ints:
    return spread(shards, _SOME_LOCAL_FILES if storage.local else _SOME_FILES)
