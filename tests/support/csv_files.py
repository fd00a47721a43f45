"""CSV files from their contents, and datasets as whole tables."""

import pyarrow as pa
from tuning import as_if_large

import raydata_feed as rf


def read_contents(folder, *contents, large=False, **options):
    paths = [folder / f"{index}.csv" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return rf.read_csv(as_if_large(paths) if large else paths, **options)


def table(data):
    with rf.load(data.batch(100_000), epochs=1, format="arrow") as loader:
        return pa.concat_tables(list(loader))


def columns(data):
    return table(data).to_pydict()
