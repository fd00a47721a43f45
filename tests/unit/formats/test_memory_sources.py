import pickle

import numpy as np
import pyarrow as pa
import pytest

from raydata_feed.columns.origin import origin
from raydata_feed.columns.sizes import total_size
from raydata_feed.formats.memory import ArraySource, RangeSource
from raydata_feed.formats.source import Block, Report


def read(source, *spans):
    return list(source.read([Block(0, *span) for span in spans], Report()))


@pytest.mark.parametrize("source", [RangeSource(20_000), ArraySource({"id": np.arange(20_000)})])
def test_many_blocks_come_as_one_batch(source):
    spans = [(start, start + start % 7) for start in range(0, 20_000, 20)]
    (rows,) = read(pickle.loads(pickle.dumps(source)), *spans)
    assert rows["id"].to_pylist() == origin(rows)[1].tolist() == [row for span in spans for row in range(*span)]
    assert read(source) == read(source, (5, 5)) == []
    assert source.known_count() == source.shards.sizes[0] == 20_000
    assert source.sample().size == source.sample().rows.num_rows == 1000
    assert "row 7" in str(source.error(0, 7, "bad"))


def test_a_huge_range_is_made_as_it_is_read():
    source = RangeSource(10**12)
    assert read(source, (10**12 - 2, 10**12))[0]["id"].to_pylist() == [10**12 - 2, 10**12 - 1]
    batches = source.read([Block(0, 0, 3), Block(0, 10, 10**12)], Report())
    first, second = next(batches), next(batches)
    assert first.nbytes <= 32 << 20
    assert second["id"][0].as_py() == first["id"][-1].as_py() + 1


@pytest.mark.parametrize("source", [RangeSource(0), ArraySource(np.zeros((0, 3)))])
def test_no_rows(source):
    assert source.known_count() == source.sample().rows.num_rows == 0


def test_batches_and_the_sample_are_bounded_in_bytes():
    source = ArraySource([bytes(size << 20) for size in (1, 1, 20, 20, 33, 0)])
    batches = read(source, (0, 6))
    assert [origin(rows)[1].tolist() for rows in batches] == [[0, 1, 2], [3], [4], [5]]
    assert total_size(source.sample().rows) == 2 * (8 + 2**20)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: {"item": x}, lambda x: pa.table({"item": x})])
def test_later_changes_do_not_reach_the_dataset(form):
    values = np.arange(3)
    source = ArraySource(form(values))
    values[:] = 9
    assert read(source, (0, 3))[0]["item"].to_pylist() == [0, 1, 2]
    assert source.arguments() == ArraySource([0, 1, 2]).arguments()


def test_any_changed_value_changes_the_digest():
    values = np.zeros((1000, 100))
    before = ArraySource(values).arguments()
    values[617, 31] = 1
    assert ArraySource(values).arguments() != before
    assert ArraySource(["ab", "c"]).arguments() != ArraySource(["a", "bc"]).arguments()


@pytest.mark.parametrize(
    ("source", "argument"),
    [(RangeSource, -1), (RangeSource, 1e6), (RangeSource, 2**63), (ArraySource, {}), (ArraySource, "train.csv")],
)
def test_wrong_arguments(source, argument):
    with pytest.raises((TypeError, ValueError)):
        source(argument)
