import io
import json
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf

COLUMNS = {"a": np.arange(60), "b": np.arange(60) / 2, "c": np.arange(60) * 3}


def source(format, folder, **options):
    rows, path = rf.from_arrays(COLUMNS), folder / f"data.{format}"
    if format in ("parquet", "tfrecord"):
        getattr(rf, f"write_{format}")(rows, folder)
        return getattr(rf, f"read_{format}")(folder, **options)
    if format == "arrow":
        with pa.ipc.new_file(path, (table := pa.table(COLUMNS)).schema) as writer:
            writer.write_table(table)
        return rf.read_arrow(path, **options)
    if format == "npz":
        np.savez_compressed(path, **COLUMNS)
    if format == "npy":
        np.save(path, np.rec.fromarrays(list(COLUMNS.values()), names=list(COLUMNS)))
    if format == "csv":
        path.write_text("a,b,c\n" + "".join("{a},{b},{c}\n".format(**row) for row in rows))
    if format == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    if format == "tar":
        with tarfile.open(path, "w") as tar:
            for row in rows:
                for name, value in row.items():
                    member = tarfile.TarInfo(f"{row['a']}.{name}")
                    member.size = len(data := str(value).encode())
                    tar.addfile(member, io.BytesIO(data))
    read = {"csv": rf.read_csv, "jsonl": rf.read_jsonl, "tar": rf.read_webdataset}.get(format, rf.read_numpy)
    return read(path, **options)


@pytest.mark.parametrize("format", ["parquet", "tfrecord", "arrow", "npz", "npy", "csv", "jsonl", "tar"])
def test_a_source_decodes_only_what_is_selected(tmp_path, format):
    data = source(format, tmp_path, key_column="key")
    narrow = pickle.loads(pickle.dumps(data.select("c", "a")))
    assert not narrow.pipeline.stages
    keyed = data.select(["key", "b"])
    assert keyed.pipeline.source.schema.names == ["b", "key"]
    rows = list(data)  # the original is as it was
    assert len(rows) == 60 and set(rows[0]) >= {*COLUMNS, "key"}
    for selected, names in [(narrow, ["c", "a"]), (keyed, ["key", "b"])]:
        assert [list(row.items()) for row in selected] == [[(name, row[name]) for name in names] for row in rows]


def test_select_after_a_source_is_its_columns_option(tmp_path):
    selected = source("parquet", tmp_path).select("c").shuffle().batch(7)
    named = rf.read_parquet(tmp_path, columns=["c"]).shuffle().batch(7)
    with rf.load(named) as loader:
        list(loader.steps(2))
        state, rest = loader.state_dict(), [batch["c"].tolist() for batch in loader.steps(5)]
    with rf.load(selected, resume=state) as loader:
        assert [batch["c"].tolist() for batch in loader.steps(5)] == rest


def test_a_bad_value_in_another_column_is_no_error_and_moves_no_row(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n0,0\n1,x\n2,2\n")
    types = {"a": "int64", "b": "int64"}
    assert [row["a"] for row in rf.read_csv(tmp_path, types=types).select("a")] == [0, 1, 2]
    assert [row["a"] for row in rf.read_csv(tmp_path, types=types, on_error="skip").select("a")] == [0, 2]


def test_select_keeps_defaults_and_the_names_of_feature_lists(tmp_path):
    with rf.TFRecordWriter(tmp_path / "a") as writer:
        writer.write_sequence({"x": 1, "y": 2}, {"x": [[3], [4]]})
    assert rf.read_tfrecord(tmp_path).select("x_list", "y").head()[0]["x_list"].ravel().tolist() == [3, 4]
    (path := tmp_path / "b.jsonl").write_text('{"a": 1, "b": 1}\n{}\n')
    assert list(rf.read_jsonl(path, defaults={"a": 5, "b": 6}).select("b")) == [{"b": 1}, {"b": 6}]


def test_a_selection_from_memory_is_other_data_to_a_checkpoint():
    data = rf.from_arrays(COLUMNS)
    with rf.load(data.batch(2)) as loader:
        state = loader.state_dict()
    assert data.select("c", "a").head(2) == [{"c": 0, "a": 0}, {"c": 3, "a": 1}]
    with pytest.raises(ValueError, match="other columns"):
        rf.load(data.select("a").batch(2), resume=state)


def test_they_change_neither_order_nor_random_numbers_after_shuffle():
    def draw(row, rng):
        return {"drawn": rng.random(), **row}

    data = rf.from_arrays(COLUMNS).shuffle()
    expected = [{"drawn": row["drawn"], "a": row["c"], "c": row["a"]} for row in data.random_map(draw)]
    assert list(data.select("c", "a").rename({"a": "c"}, c="a").random_map(draw)) == expected


@pytest.mark.parametrize("format", ["numpy", "arrow"])
def test_after_batch_they_see_the_columns_that_batches_have(format):
    def first(data):
        with rf.load(data, format=format) as loader:
            batch = next(iter(loader))
        return batch.to_pydict() if format == "arrow" else {name: column.tolist() for name, column in batch.items()}

    data = rf.from_items([{"id": 0, "x": [1]}, {"id": 1, "x": [2, 3]}])
    assert first(data.batch(2).select("id").rename(id="n")) == {"n": [0, 1]}
    padded = data.padded_batch(2, {"x": [3]}, 9).rename(x_length="n").select("n", "x")
    assert first(padded) == {"n": [1, 2], "x": [[1, 9, 9], [2, 3, 9]]}
    assert first(data.batch(3, remainder="pad").select("id")) == {"id": [0, 1, 0], "_valid": [True, True, False]}
    assert first(data.batch(2).map(lambda batch: {**batch, "y": batch["id"] + 5}).select("y")) == {"y": [5, 6]}


def test_wrong_names_are_refused():
    data = rf.from_arrays(COLUMNS)
    for wrong, message in [
        (lambda: data.select("a", "z"), "names the column 'z'"),
        (lambda: data.select(), "at least one column"),
        (lambda: data.select("a", "a"), "none twice"),
        (lambda: data.shuffle().rename(a="x").select("a"), r"columns are \['x', 'b', 'c'\]"),
        (lambda: data.rename(a="b"), "would both be called 'b'"),
        (lambda: data.rename(a="__offset__"), "reserved"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrong()
    for late in (data.map(lambda row: row).select("z"), data.padded_batch(2).select("z")):
        with pytest.raises(rf.FeedError, match="select names the column 'z'"):
            list(late)
