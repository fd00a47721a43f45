"""What the tests of token, numpy and Arrow files share."""

import struct

import numpy as np
import pyarrow as pa

import raydata_feed as rf


def read_all(data):
    """One epoch as a table, and the feed's figures."""
    with rf.Feed(data.batch(10_000), epochs=1, max_skipped_share=1) as feed:
        tables = list(feed.loader(format="arrow"))
        return pa.concat_tables(tables), feed.stats()


def values(data, column):
    return read_all(data)[0][column].to_pylist()


def documents(count, seed=0):
    """Lists of 0 to 29 tokens from 1 up."""
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 60_000, length).tolist() for length in rng.integers(30, size=count)]


def write_megatron(prefix, documents, dtype="<u2"):
    """Each document becomes sequences of up to 8 tokens, so an empty one has none."""
    sequences, bounds = [], [0]
    for document in documents:
        sequences += [document[start : start + 8] for start in range(0, len(document), 8)]
        bounds.append(len(sequences))
    lengths = np.array(list(map(len, sequences)), "<i4")
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(bounds))
    prefix.with_suffix(".idx").write_bytes(header + b"".join(map(bytes, [lengths, pointers, np.array(bounds, "<i8")])))
    np.array([token for document in documents for token in document], dtype).tofile(prefix.with_suffix(".bin"))


def write_llmc(path, tokens, magic=20240520, version=1):
    path.write_bytes(struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0") + tokens.tobytes())


def write_arrow(path, table, rows=None, new=pa.ipc.new_stream, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
