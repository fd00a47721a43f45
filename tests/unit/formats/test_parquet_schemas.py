import datetime
import decimal
import json
import os
import pickle
import subprocess
import sys

import pyarrow as pa
import pytest
from folders import AS_STORE, fill, parquet_bytes, rows_of
from tuning import as_if_large

import raydata_feed as rf
from raydata_feed.cli import main
from raydata_feed.cli.messages import describe

USUAL = {"n": pa.array([1], pa.int8()), "meta": [{"a": "x"}], "note": [[{"k": 1}]]}
LATE = {
    "wider integer": {"n": [1 << 40]},
    "fraction": {"n": [0.5]},
    "struct field": {"meta": [{"a": "x", "b": [1.5]}]},
    "field in a list": {"note": [[{"k": 1, "j": True}]]},
    "columns": {
        "when": [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)],
        "day": [datetime.date(2020, 1, 2)],
        "price": [decimal.Decimal("1.50")],
        "bytes": [b"\0"],
        "pair": pa.array([[1, 2]], pa.list_(pa.float32(), 2)),
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
    },
}


def with_late_file(folder, late):
    usual = parquet_bytes(USUAL)
    return fill(folder, {f"{n:02}.parquet": parquet_bytes(USUAL | late) if n == 1 else usual for n in range(40)})


@pytest.mark.parametrize("case", LATE)
def test_small_data_is_seen_whole_and_large_data_gets_the_argument(tmp_path, case):
    rows = rows_of(rf.read_parquet(with_late_file(tmp_path, LATE[case])))
    assert rows[1] == pa.table(USUAL | LATE[case]).to_pylist()[0] and rows[0] == rows[39]
    assert rows_of(rf.read_parquet(tmp_path, filesystem=AS_STORE)) == rows
    with pytest.raises(rf.DataError, match=r"01\.parquet") as caught:
        rows_of(rf.read_parquet(as_if_large(tmp_path)))
    fix = caught.value.fixes[0]
    assert rows_of(rf.read_parquet(as_if_large(tmp_path), **eval(f"dict({fix})"))) == rows


def test_the_command_takes_the_type_that_an_error_gives(tmp_path, capsys):
    with pytest.raises(rf.DataError) as caught:
        rows_of(rf.read_parquet(as_if_large(with_late_file(tmp_path, LATE["struct field"]))))
    given = repr(caught.value.fixes[0].value)
    assert "--types '{" in describe(caught.value)
    assert main(["head", str(tmp_path / "00.parquet"), "--types", given]) == 0
    assert json.loads(capsys.readouterr().out)["meta"] == {"a": "x", "b": None}


def test_a_file_of_another_table_is_refused(tmp_path):
    fill(tmp_path, {"a.parquet": parquet_bytes({"x": [1]}), "b.parquet": parquet_bytes({"y": [1]})})
    with pytest.raises(rf.DataError, match=r"b\.parquet: .* another table"):
        rf.read_parquet(tmp_path)
    with pytest.raises(ValueError, match="which is no type"):
        rf.read_parquet(tmp_path, types={"x": "wide"})


def ray_field(kind, type, metadata):
    return pa.field(
        "x", type, metadata={"ARROW:extension:name": f"ray.data.{kind}", "ARROW:extension:metadata": metadata}
    )


def ray_rows(folder, field, values, **options):
    content = parquet_bytes({"x": values, "id": range(len(values))}, pa.schema([field, ("id", pa.int64())]))
    return [row.get("x") for row in rows_of(rf.read_parquet(fill(folder, {"a.parquet": content}), **options))]


def test_ray_tensors_keep_their_shapes(tmp_path):
    flat, shaped = [0, 1, 2, 3, 4, 5], [[0, 1, 2], [3, 4, 5]]
    fixed = ray_field("arrow_tensor_v2", pa.large_list(pa.int8()), "[2, 3]")
    assert ray_rows(tmp_path, fixed, [flat, None, flat]) == [shaped, None, shaped]
    assert ray_rows(tmp_path, pa.field("x", pa.struct([fixed])), [{"x": flat}]) == [{"x": shaped}]
    pair = pa.struct({"data": pa.large_list(pa.int8()), "shape": pa.list_(pa.int64())})
    values = [{"data": flat, "shape": [2, 3]}, None, {"data": [7, 8], "shape": [2, 1]}]
    assert ray_rows(tmp_path, ray_field("arrow_variable_shaped_tensor", pair, "2"), values) == [
        shaped,
        None,
        [[7], [8]],
    ]
    with pytest.raises(rf.DataError, match="do not fill its shape"):
        ray_rows(tmp_path, fixed, [flat[1:]])


