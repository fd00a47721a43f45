"""CSV and JSON Lines, from a file to typed columns. Every side is given the types."""

import io
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import polars
import pyarrow as pa
import pyarrow.csv
import pyarrow.json

import raydata_feed as rf
from benchmarks import clicks
from benchmarks.parsers.contest import OURS, Case, Contest, decoder

ID_AND_TEXT = pa.schema({"id": pa.int64(), "text": pa.string()})
ARROW_BLOCK = pyarrow.csv.ReadOptions().block_size


def numbers(scale: float) -> pa.Table:
    return pa.table(clicks.columns(range(int(30_000 * scale))))


def prose(scale: float) -> pa.Table:
    """Documents of 20 to 400 words, with commas, quotes, line breaks and letters outside ASCII."""
    rng = np.random.default_rng(0)
    words = np.array(["the", "of", "window", "reader", "shuffles", "every", "row"] * 9 + ["so,", '"a"', "é", "end.\n"])
    texts = [" ".join(rng.choice(words, size)) for size in rng.integers(20, 400, int(10_000 * scale))]
    return pa.table([range(len(texts)), texts], schema=ID_AND_TEXT)


def as_csv(make: Callable[[float], pa.Table], scale: float) -> Case:
    table, file = make(scale), io.BytesIO()
    pyarrow.csv.write_csv(table, file)
    return Case(file.getvalue(), table, table.schema)


def as_jsonl(make: Callable[[float], pa.Table], scale: float) -> Case:
    table = make(scale)
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in table.to_pylist())
    return Case("".join(lines).encode(), table, table.schema)


def ours(read: Callable[..., Any], path: Path, schema: pa.Schema) -> Callable[[], pa.Table]:
    batches = decoder(read(path, types=dict(zip(schema.names, schema.types, strict=True))))
    return lambda: pa.Table.from_batches(batches()).select(schema.names)


def arrow_csv(path: Path, schema: pa.Schema) -> Callable[[], pa.Table]:
    read = pyarrow.csv.ReadOptions(use_threads=False)
    parse = pyarrow.csv.ParseOptions(newlines_in_values=pa.string() in schema.types)
    return partial(pyarrow.csv.read_csv, path, read, parse, pyarrow.csv.ConvertOptions(column_types=schema))


def arrow_json(path: Path, schema: pa.Schema) -> Callable[[], pa.Table]:
    read = pyarrow.json.ReadOptions(use_threads=False)
    return partial(pyarrow.json.read_json, path, read, pyarrow.json.ParseOptions(explicit_schema=schema))


def with_polars(read: Callable[..., Any], path: Path, schema: pa.Schema) -> Callable[[], Any]:
    return partial(read, path, schema=polars.DataFrame(schema.empty_table()).schema)


def with_orjson(path: Path, schema: pa.Schema) -> Callable[[], pa.Table]:
    def read() -> pa.Table:
        with path.open("rb", buffering=1 << 20) as file:
            return pa.Table.from_struct_array(pa.array(list(map(orjson.loads, file)), pa.struct(schema)))

    return read


def same(result: Any, table: pa.Table) -> bool:
    return bool(pa.table(result).cast(table.schema).equals(table))


def hard_csv() -> dict[str, Case]:
    head, tail = b"id,text\n" + b"1,a\n" * (ARROW_BLOCK // 4 - 3), b'2,"\r\nb"\n'  # the CR is a block's last byte
    texts = ["a"] * (head.count(b"\n") - 1)
    table = pa.table([[1] * len(texts) + [2], [*texts, "\r\nb"]], schema=ID_AND_TEXT)
    return {
        "a quoted CRLF across the first MiB's end": Case(head + tail, table, ID_AND_TEXT),
        "a row with too few fields": Case(b"id,text\n1,a\n2\n3,c\n", None, ID_AND_TEXT),
        "a file cut inside quotes": Case(b'id,text\n1,"a"\n2,"b c', None, ID_AND_TEXT),
        "1e40 as float32": Case(b"x\n1.5\n1e40\n", None, pa.schema({"x": pa.float32()})),
    }


def hard_jsonl() -> dict[str, Case]:
    integer, real = pa.schema({"x": pa.int64()}), pa.schema({"x": pa.float32()})
    return {
        "two objects on a line": Case(b'{"x":1}\n{"x":2}{"x":3}\n', None, integer),
        "a repeated key": Case(b'{"x":1}\n{"x":2,"x":3}\n', None, integer),
        "1e40 as float32": Case(b'{"x":1.5}\n{"x":1e40}\n', None, real),
        "text that is not UTF-8": Case(b'{"id":1,"text":"a"}\n{"id":2,"text":"\xff"}\n', None, ID_AND_TEXT),
    }


CSV = Contest(
    {OURS: partial(ours, rf.read_csv), "pyarrow.csv": arrow_csv, "polars": partial(with_polars, polars.read_csv)},
    {"numbers": partial(as_csv, numbers), "prose": partial(as_csv, prose)},
    hard_csv,
    same,
)
JSONL = Contest(
    {
        OURS: partial(ours, rf.read_jsonl),
        "pyarrow.json": arrow_json,
        "orjson": with_orjson,
        "polars": partial(with_polars, polars.read_ndjson),
    },
    {"numbers": partial(as_jsonl, numbers), "prose": partial(as_jsonl, prose)},
    hard_jsonl,
    same,
)
