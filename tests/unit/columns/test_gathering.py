import pickle

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf
from raydata_feed import _native
from raydata_feed.columns.from_python import from_columns, from_rows
from raydata_feed.columns.gathering import gather
from raydata_feed.runtimes.ray.stored import storable


@pytest.mark.parametrize("seed", range(6))
def test_gather_equals_take(seed):
    draw = np.random.default_rng(seed)

    def row():
        count = int(draw.integers(90))
        return {
            "number": count,
            "blob": draw.bytes(3 * count),
            "text": "é" * 2 * count,
            "tensor": draw.integers(99, size=(5, 3, 4), dtype=np.int16),
            "flags": draw.random(100) < 0.5,
            "tokens": draw.integers(99, size=count),
            "frames": draw.random((count, 2)).astype(np.float32),
            "nested": [[count] * 9] * count,
            "gaps": None if count < 5 else draw.random(20),
            "inner gaps": [None if count < 5 else count] * 20,
        }

    whole = from_rows([row() for _ in range(200)])
    cuts = sorted(draw.integers(200, size=5))
    pieces = [whole.slice(start, stop - start) for start, stop in zip(cuts, [*cuts[1:], 200], strict=True)]
    order = draw.permutation(200 - cuts[0]).astype(np.uint32)
    chunks = gather(pieces, order, 37)
    for chunk in chunks:
        chunk.validate(full=True)
    rows = whole.slice(cuts[0]).to_pylist()
    assert pa.concat_batches(chunks).to_pylist() == [rows[index] for index in order]

    for rows in (whole, whole.append_column("a", whole["tensor"]).append_column("b", whole["gaps"])):
        stored = pickle.dumps(storable(rows.slice(151, 9)))
        assert pickle.loads(stored).to_pylist() == rows.to_pylist()[151:160]
        assert len(stored) < rows.nbytes / 8


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 63, 64, 700])
def test_a_result_larger_than_the_cache_is_the_same(width):
    draw = np.random.default_rng(width)
    values, lengths = draw.integers(256, size=(1500, width), dtype=np.uint8), draw.integers(2 * width, size=1500)
    whole = from_columns({"fixed": values, "ragged": [draw.bytes(length) for length in lengths]})
    order = draw.permutation(1500).astype(np.uint32)
    pieces = [whole.slice(0, 3), whole.slice(3, 0), whole.slice(3, 700), whole.slice(703)]
    assert pa.concat_batches(gather(pieces, order, 401, cache_bytes=0)).equals(whole.take(order))


@pytest.mark.parametrize(("column", "row", "chunk_rows"), [(1, 0, 1), (-1, 0, 1), (0, 4, 1), (0, 0, 0)])
def test_a_gather_out_of_bounds_is_refused(column, row, chunk_rows):
    exported = (from_columns({"id": np.arange(4)}).__arrow_c_array__(),)
    with pytest.raises(ValueError, match="outside"):
        _native.gather_column(exported, column, np.array([row], np.uint32), chunk_rows, False, pa.allocate_buffer)


def test_tensors_stay_with_their_rows():
    """pyarrow's take and filter misplace the rows of a slice of nested fixed-size lists."""
    data = rf.from_arrays({"id": np.arange(500), "x": np.arange(500).repeat(6).reshape(-1, 2, 3)}).shuffle()
    batches = list(data.filter(lambda row: row["id"] % 3).batch(7, remainder="pad"))
    assert len(batches) == 48
    assert all((batch["x"] == batch["id"][:, None, None]).all() for batch in batches)
    with rf.load(data.batch(7), format="arrow") as loader:
        rows = [row for table in loader for row in table.take([2, 0]).to_pylist()]
    assert [row["x"][1][2] for row in rows] == [row["id"] for row in rows]
