"""Writes a dataset as shards."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from pathlib import Path
from typing import Literal

from raydata_feed import checks
from raydata_feed.columns.to_numpy import to_rows
from raydata_feed.dataset import Dataset
from raydata_feed.formats.example_encoding import encode_example
from raydata_feed.formats.tfrecord_writer import TFRecordWriter

SHARD_BYTES = 256 << 20


def write_tfrecord(
    dataset: Dataset,
    folder: str | os.PathLike[str],
    shards: int | None = None,
    *,
    prefix: str = "part",
    compression: Literal["gzip", "zlib"] | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Writes a dataset's first epoch as Examples, and returns the shards' paths. Read in order, they give its rows.

    The shards hold equal numbers of rows; by default there is one for every 256 MiB. None gets its name until all are
    complete. Shards with the same prefix from an earlier call are an error, unless `overwrite` replaces them.
    """
    shards = None if shards is None else checks.whole("shards", shards, 1)
    if compression not in (None, "gzip", "zlib"):
        raise ValueError(f"compression is {compression!r}; it must be 'gzip', 'zlib' or None")
    if "://" in os.fsdecode(folder):
        raise ValueError(f"folder is {folder!r}, but shards are written to the local file system; give a local path")
    if not prefix or os.sep in prefix or prefix[0] in "._":
        raise ValueError(f"prefix is {prefix!r}; it must be the start of a file name that is not hidden")
    target = Path(folder).expanduser().absolute()
    target.mkdir(parents=True, exist_ok=True)
    pattern = re.compile(re.escape(prefix) + r"-\d+-of-\d+\.tfrecord(\.gz|\.zlib)?")
    earlier = sorted(path for path in target.iterdir() if pattern.fullmatch(path.name))
    if earlier and not overwrite:
        raise FileExistsError(f"{earlier[0]} exists, and would be read with the new shards. Pass overwrite=True")

    with tempfile.TemporaryDirectory(prefix=".", dir=target) as draft, open(Path(draft, "spool"), "w+b") as spool:
        # Equal shards in order need the number of rows, and a dataset may be one that can be read only once.
        count = 0
        with contextlib.closing(dataset._tables()) as tables:
            for table in tables:
                for row in to_rows(table):
                    payload = encode_example(row)
                    spool.writelines([len(payload).to_bytes(8, "little"), payload])
                    count += 1
        shards = shards or max(1, -(-spool.tell() // SHARD_BYTES))
        suffix = {None: "", "gzip": ".gz", "zlib": ".zlib"}[compression]
        names = [f"{prefix}-{index:05}-of-{shards:05}.tfrecord{suffix}" for index in range(shards)]
        spool.seek(0)
        for index, name in enumerate(names):
            with TFRecordWriter(Path(draft, name), compression=compression) as writer:
                for _ in range(count // shards + (index < count % shards)):
                    writer.write(spool.read(int.from_bytes(spool.read(8), "little")))
        for name in names:
            Path(draft, name).replace(target / name)
    for path in earlier:
        if path.name not in names:
            path.unlink()
    return [str(target / name) for name in names]
