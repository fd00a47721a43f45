"""Which files hold tokens, of what dtype, and where in each they lie."""

from __future__ import annotations

import os
import re
import struct
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from raydata_feed.errors import DataError, Option
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.numbered import Damage, NumberedSource
from raydata_feed.formats.numpy.files import NPY_MAGIC, Contents, Member, read_header
from raydata_feed.formats.side_files import has_telling_name, only_own
from raydata_feed.storage.base import Storage
from raydata_feed.storage.listing import NoFilesError, Path, Paths, entries, list_files
from raydata_feed.storage.remote.address import Address
from raydata_feed.storage.remote.requests import REFUSED
from raydata_feed.storage.selection import Selection
from raydata_feed.storage.tuning import TunedPaths, tuning_of

MEGATRON_MAGIC = b"MMIDIDX\0\0"
LLMC_DTYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}  # by magic and version
_LLMC_HEADER_BYTES = 1024
_LLMC_OTHERS = {20240326, 20240327, 20240328, 20240520, 20240522, 20240801, 20240803}  # models, tokenizers, tests
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_COMPRESSED = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08[\0-\x1f])|(?P<Zstandard>\(\xb5/\xfd)|(?P<xz>\xfd7zXZ\0)|(?P<bzip2>BZh[1-9]1AY&SY)"
)
_TOKEN_NAME = re.compile(r".*\.(bin|npy)([-_.]\d+)?(\.(gz|zst|xz|bz2))?", re.IGNORECASE)
_CACHE_NAME = re.compile(r"(doc|document|dataset|sample|shuffle)_(idx|index)\.npy$")  # as Megatron writes them
_HEAD_BYTES = 64


class Index(NamedTuple):
    """Megatron's `.idx` file: each sequence's length, then its byte offset, then each document's first sequence."""

    shard: int
    sequences: int
    bounds: int  # of documents, so one more than their number

    @property
    def places(self) -> tuple[int, int, int]:
        """Where those three tables start."""
        start = _INDEX_HEADER.size
        return start, start + 4 * self.sequences, start + 12 * self.sequences


class TokenFile(NamedTuple):
    dtype: np.dtype[Any]
    start: int  # the bytes before the first token
    tokens: int
    idx: Index | None = None


class TokenSource(NumberedSource):
    """What the ways of cutting tokens into rows share. All files have one dtype."""

    kind = "read_tokens"

    def __init__(self, paths: Paths, dtype: DTypeLike | None, *, on_error: OnError, key_column: str | None):
        given, paths = _token_dtype(dtype), with_partners(paths)
        listed = list_files(paths)
        indexes = {path: shard for shard, path in enumerate(listed.paths) if path.endswith(".idx")}
        rest = [shard for shard, path in enumerate(listed.paths) if path not in indexes]
        data = Selection(listed, [shard for shard in rest if not _CACHE_NAME.search(listed.paths[shard])] or rest)
        storage = only_own(data, paths, _own(data))
        for path in sorted(set(indexes) - {_index_path(path) for path in storage.paths})[:1]:
            raise DataError("the .bin file that this index describes is missing; copy it again", path)
        super().__init__(storage, on_error=on_error, key_column=key_column)
        read = {*storage.paths, *indexes}
        self.revisions = listed.revisions(np.flatnonzero([path in read for path in listed.paths]))
        self.indexes, heads = listed, storage.first_bytes(_HEAD_BYTES)

        def layout_of(shard: int) -> TokenFile:
            index = indexes.get(_index_path(storage.paths[shard]))
            if index is None:
                return _flat(storage, shard, heads[shard], given)
            return _indexed(listed, index, int(storage.sizes[shard]))

        self.files = self.examine(layout_of)
        self.dtype = next(iter(self.files.values())).dtype if given is None else given
        for shard, file in self.files.items():
            if file.dtype != self.dtype:
                other = "those of other files are" if given is None else "dtype is"
                fix = "read each kind as a dataset of its own" if given is None else "leave dtype out"
                raise DataError(f"its tokens are {file.dtype}, but {other} {self.dtype}; {fix}", storage.paths[shard])
        self.starts = self.by_shard({shard: file.start for shard, file in self.files.items()})

    def arguments(self) -> dict[str, object]:
        return super().arguments() | {"dtype": self.dtype.str}

    @staticmethod
    def schema_of(tokens: pa.Array) -> pa.Schema:
        return pa.schema([("tokens", tokens.type)])


def _token_dtype(given: DTypeLike | None) -> np.dtype[Any] | None:
    if given is None:
        return None
    with suppress(TypeError, ValueError):
        if np.dtype(given).kind in "iu":
            return np.dtype(given)
    raise TypeError(f"dtype is {given!r}; it must be an integer dtype, such as 'uint16' or 'uint32'")


def _index_path(path: str) -> str:
    """Empty for a file that can have none."""
    return path.removesuffix(".bin") + ".idx" if path.endswith(".bin") else ""


