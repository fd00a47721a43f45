import datetime as dt
import random
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from raydata_feed.columns.casts import normal_type
from raydata_feed.columns.digest import digest
from raydata_feed.columns.from_python import from_columns, from_rows, from_table
from raydata_feed.columns.origin import origin, with_origin
from raydata_feed.columns.sizes import row_sizes, total_size
from raydata_feed.columns.to_numpy import to_numpy, to_rows
from raydata_feed.columns.types import SchemaError, conform, unify

L, T = pa.large_list, pa.list_
IMAGE = L(L(T(pa.uint8(), 3)))
LEAVES = {
    pa.bool_(): [True, False],
    pa.uint8(): [0, 255],
    pa.int32(): [-5, 7],
    pa.int64(): [2**63 - 1, -1],
    pa.uint64(): [2**64 - 1, 0],
    pa.float16(): [np.float16(0.5), np.float16(2)],
    pa.float32(): [0.25, -3.0],
    pa.float64(): [0.1, 1e300],
    pa.large_string(): ["", "é\0"],
    pa.large_binary(): [b"", b"a\0\0"],
    pa.binary(2): [b"a\0", b"bc"],
    pa.timestamp("us", "Europe/Paris"): [0, 10**15],
    pa.timestamp("s"): [0, 10**9],
    pa.date32(): [0, 19000],
    pa.date64(): [0, 86_400_000],
    pa.time32("s"): [0, 86399],
    pa.time64("us"): [0, 5],
    pa.duration("ms"): [-1, 5],
    pa.decimal128(7, 2): [Decimal("1.25"), Decimal("-30.00")],
    pa.null(): [None],
}


def random_type(rng, depth):
    if not depth:
        return rng.choice(list(LEAVES))
    item = random_type(rng, depth - 1)
    return rng.choice(
        [L(item), L(item), T(item, 2), pa.struct([("a", item), ("b", pa.int32())]), pa.map_(pa.large_string(), item)]
    )


def random_value(rng, type, nulls):
    if rng.random() < nulls:
        return None
    if type in LEAVES:
        return rng.choice(LEAVES[type])
    if pa.types.is_struct(type):
        return {field.name: random_value(rng, field.type, nulls) for field in type}
    if pa.types.is_map(type):
        return [(key, random_value(rng, type.item_type, nulls)) for key in "xy"[: rng.randrange(3)]]
    return [random_value(rng, type.value_type, nulls) for _ in range(getattr(type, "list_size", rng.randrange(3)))]


def cases():
    """Sliced rows of many types, each with an unsliced twin."""
    for seed in range(600):
        rng = random.Random(seed)
        type, nulls = random_type(rng, seed % 4), rng.choice([0, 0.25])
        values = [random_value(rng, type, nulls) for _ in range(20)]
        start, count = rng.randrange(11), rng.randrange(10)
        yield batch(x=pa.array(values, type)).slice(start, count), batch(x=pa.array(values[start:][:count], type))


def batch(**columns):
    return pa.record_batch(columns)


