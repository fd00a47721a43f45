"""The workloads of token, numpy and Arrow files: rows of 2,048 token ids, and documents that are padded."""

import random
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import data_loader, flat_tokens, tokens
from benchmarks.digest import Batch
from benchmarks.flat_tokens import ROW
from benchmarks.sides import our_sides
from benchmarks.workload import Data, Epochs, Side, Workload

Documents = tuple[np.ndarray, np.ndarray]  # their lengths, and all their tokens


def ours(reader: str, *arguments: Any, padded: bool = False, **options: Any) -> dict[str, Side]:
    def pipeline(data: Data) -> Any:
        import raydata_feed as rf

        rows = getattr(rf, reader)(data.shards, *arguments, **options).shuffle(seed=0)
        return rows.padded_batch(tokens.BATCH) if padded else rows.batch(flat_tokens.BATCH)

    return our_sides(pipeline)


def write_rows(save: Callable[[Path, np.ndarray], object], path: Path, ids: range) -> Batch:
    rows = (tokens.VOCABULARY ** np.random.default_rng(ids.start).random((len(ids), *ROW.shape))).astype(ROW.base)
    save(path, rows)
    return {"tokens": rows}


def as_tokens(data: Data, batch: Batch) -> Batch:
    (column,) = batch.values()
    return {"tokens": column}


def rows_workload(
    name: str, count: int, save: Callable, load: Callable, sides: dict[str, Side], suffix: str
) -> Workload:
    sides = sides | data_loader.whole_shard_sides(lambda path: {"tokens": np.asarray(load(path))}, flat_tokens.BATCH)
    write = partial(write_rows, save)
    return Workload(name, 1, count, write, sides, ("dataloader-serial",), exact=as_tokens, suffix=suffix)


def write_documents(save: Callable[[Path, Documents], object], path: Path, ids: range) -> Batch:
    rng = np.random.default_rng(ids.start)
    lengths = rng.integers(16, 512, len(ids), np.int32)
    values = (tokens.VOCABULARY ** rng.random(lengths.sum())).astype(np.int32)
    save(path, (lengths, values))
    return padded((lengths, values))


def padded(documents: Documents) -> Batch:
    lengths, values = documents
    rows = np.zeros((len(lengths), lengths.max()), values.dtype)
    rows[np.arange(rows.shape[1], dtype=np.int32) < lengths[:, None]] = values
    return {"tokens": rows}


def save_megatron(path: Path, documents: Documents) -> None:
    lengths, values = documents
    values.tofile(path)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 4, len(lengths), len(lengths) + 1)
    tables = lengths, (np.cumsum(lengths) - lengths) * values.itemsize, np.arange(len(lengths) + 1)
    path.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))


def megatron_on_memmap(data: Data) -> Epochs:
    places = []
    for path in (Path(shard) for shard in data.shards if shard.endswith(".bin")):
        index, values = np.memmap(path.with_suffix(".idx"), mode="r"), np.asarray(np.memmap(path, np.int32, "r"))
        lengths = np.frombuffer(index, np.int32, struct.unpack_from("<Q", index, 18)[0], 34).tolist()
        starts = (np.frombuffer(index, np.int64, len(lengths), 34 + 4 * len(lengths)) // values.itemsize).tolist()
        places += [(values, start, length) for start, length in zip(starts, lengths, strict=True)]

    def batch(indices: np.ndarray) -> Batch:
        chosen = [places[index] for index in indices.tolist()]
        rows = np.zeros((len(chosen), max(length for _, _, length in chosen)), np.int32)
        for row, (values, start, length) in enumerate(chosen):
            rows[row, :length] = values[start : start + length]
        return {"tokens": rows}

    while True:
        order = np.random.default_rng().permutation(len(places))
        yield (batch(order[start : start + tokens.BATCH]) for start in range(0, len(order), tokens.BATCH))


def save_arrow(path: Path, documents: Documents, feather: bool) -> None:
    import pyarrow as pa

    lengths, values = documents
    table = pa.table({"tokens": pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), values)})
    options = pa.ipc.IpcWriteOptions(compression="lz4" if feather else None)
    with (pa.ipc.new_file if feather else pa.ipc.new_stream)(path, table.schema, options=options) as writer:
        writer.write_table(table, 65_536 if feather else 1000)


def on_pyarrow(data: Data, feather: bool) -> Epochs:
    import pyarrow as pa

    def batches() -> Iterator[Batch]:
        for path in random.sample(data.shards, len(data.shards)):
            column = (pa.ipc.open_file if feather else pa.ipc.open_stream)(pa.memory_map(path)).read_all()["tokens"]
            (mixed,) = column.take(np.random.default_rng().permutation(len(column))).chunks
            offsets, values = mixed.offsets.to_numpy(), mixed.values.to_numpy()
            for start in range(0, len(mixed), tokens.BATCH):
                edges = offsets[start : start + tokens.BATCH + 1]
                yield padded((np.diff(edges), values[edges[0] : edges[-1]]))

    while True:
        yield batches()


def documents_workload(name: str, reader: str, save: Callable, peers: dict[str, Side], suffix: str) -> Workload:
    write, sides = partial(write_documents, save), ours(reader, padded=True) | peers
    return Workload(name, 1, 200_000, write, sides, tuple(peers), exact=tokens.exact, suffix=suffix)


WORKLOADS = [
    rows_workload(
        "token-windows",
        48_000,
        lambda path, rows: rows.tofile(path),
        lambda path: np.memmap(path, ROW, "r"),
        ours("read_tokens", *ROW.shape, dtype=ROW.base) | {"memmap": flat_tokens.on_memmap},
        ".bin",
    ),
    rows_workload("npy", 48_000, np.save, partial(np.load, mmap_mode="r"), ours("read_numpy"), ".npy"),
    rows_workload("npz", 24_000, np.savez_compressed, lambda path: np.load(path)["arr_0"], ours("read_numpy"), ".npz"),
    documents_workload("megatron", "read_tokens", save_megatron, {"memmap": megatron_on_memmap}, ".bin"),
    *(
        documents_workload(
            name,
            "read_arrow",
            partial(save_arrow, feather=name == "feather"),
            {"pyarrow": partial(on_pyarrow, feather=name == "feather")},
            f".{name}",
        )
        for name in ("arrow", "feather")
    ),
]
