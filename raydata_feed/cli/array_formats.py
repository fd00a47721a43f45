"""Tells token, numpy and Arrow files. Their readers pass over what lies beside them, so a few files settle it."""

from __future__ import annotations

import os
from collections.abc import Collection

import numpy as np

from raydata_feed.errors import DataError
from raydata_feed.formats.arrow.messages import FILE_MAGIC, MARKER
from raydata_feed.formats.numpy.files import NPY_MAGIC, ZIP_MAGIC
from raydata_feed.formats.signatures import compression_of
from raydata_feed.formats.tokens.files import LLMC_DTYPES, MEGATRON_MAGIC, with_partners
from raydata_feed.storage.base import Storage
from raydata_feed.storage.compression import head_of, spread
from raydata_feed.storage.listing import list_files

_FILES = 32
_BESIDE = (".json", ".md", ".txt", ".yaml", ".yml", ".py", ".pkl", ".log", ".bin")


def array_format(paths: list[str], options: Collection[str]) -> str | None:
    """The format, if the options or the files are those of one of these three."""
    if {"length", "overlap", "eos", "bos"}.intersection(options):
        return "tokens"
    if "split" in options:
        return "arrow"
    if "dtype" in options:
        return None
    storage, found = list_files(with_partners(paths)), set()
    for shard in spread(np.flatnonzero(storage.sizes), _FILES).tolist():
        name = os.path.basename(storage.paths[shard]).lower()
        try:
            format = _tell(name, _head(storage, shard))
        except DataError:  # the reader says what is wrong with it
            continue
        if format or not name.endswith(_BESIDE):
            found.add(format)
    if "tokens" in found:  # Megatron keeps its caches beside its data, as .npy files
        found.discard("numpy")
    return found.pop() if len(found) == 1 else None


def _head(storage: Storage, shard: int) -> bytes:
    head = storage.read(shard, 0, len(MEGATRON_MAGIC)).tobytes()
    if head.startswith(ZIP_MAGIC):
        return head
    return head_of(storage, shard, compression_of(storage, shard), len(MEGATRON_MAGIC))


def _tell(name: str, head: bytes) -> str | None:
    if head.startswith(NPY_MAGIC) or (head.startswith(ZIP_MAGIC) and name.endswith(".npz")):
        return "numpy"
    if head == MEGATRON_MAGIC or head[:8] in LLMC_DTYPES:
        return "tokens"
    is_stream = head.startswith(MARKER) and head[7:8] == b"\0" and head[4] % 8 == 0  # a short header, padded to 8
    if head.startswith(FILE_MAGIC) or is_stream or name.endswith((".arrow", ".arrows", ".feather")):
        return "arrow"
    return {"npy": "numpy", "npz": "numpy"}.get(name.rpartition(".")[2])
