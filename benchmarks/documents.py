"""The workloads of text: documents in JSON Lines and in Parquet, and chats with and without a function."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import by_hand
from benchmarks.by_hand import BATCH, ROWS
from benchmarks.digest import Batch
from benchmarks.sides import our_sides
from benchmarks.workload import Data, Workload

Row = dict[str, Any]

COUNT = 64_000
GROUP_ROWS = 1000
VOCABULARY = 20_000
WORD_BYTES = 6.5  # on average, with the space
BEYOND_ASCII = ("caf\u00e9", "it\u2019s", "\u2014")


def texts(sizes: np.ndarray, rng: np.random.Generator) -> list[str]:
    """Texts of about these sizes. One word in 50 ends a line or is quoted, and one in 1,000 is not ASCII."""
    letters = rng.integers(ord("a"), ord("z") + 1, (VOCABULARY, 9), np.uint8)
    words = [row[: 2 + index % 8].tobytes().decode() for index, row in enumerate(letters)]
    words[::100] = [f"{word}.\n" for word in words[::100]]
    words[1::100] = [f'"{word}"' for word in words[1::100]]
    words[2::1000] = rng.choice(BEYOND_ASCII, VOCABULARY // 1000).tolist()
    vocabulary = np.array(words, object)
    return [" ".join(vocabulary[rng.integers(VOCABULARY, size=int(size / WORD_BYTES))]) for size in sizes]


def documents(ids: range) -> list[Row]:
    rng = np.random.default_rng(ids.start)
    made = texts(rng.integers(500, 5500, len(ids)), rng)
    return [{"id": id, "text": text, "source": f"site-{id % 97}"} for id, text in zip(ids, made, strict=True)]


def chats(ids: range) -> list[Row]:
    rng = np.random.default_rng(ids.start)
    lengths = rng.integers(2, 7, len(ids))
    made = iter(texts(rng.integers(50, 550, lengths.sum()), rng))
    roles = ("user", "assistant")
    return [
        {"id": id, "messages": [{"role": roles[turn % 2], "content": next(made)} for turn in range(length)]}
        for id, length in zip(ids, lengths, strict=True)
    ]


def rendered(chat: Row) -> Row:
    """As a chat template does."""
    return {"id": chat["id"], "text": "".join(f"<{turn['role']}>{turn['content']}\n" for turn in chat["messages"])}


def write_shard(make: Callable[[range], list[Row]], fn: Callable[[Row], Row] | None, path: Path, ids: range) -> Batch:
    rows = make(ids)
    if path.suffix == ".parquet":
        from pyarrow import Table, parquet

        parquet.write_table(Table.from_pylist(rows), path, row_group_size=GROUP_ROWS)
    else:
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return by_hand.as_arrays(Data(path.parent), {ROWS: list(map(fn, rows)) if fn else rows})


def pipeline(fn: Callable[[Row], Row] | None, data: Data) -> Any:
    import raydata_feed as rf

    read = rf.read_parquet if data.shards[0].endswith(".parquet") else rf.read_jsonl
    shuffled = read(data.shards).shuffle(seed=0)
    return (shuffled.map(fn) if fn else shuffled).batch(BATCH)


def with_orjson(fn: Callable[[Row], Row] | None, path: str, rng: np.random.Generator) -> Iterator[Any]:
    """It shuffles lines and parses a batch at a time, which is quicker than holding a shard's objects."""
    from orjson import loads

    with open(path, "rb", buffering=1 << 20) as file:
        lines = file.readlines()
    order = rng.permutation(len(lines)).tolist()
    for start in range(0, len(lines), BATCH):
        rows = [loads(lines[index]) for index in order[start : start + BATCH]]
        yield {ROWS: list(map(fn, rows)) if fn else rows}


def with_pyarrow(path: str, rng: np.random.Generator) -> Iterator[Any]:
    from pyarrow import parquet

    table = parquet.ParquetFile(path).read()
    order = rng.permutation(table.num_rows)
    for start in range(0, len(order), BATCH):
        yield table.take(order[start : start + BATCH]).to_pydict()


def workload(
    name: str, make: Callable[[range], list[Row]], suffix: str, fn: Callable[[Row], Row] | None = None
) -> Workload:
    peer, read = ("pyarrow", with_pyarrow) if suffix == ".parquet" else ("orjson", partial(with_orjson, fn))
    sides = our_sides(partial(pipeline, fn)) | {peer: partial(by_hand.epochs, read)}
    write = partial(write_shard, make, fn)
    return Workload(name, 1, COUNT, write, sides, (peer,), exact=by_hand.as_arrays, suffix=suffix)


JSONL = workload("jsonl", documents, ".jsonl")
PARQUET_TEXT = workload("parquet-text", documents, ".parquet")
CHAT = workload("chat", chats, ".jsonl")
CHAT_MAP = workload("chat-map", chats, ".jsonl", rendered)
