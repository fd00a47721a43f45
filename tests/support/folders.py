"""Small files of each format, and folders of them."""

import io
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from raydata_feed.columns.origin import visible
from raydata_feed.formats.source import Block, Report

AS_STORE = fs.SubTreeFileSystem("/", fs.LocalFileSystem())  # it is listed and read by the code for stores


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def parquet_bytes(columns, schema=None):
    out = io.BytesIO()
    pq.write_table(pa.table(columns, schema), out)
    return out.getvalue()


def tar_bytes(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()


def rows_of(data):
    """The rows of a source's uncompressed files, without the cost of a feed."""
    source = data.pipeline.source
    blocks = [Block(shard, 0, size) for shard, size in enumerate(source.shards.sizes.tolist())]
    return [row for rows in source.read(blocks, Report()) for row in visible(rows).to_pylist()]
