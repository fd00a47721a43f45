"""Targets for the compiled loops that move decoded rows: gathering and padding."""

import numpy as np
import pyarrow as pa

from raydata_feed import _native
from raydata_feed.columns.buffers import ragged, tensor, wrap
from raydata_feed.columns.gathering import gather
from raydata_feed.columns.padding import filling, pad


def column(case, draw, count):
    """Numbers, tensors or ragged rows of either, each level a slice of something longer."""

    def sliced(make, count):
        before = case.choice([0, 0, 3])
        return make(before + count).slice(before)

    def items(count, depth):
        if not depth:
            return sliced(lambda n: wrap(draw.integers(99, size=n).astype(dtype)), count)
        size = case.choice([1, 2, 3, 16, 70] if depth == 1 else [1, 2])
        return sliced(lambda n: tensor(items(n * size, depth - 1), (n, size)), count)

    def lists(count):
        lengths = draw.integers(case.choice([1, 3, 80]), size=count)
        return ragged(lengths, items(int(lengths.sum()), case.choice([0, 0, 1])))

    dtype = case.choice(["u1", "i2", "f4", "i8"])
    return sliced(lists, count) if case.one_in(2) else items(count, case.randrange(3))


def check_copies(case):
    draw, count = np.random.default_rng(case.getrandbits(64)), case.choice([1, 9, 300])
    rows = pa.RecordBatch.from_arrays([array := column(case, draw, count)], ["a"])
    values, cuts = array.to_pylist(), sorted(case.choices(range(count + 1), k=3))
    pieces = [rows.slice(start, stop - start) for start, stop in zip([0, *cuts], [*cuts, count], strict=True)]
    order = draw.integers(count, size=case.choice([1, count, 2 * count]), dtype=np.uint32)
    chunks = gather(pieces, order, case.randint(1, len(order)))
    assert [value for chunk in chunks for value in chunk["a"].to_pylist()] == [values[row] for row in order]

    exported = tuple(piece.__arrow_c_array__() for piece in pieces)
    ways = [_native.gather_column(exported, 0, order, len(order), way, pa.allocate_buffer) for way in (False, True)]
    assert ways[0] == ways[1]
    order[-1] = count + case.choice([0, 1 << 31])
    try:
        _native.gather_column(exported, 0, order, 1, True, pa.allocate_buffer)
    except ValueError:
        case.counts.update(refused=1, rows=1 + len(order))
    else:
        raise AssertionError("a row past the end was taken")

    if pa.types.is_large_list(array.type) and pa.types.is_primitive(array.type.value_type):
        width = max(map(len, values)) + case.choice([1, 90])
        padded = pad(array, [width], filling(7, array.type.value_type))
        assert padded.to_pylist() == [row + [7] * (width - len(row)) for row in values]