def _own(storage: Storage) -> list[bool]:
    """Bare tokens have no signature, so they are told from what lies beside them by name."""
    named = [bool(_TOKEN_NAME.fullmatch(path)) for path in storage.paths]
    return (
        named if any(named) else [not (has_telling_name(path) or path.endswith(".metadata")) for path in storage.paths]
    )


def with_partners(paths: Paths) -> Paths:
    """Megatron's data is named by its `.bin`, its `.idx` or the prefix that they share, and both files are needed."""

    def exists(entry: Path | Address) -> bool:
        try:
            return bool(list_files(TunedPaths([entry], tuning_of(paths))))
        except NoFilesError:
            return False
        except DataError as error:
            if error.cause.startswith(REFUSED):  # as a store that may not be listed answers for a missing file
                return False
            raise

    found: list[Path | Address] = []
    for entry in entries(paths):
        if not isinstance(entry, str | os.PathLike | Address):
            return paths  # for the listing to refuse
        text = entry.path if isinstance(entry, Address) else os.fspath(entry)
        if not text.endswith((".bin", ".idx")) and exists(entry):
            found.append(entry)
            continue
        names = [re.sub(r"\.(bin|idx)$", "", text) + suffix for suffix in (".bin", ".idx")]
        pair: list[Path | Address] = [
            replace(entry, path=name) if isinstance(entry, Address) else name for name in names
        ]
        found += pair if exists(pair[1]) else [entry]
    return TunedPaths(found, tuning_of(paths))


def _flat(storage: Storage, shard: int, head: bytes, given: np.dtype[Any] | None) -> TokenFile:
    path, size = storage.paths[shard], int(storage.sizes[shard])
    if head.startswith(NPY_MAGIC):
        header = read_header(Contents(storage, shard, Member(0, size, size)).read)
        if header.dtype.kind not in "iu" or len(header.shape) != 1:
            cause = f"it holds {header.dtype} of shape {header.shape}, and not one run of integers; use read_numpy"
            raise DataError(cause, path)
        header.check_size(size)
        return TokenFile(header.dtype, header.size, header.shape[0])
    if head[:8] in LLMC_DTYPES:
        dtype, count = np.dtype(LLMC_DTYPES[head[:8]]), int.from_bytes(head[8:12], "little")
        if size != (expected := _LLMC_HEADER_BYTES + count * dtype.itemsize):
            raise Damage(f"it has {size:,} bytes, but its {count:,} tokens take {expected:,}; copy it again")
        return TokenFile(dtype, _LLMC_HEADER_BYTES, count)
    if int.from_bytes(head[:4], "little") in _LLMC_OTHERS and head[5:8] == bytes(3):
        raise DataError("it is a file of llm.c, but not one of training tokens; leave it out of the paths", path)
    if other := _COMPRESSED.match(head):
        raise DataError(f"it is compressed with {other.lastgroup}, and tokens are read in place; unpack it", path)
    if given is None:
        raise DataError(
            "it does not say how wide its tokens are; pass " + Option("dtype", "uint16") + " for nanoGPT's files, "
            "or " + Option("dtype", "uint32") + " for a vocabulary of over 65,536. Megatron's .bin needs its .idx",
            path,
        )  # fmt: skip
    if size % given.itemsize:
        raise Damage(f"its {size:,} bytes are not a whole number of {given}; check dtype, or copy the file again")
    return TokenFile(given, 0, size // given.itemsize)


def _indexed(storage: Storage, shard: int, data_bytes: int) -> TokenFile:
    def number(offset: int, width: int) -> int:
        return int.from_bytes(storage.read(shard, offset, offset + width).tobytes(), "little", signed=True)

    head = storage.read(shard, 0, _INDEX_HEADER.size).tobytes().ljust(_INDEX_HEADER.size, b"\0")
    magic, version, code, sequences, bounds = _INDEX_HEADER.unpack(head)
    if (magic, version) != (MEGATRON_MAGIC, 1):
        raise Damage("its .idx file is not an index of Megatron's, version 1; copy or write it again")
    if code not in _INDEX_DTYPES:
        raise Damage(f"its .idx file gives the dtype code {code}, which is no integer type; write it again")
    index, dtype = Index(shard, sequences, bounds), np.dtype(_INDEX_DTYPES[code])
    _, pointers, documents = index.places
    # A multimodal index ends in a byte for each sequence.
    if int(storage.sizes[shard]) - documents - 8 * bounds not in (0, sequences):
        raise Damage(f"its .idx file has the wrong size for {sequences:,} sequences; copy it again")
    expected = number(documents - 8, 8) + number(pointers - 4, 4) * dtype.itemsize if sequences else 0
    if data_bytes != expected:
        raise Damage(
            f"it has {data_bytes:,} bytes, but its .idx file describes {expected:,}; copy both again", bounds - 1
        )
    if bounds > 1 and (number(documents, 8), number(documents + 8 * (bounds - 1), 8)) != (0, sequences):
        raise Damage("its .idx file has sequences that belong to no document; write it again", bounds - 1)
    return TokenFile(dtype, 0, data_bytes // dtype.itemsize, index)
