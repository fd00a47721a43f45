import numpy as np
import pyarrow as pa
import pytest

from raydata_feed.columns.from_python import from_columns
from raydata_feed.columns.origin import MADE, origin, visible, with_origin
from raydata_feed.columns.types import SchemaError
from raydata_feed.errors import DataError
from raydata_feed.formats.source import Report
from raydata_feed.stages.functions import Filter, Map, MapBatches, RandomMap
from raydata_feed.stages.stage import Context


def make_rows():
    columns = {
        "id": np.arange(4),
        "small": np.ma.array([1, 2, 3, 4], mask=[0, 1, 0, 0], dtype="u1"),
        "absent": pa.nulls(4, pa.float32()),
        "tokens": pa.array([[1, 2]] * 4, pa.large_list(pa.int32())),
        "image": np.ones((4, 2, 2), "f4"),
    }
    return with_origin(from_columns(columns), 0, np.arange(4) * 10)


def run(stage, rows=None, *, schema=None, key=1, state=None):
    def place(shard, offset, cause):
        return DataError(cause, "train-0", offset)

    context = Context(key, schema, Report(), place, {} if state is None else state)
    return stage.apply(make_rows() if rows is None else rows, context)


def test_identity_keeps_types_values_and_origins():
    assert run(Map(lambda row: row)).equals(make_rows())
    assert run(MapBatches(lambda table: table, "arrow")).equals(make_rows())
    result = run(MapBatches(lambda batch: batch))
    assert result.schema == make_rows().schema
    assert result.drop_columns("absent").equals(make_rows().drop_columns("absent"))


@pytest.mark.parametrize("stage", [Map, Filter, MapBatches])
def test_a_function_may_change_what_it_gets(stage):
    def vandal(data):
        assert list(data) == ["id", "small", "absent", "tokens", "image"]
        data["image"][:] = 7
        data["tokens"][0] *= 3
        return data

    rows = make_rows()
    run(stage(vandal), rows)
    assert rows.equals(make_rows())


def test_a_function_may_reuse_its_result():
    array, numbers = np.zeros(1, np.uint8), [0]

    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return array

    result = {"x": array, "list": numbers, "tensor": Tensor(), "deep": {"a": [(array,)]}, "bytes": array.data}

    def fill(row):
        array[0] = numbers[0] = row["id"]
        return result

    assert visible(run(Map(fill))).to_pylist() == [
        {"x": [n], "list": [n], "tensor": [n], "deep": {"a": [[[n]]]}, "bytes": bytes([n])} for n in range(4)
    ]


def test_inferred_types():
    def change(row):
        return {
            "id": row["id"] if row["id"] else 0.5,
            "small": np.int64(1),
            "tokens": [*row["tokens"].tolist(), 0],
            "image": row["image"].ravel().tolist(),
        }

    types = [pa.float64(), pa.int64(), pa.large_list(pa.int32()), pa.large_list(pa.float64())]
    assert visible(run(Map(change))).schema.types == types
    assert run(Map(lambda row: {"small": 5}))["small"].type == pa.uint8()
    assert run(Map(lambda row: {"small": 500}))["small"].type == pa.int64()


def test_results_follow_the_schema():
    schema = pa.schema({"x": pa.float64()})
    assert visible(run(Map(lambda row: {"x": 1}), schema=schema)).schema == schema
    with pytest.raises(SchemaError, match="column 'x'") as caught:
        run(Map(lambda row: {"x": "a"}), schema=schema)
    assert caught.value.__notes__ == ["in the result of map(<lambda>)"]


@pytest.mark.parametrize("result", [{}, {"x": []}, {"x": np.array([])}])
def test_an_empty_result_does_not_upset_the_schema(result):
    schema = pa.schema({"x": pa.large_string()})
    rows = run(MapBatches(lambda batch: result), schema=schema)
    assert (rows.num_rows, visible(rows).schema) == (0, schema)
    inferred = visible(run(MapBatches(lambda batch: result))).schema
    assert run(MapBatches(lambda batch: {"x": ["a"]}), schema=inferred)["x"].to_pylist() == ["a"]


def test_filter():
    assert origin(run(Filter(lambda row: row["id"] % 2)))[1].tolist() == [10, 30]
    assert run(Filter(lambda row: False)).equals(make_rows().slice(0, 0))


def test_made_rows_get_distinct_repeatable_origins():
    stage = MapBatches(lambda batch: {"id": np.repeat(batch["id"], 2)})
    shards, offsets = origin(run(stage))
    assert len(set(shards)) == 1 and shards[0] <= MADE
    assert offsets.tolist() == origin(run(stage, key=2))[1].tolist()
    assert len({*offsets, *origin(run(stage, make_rows().slice(1)))[1]}) == 14


def test_a_generator_belongs_to_its_row():
    stage = RandomMap(lambda row, rng: {"x": rng.random(), "y": rng.spawn(1)[0].random()}, None)
    whole = run(stage)
    assert run(stage, make_rows().take([3, 1])).equals(whole.take([3, 1]))
    draws = [x for rows in (whole, run(stage, key=2)) for name in "xy" for x in rows[name].to_pylist()]
    assert len(set(draws)) == 16


def test_a_class_is_built_once_for_each_state():
    class Count:
        calls = 0

        def __call__(self, row):
            self.calls += 1
            return {"n": self.calls}

    stage, state = Map(Count), {}
    run(stage, state=state)
    assert run(stage, state=state)["n"].to_pylist() == [5, 6, 7, 8]
    assert (stage.function(state).calls, stage.function({}).calls, stage.label) == (8, 0, "map(Count)")


@pytest.mark.parametrize("error", [KeyError("k"), StopIteration()])
def test_an_exception_propagates_with_its_place(error):
    def broken(data):
        if np.any(data["id"] == 2):
            raise error
        return data

    for stage in (Map, Filter, MapBatches):
        with pytest.raises(type(error)) as caught:
            run(stage(broken))
        assert caught.value is error
    assert error.__notes__ == [
        "train-0, offset 20: raised in map(broken)",
        "train-0, offset 20: raised in filter(broken)",
        "raised in map_batches(broken)",
    ]


@pytest.mark.parametrize("stage", [Map, MapBatches])
def test_a_forgotten_return(stage):
    with pytest.raises(TypeError, match="returned None"):
        run(stage(lambda data: None))


def test_wrong_arguments():
    with pytest.raises(TypeError, match="function or a class"):
        Map(3)
    with pytest.raises(TypeError, match="__call__"):
        Filter(dict)
    with pytest.raises(TypeError, match="seed"):
        RandomMap(print, 1.5)
    with pytest.raises(ValueError, match="'pandas'"):
        MapBatches(print, "pandas")