def hugging_face_field(shape):
    marks = {
        "ARROW:extension:name": "datasets.features.features.Array2DExtensionType",
        "ARROW:extension:metadata": json.dumps([shape, "int8"]),
    }
    return pa.field("x", pa.list_(pa.list_(pa.int8())), metadata=marks)


GRID, GRID_TYPE = [[0, 1, 2], [3, 4, 5]], pa.list_(pa.list_(pa.int8(), 3), 2)


@pytest.mark.parametrize(
    ("field", "values", "type"),
    [
        (hugging_face_field([2, 3]), [GRID, None, GRID], GRID_TYPE),
        (hugging_face_field([None, 3]), [GRID, [], GRID[:1]], pa.large_list(GRID_TYPE.value_type)),
        (pa.field("x", pa.list_(hugging_face_field([2, 3]))), [[GRID], []], pa.large_list(GRID_TYPE)),
        (pa.field("x", pa.list_(hugging_face_field([2, 3]), 1)), [[GRID], [GRID]], pa.list_(GRID_TYPE, 1)),
        (pa.field("x", pa.struct([hugging_face_field([2, 3])])), [{"x": GRID}], pa.struct({"x": GRID_TYPE})),
    ],
)
def test_arrays_of_hugging_face_keep_their_shapes(tmp_path, field, values, type):
    table = pa.table({"x": values}, pa.schema([field]))
    fill(tmp_path, {"a.parquet": parquet_bytes({"x": values}, table.schema)})
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    for data in rf.read_parquet(tmp_path / "a.parquet"), rf.read_arrow(tmp_path / "a.arrow"), rf.from_arrays(table):
        assert data.pipeline.source.schema.field("x").type == type
        assert rows_of(data) == table.to_pylist()


def test_an_array_of_hugging_face_with_another_shape_is_an_error(tmp_path):
    with pytest.raises(rf.DataError, match="an axis has length 1, not 2"):
        ray_rows(tmp_path, hugging_face_field([2, 3]), [GRID[:1]])


def test_no_pickle_of_ray_is_run(tmp_path):
    if "ray.data" in sys.modules:
        pytest.skip("once it is imported, Ray itself judges these files")
    tensor = ray_field("arrow_tensor", pa.list_(pa.int8()), pickle.dumps((2, 1)))
    assert ray_rows(tmp_path, tensor, [[1, 2]]) == [[[1], [2]]]
    with pytest.raises(rf.DataError, match="shape cannot be told"):
        ray_rows(tmp_path, ray_field("arrow_tensor", pa.list_(pa.int8()), pickle.dumps(os.getcwd)), [[1]])
    objects = ray_field("arrow_pickled_object", pa.large_binary(), "")
    with pytest.raises(rf.DataError, match="pickled"):
        ray_rows(tmp_path, objects, [b"."])
    assert ray_rows(tmp_path, objects, [b"."], columns=["id"]) == [None]


WRITE_WITH_RAY = """
import sys
import numpy as np, pyarrow.parquet as pq
from ray.data.block import BlockAccessor
from ray.data.context import DataContext
import raydata_feed as rf

fixed = np.arange(12, dtype="f4").reshape(2, 2, 3)
varied = [np.arange(2).reshape(1, 2), np.arange(6).reshape(2, 3)]
for format in type(DataContext.get_current().arrow_fixed_shape_tensor_format):
    DataContext.get_current().arrow_fixed_shape_tensor_format = format
    block = BlockAccessor.batch_to_block({"fixed": fixed, "varied": varied})
    pq.write_table(block, f"{sys.argv[1]}/{format.value}.parquet")
print([row for batch in rf.Feed(rf.read_parquet(sys.argv[1]).batch(9), epochs=1).loader(format="arrow")
       for row in batch.to_pylist()])
"""


@pytest.mark.slow
def test_tensors_in_the_blocks_of_ray_data(tmp_path):
    pytest.importorskip("pandas")
    done = subprocess.run([sys.executable, "-c", WRITE_WITH_RAY, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = [
        {"fixed": [[0, 1, 2], [3, 4, 5]], "varied": [[0, 1]]},
        {"fixed": [[6, 7, 8], [9, 10, 11]], "varied": [[0, 1, 2], [3, 4, 5]]},
    ]
    assert eval(done.stdout) == rows_of(rf.read_parquet(tmp_path)) == expected * 3