def plain(value):
    """Python values, with every way of being missing as None, and a wholly missing list as None too."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain(item) for item in value]
        return None if items and all(item is None for item in items) else items
    return None if value != value else value


def test_values_survive_the_trip_through_rows_and_through_numpy():
    for rows, twin in cases():
        expected = plain(twin["x"].to_pylist())
        for back in (
            from_rows(to_rows(rows), rows.schema),
            from_columns(to_numpy(rows), rows.schema),
            from_columns(to_numpy(pa.concat_batches([rows]), owned=True), rows.schema),
        ):
            back.validate(full=True)
            assert back.schema == rows.schema
            assert plain(back["x"].to_pylist()) == expected, rows.schema
        if rows.num_rows:
            assert from_rows(to_rows(rows), hints=rows.schema).schema == rows.schema
            assert from_columns(to_numpy(rows), hints=rows.schema).schema == rows.schema
            assert [row["x"] is None for row in to_rows(rows)] == rows["x"].is_null().to_pylist()


def test_sizes_and_digests_depend_on_values_alone():
    for rows, twin in cases():
        sizes = row_sizes(rows)
        assert sizes.tolist() == row_sizes(twin).tolist()
        assert sizes.tolist() == [total_size(rows.slice(index, 1)) for index in range(len(rows))]
        assert total_size(rows) == total_size(with_origin(rows, 0, np.arange(len(rows)))) == sizes.sum()
        assert (sizes >= 1).all()
        assert digest(rows) == digest(twin)


def test_sizes_are_pinned_and_leave_out_what_a_null_hides():
    hiding = pa.LargeListArray.from_arrays([0, 2, 5], pa.array(range(5), pa.int32()), mask=pa.array([False, True]))
    rows = batch(b=[True, None], s=["abc", None], t=pa.array([[1, 2], None], T(pa.int16(), 2)), r=hiding)
    assert row_sizes(rows).tolist() == [1 + 11 + 4 + 16, 1 + 8 + 4 + 8]
    assert total_size(rows) == 53
    assert conform(batch(r=hiding), pa.schema({"r": T(pa.int8(), 2)}))["r"].to_pylist() == [[0, 1], None]


@pytest.mark.parametrize("start", [0, 1])
def test_numpy_columns_are_writable_and_shared_only_when_owned(start):
    data = {"s": list("abcd"), "z": [None] * 4, "a": np.arange(4), "t": np.ones((4, 2, 3), "f4"), "b": np.arange(4.0)}
    rows = pa.concat_batches([from_columns(data)]).slice(start)
    first, second, owned = to_numpy(rows), to_numpy(rows), to_numpy(rows, owned=True)
    for name in "atb":
        assert first[name].flags.writeable and first[name].flags.c_contiguous and owned[name].flags.writeable
        first[name][:] = 9
        np.testing.assert_array_equal(second[name], data[name][start:], strict=True)
        np.testing.assert_array_equal(owned[name], data[name][start:], strict=True)
        assert np.shares_memory(owned[name], to_numpy(rows, owned=True)[name])


def test_immutable_buffers_are_copied_even_when_owned():
    column = pa.Array.from_buffers(pa.int8(), 2, [None, pa.py_buffer(b"\1\2")])
    result = to_numpy(batch(a=column, b=column, c=pa.FixedSizeListArray.from_arrays(column, 1)), owned=True)
    assert all(array.flags.writeable for array in result.values())


@pytest.mark.parametrize("kind", [np.int8, np.int32, np.int64, np.uint64, np.float16, np.float64])
def test_numbers_come_back_as_numpys_usual_classes(kind):
    assert to_numpy(from_columns({"x": np.ones(1, kind)}))["x"].dtype.type is kind


def test_missing_values_keep_the_dtype():
    types = {"i": pa.int16(), "f": pa.float32(), "t": pa.timestamp("ms")}
    rows = batch(**{name: pa.array([1, None], type) for name, type in types.items()}, b=[True, None], s=[b"\0", None])
    result = to_numpy(rows)
    assert [str(array.dtype) for array in result.values()] == ["int16", "float32", "datetime64[ms]", "bool", "object"]
    assert [result[name].tolist() for name in "ibs"] == [[1, None], [True, None], [b"\0", None]]
    assert np.isnan(result["f"][1]) and np.isnat(result["t"][1])
    present, missing = to_rows(rows)
    assert list(map(type, present.values())) == [np.int16, np.float32, np.datetime64, bool, bytes]
    assert set(missing.values()) == {None}


def test_ragged_elements_are_regular_where_they_can_be():
    pixel = [1, 2, 3]
    images = to_numpy(batch(x=pa.array([[[pixel] * 4] * 2, [], [[pixel], []], None], IMAGE)))["x"]
    assert [(image.shape, image.dtype) for image in images[:3]] == [((2, 4, 3), "u1"), ((0, 0, 3), "u1"), ((2,), "O")]
    assert [part.shape for part in images[2]] == [(1, 3), (0, 3)]
    assert images[3] is None


@pytest.mark.parametrize(
    ("values", "type", "expected"),
    [
        (np.arange(6, dtype=">i4")[::3], pa.int32(), [0, 3]),
        (np.arange(4).reshape(2, 2).T, T(pa.int64(), 2), [[0, 2], [1, 3]]),
        (np.zeros((2, 0), "f4"), T(pa.float32(), 0), [[], []]),
        (np.ma.array([1, 2], mask=[0, 1], dtype="i1"), pa.int8(), [1, None]),
        (np.array([b"a", b"bc"]), pa.large_binary(), [b"a", b"bc"]),
        (np.array(["a", "é"]), pa.large_string(), ["a", "é"]),
        (np.array(["2020-01-02", "NaT"], "M8[D]"), pa.date32(), [dt.date(2020, 1, 2), None]),
        (np.array([2], "m8[h]"), pa.duration("s"), [dt.timedelta(hours=2)]),
        (np.array([(1,)], [("a", "u1")]), pa.struct([("a", pa.uint8())]), [{"a": 1}]),
        ([1, 2.5, None], pa.float64(), [1, 2.5, None]),
        ([np.float32(0.5), 0, 1.0], pa.float32(), [0.5, 0, 1]),
        ([np.int8(1), 2.0], pa.float64(), [1, 2]),
        ([2**64 - 1, 0], pa.uint64(), [2**64 - 1, 0]),
        ([[1], [2]], L(pa.int64()), [[1], [2]]),
        ([np.ones(1, "u1"), None], T(pa.uint8(), 1), [[1], None]),
        ([np.ones(1, "u1"), np.array([])], L(pa.uint8()), [[1], []]),
        ([np.ones(1, "u1"), [2, 3]], L(pa.uint8()), [[1], [2, 3]]),
        ([np.ones((1, 1, 3), "u1"), np.ones((2, 0, 3), "u1")], IMAGE, [[[[1, 1, 1]]], [[], []]]),
        ([np.array(1, "i2"), np.array(2, "i2")], pa.int16(), [1, 2]),
        (pa.chunked_array([["a"], ["b"]]), pa.large_string(), ["a", "b"]),
    ],
)
def test_inferred_types(values, type, expected):
    column = from_columns({"x": values})["x"]
    assert (column.type, column.to_pylist()) == (type, expected)


def test_anything_that_numpy_can_read():
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return np.ones((2, 3), np.float32)

    assert from_columns({"x": Tensor()})["x"].type == T(pa.float32(), 3)
    assert from_rows([{"x": Tensor()}])["x"].type == T(T(pa.float32(), 3), 2)


@pytest.mark.parametrize(
    "values",
    [
        [object()],
        [1, b"a"],
        [b"a", "a"],
        [2**70],
        [2**53 + 1, 0.5],
        np.ones(1, complex),
        5,
        "abc",
        np.int8(1),
        [{1: 2}],
    ],
)
def test_bad_columns_are_named(values):
    with pytest.raises((TypeError, ValueError), match="column 'x'"):
        from_columns({"x": values})


def test_bad_rows_are_named():
    with pytest.raises(ValueError, match="'b' is in some rows only"):
        from_rows([{"a": 1}, {"a": 1, "b": 2}])
    with pytest.raises(ValueError, match="'b' has 2 rows"):
        from_columns({"a": [1], "b": [1, 2]})
    with pytest.raises(ValueError, match="'__offset__' is reserved"):
        from_rows([{"__offset__": 1}])


@pytest.mark.parametrize(
    ("array", "type"),
    [
        (pa.array(["a", None, "b"]).dictionary_encode(), pa.large_string()),
        (pa.array(["a", None, "b"], pa.string_view()), pa.large_string()),
        (pa.RunEndEncodedArray.from_arrays([2, 3], [b"a", b"b"]), pa.large_binary()),
        (pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())), L(pa.int8())),
        (pa.array([[1], None, [2, 3]], L(pa.field("element", pa.int8()))), L(pa.int8())),
        (pa.array([[1], None, [2, 3]], T(pa.field("element", pa.int8(), nullable=False))), L(pa.int8())),
        (pa.array([{"a": ["x"]}, None, {"a": None}]), pa.struct([("a", L(pa.large_string()))])),
        (
            pa.array([[("k", 1)], None, [("j", 2)]], pa.map_(pa.string(), pa.int8())),
            pa.map_(pa.large_string(), pa.int8()),
        ),
    ],
)
def test_a_table_gets_normal_types(array, type):
    given = batch(x=array).replace_schema_metadata({"a": "b"}).slice(1)
    rows = from_table(given)
    rows.validate(full=True)
    assert str(rows["x"].type) == str(normal_type(array.type)) == str(type)
    assert not rows.schema.metadata
    assert rows["x"].to_pylist() == array.to_pylist()[1:]
    assert total_size(given) == total_size(rows)


def test_list_items_are_renamed_when_nothing_else_differs():
    rows = from_table(batch(x=pa.array([[1]], L(pa.field("element", pa.int8())))))
    assert rows.schema.field("x").type.value_field.name == "item"


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_tensor_extension(axes):
    values = np.arange(72).reshape(3, 2, 3, 4)
    storage = pa.FixedSizeListArray.from_arrays(values.ravel(), 24)
    type = pa.fixed_shape_tensor(pa.int64(), (2, 3, 4), permutation=[axis - 1 for axis in axes[1:]])
    rows = batch(x=pa.ExtensionArray.from_storage(type, storage)).slice(1)
    np.testing.assert_array_equal(to_numpy(from_table(rows))["x"], values.transpose(axes)[1:])


def test_conform_reorders_casts_and_keeps_the_origin():
    rows = with_origin(batch(c=["x"], b=[None], a=[3], d=[[1]]), 4, np.array([9]))
    result = conform(rows, pa.schema({"a": pa.float32(), "b": IMAGE, "c": pa.null(), "d": L(pa.null())}))
    assert result.schema.types[:4] == [pa.float32(), IMAGE, pa.large_string(), L(pa.int64())]
    assert to_rows(result)[0]["a"] == 3
    assert [column.tolist() for column in origin(result)] == [[4], [9]]
    assert conform(result, pa.schema(list(result.schema)[:4])) is result


@pytest.mark.parametrize(
    ("values", "type"),
    [
        ([2.5], pa.int64()),
        ([float("nan")], pa.int64()),
        ([2.0**63], pa.int64()),
        ([256], pa.uint8()),
        ([-1], pa.uint64()),
        ([2**53 + 1], pa.float64()),
        ([2**63 - 1], pa.float64()),
        ([0.1], pa.float32()),
        ([1], pa.bool_()),
        (["1"], pa.int64()),
        ([b"a"], pa.large_string()),
        ([dt.datetime(2020, 1, 1, 0, 0, 0, 5)], pa.timestamp("s")),
        ([{"a": 1, "b": 2}], pa.struct([("a", pa.int64())])),
    ],
)
def test_conform_loses_nothing(values, type):
    with pytest.raises(SchemaError, match="column 'x'"):
        conform(batch(x=values), pa.schema({"x": type}))


def test_a_shape_that_varies_after_all_names_the_fix():
    with pytest.raises(SchemaError, match=r"length 3, not 2.*return a list"):
        from_rows([{"x": np.ones(3)}], pa.schema({"x": T(pa.float64(), 2)}))


def test_unify():
    one, other = pa.schema({"a": pa.null(), "b": L(pa.int8())}), pa.schema({"b": L(pa.null()), "a": pa.float32()})
    assert unify([one, other]) == pa.schema({"a": pa.float32(), "b": L(pa.int8())})
    with pytest.raises(SchemaError, match=r"'a' is large_string here, but float"):
        unify([other, pa.schema({"a": pa.large_string(), "b": pa.null()})])
    with pytest.raises(SchemaError, match="'b' is missing"):
        unify([one, pa.schema({"a": pa.null()})])


def test_pandas_is_not_imported():
    script = """
import sys, numpy as np
from raydata_feed.columns.from_python import from_rows
from raydata_feed.columns.to_numpy import to_numpy, to_rows
from raydata_feed.formats.memory import ArraySource
from raydata_feed.formats.source import Block, Report
source = ArraySource({"a": [1, None, 3], "t": np.ones((3, 2)), "r": [[1], [], None], "s": ["a", "b", None]})
source.arguments()
for rows in source.read([Block(0, 0, 1), Block(0, 2, 3)], Report()):
    to_numpy(from_rows(to_rows(rows), source.schema), owned=True)
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
