import datetime
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from arrays import read_all, values, write_arrow
from feeding import with_settings
from tuning import tuned

import raydata_feed as rf
from raydata_feed.errors import Option
from raydata_feed.formats.source import Block, Report

COUNT = 300


def column(make, type=None):
    """Only the later batches have missing values."""
    return pa.array([None if id > 100 and id % 7 == 0 else make(id) for id in range(COUNT)], type)


@pytest.fixture(scope="module")
def table():
    return pa.table(
        {
            "id": range(COUNT),
            "flag": column(lambda id: id % 3 == 0),
            "text": column(lambda id: "é" * (id % 5)),
            "none": pa.nulls(COUNT),
            "words": column(lambda id: [[str(id)] * (id % 2), None][: id % 3], pa.large_list(pa.list_(pa.string()))),
            "pair": column(lambda id: [id, -id], pa.list_(pa.int16(), 2)),
            "image": column(lambda id: {"bytes": bytes(id % 4), "path": None if id % 2 else "p"}),
            "price": column(lambda id: Decimal(id) / 4),
            "day": column(lambda id: datetime.date.fromordinal(id + 1)),
        }
    )


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_every_value_once(tmp_path, table, new, compression):
    for name, part in {"a": table[:170], "b": table[:0], "c": table[170:]}.items():
        write_arrow(tmp_path / f"{name}.arrow", part, 45, new, compression=compression)
    (tmp_path / "README.md").write_text("a table")
    data = rf.read_arrow(tuned(tmp_path, batch_bytes=4000))
    assert read_all(data)[0].to_pylist() == table.to_pylist()
    shuffled = read_all(with_settings(data.shuffle(buffer_bytes=12_000), lanes=3))[0].to_pylist()
    assert shuffled != sorted(shuffled, key=lambda row: row["id"]) == table.to_pylist()
    chosen = ["day", "words"]
    assert read_all(rf.read_arrow(tmp_path, columns=chosen))[0].to_pylist() == table.select(chosen).to_pylist()


def test_scattered_blocks_are_read_from_within_batches(tmp_path, table):
    write_arrow(tmp_path / "a.arrow", table, 45)
    blocks = [Block(0, start, start + 1 + start % 11) for start in range(0, COUNT - 12, 13)]
    (rows,) = rf.read_arrow(tmp_path).pipeline.source.read(blocks, Report())
    expected = table.take([id for _, start, stop in blocks for id in range(start, stop)])
    assert rows.select(table.column_names).to_pylist() == expected.to_pylist()


def test_a_large_batch_is_not_read_whole(tmp_path):
    write_arrow(tmp_path / "a.arrow", pa.table({"id": np.arange(1_000_000)}))
    source, before = rf.read_arrow(tmp_path).pipeline.source, pa.total_allocated_bytes()
    (rows,) = source.read([Block(0, 500_000, 500_003)], Report())
    assert rows["id"].to_pylist() == [500_000, 500_001, 500_002] and pa.total_allocated_bytes() < before + 100_000


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_that_change_and_types_that_only_pyarrow_reads(tmp_path, deltas):
    def batch(words):
        word = pa.DictionaryArray.from_arrays([len(words) - 1, 0], words)
        return pa.record_batch({"word": word, "view": pa.array([words[-1] * 20, None], pa.string_view())})

    table = pa.Table.from_batches(list(map(batch, [["a"], ["a", "b"], ["c"], ["c", "d", "e"]])))
    write_arrow(tmp_path / "a.arrows", table, emit_dictionary_deltas=deltas)
    write_arrow(tmp_path / "b.feather", table, new=pa.ipc.new_file, unify_dictionaries=True)
    assert read_all(rf.read_arrow(tmp_path))[0].to_pylist() == table.to_pylist() * 2


def test_tensors_and_columns_that_come_late(tmp_path):
    grids = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(grids)
    write_arrow(tmp_path / "a.arrow", pa.table({"grid": tensors, "n": pa.array([1, 2], pa.int8())}))
    write_arrow(tmp_path / "b.arrow", pa.table({"late": ["x", "y"], "n": [300, 400], "grid": tensors}))
    expected = {"grid": grids.tolist() * 2, "n": [1, 2, 300, 400], "late": [None, None, "x", "y"]}
    assert read_all(rf.read_arrow(tmp_path))[0].to_pydict() == expected


def save(folder, parts):
    """As `save_to_disk` does."""
    folder.mkdir(parents=True)
    for name, ids in parts.items():
        write_arrow(folder / name, pa.table({"id": ids}))
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in parts]}))
    (folder / "dataset_info.json").write_text("{}")


def test_a_saved_dataset_is_the_files_of_its_state_and_one_split(tmp_path):
    save(tmp_path / "train", {"b.arrow": [0, 1], "a.arrow": [2]})
    save(tmp_path / "test", {"a.arrow": [9]})
    write_arrow(tmp_path / "train" / "cache-1f.arrow", pa.table({"id": [5]}))
    (tmp_path / "dataset_dict.json").write_text(json.dumps({"splits": ["test", "train"]}))
    assert values(rf.read_arrow(tmp_path / "train"), "id") == [0, 1, 2]
    assert values(rf.read_arrow(tmp_path, split="test"), "id") == [9]
    for split in (None, "valid"):
        with pytest.raises(ValueError, match=str(Option("split", "train"))):
            rf.read_arrow(tmp_path, split=split)
    (tmp_path / "train" / "a.arrow").unlink()
    with pytest.raises(rf.DataError, match=r"a\.arrow: the file is missing"):
        rf.read_arrow(tmp_path, split="train")


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_a_file_that_is_cut_short(tmp_path, new):
    write_arrow(tmp_path / "a.arrow", pa.table({"id": range(50)}), 20, new)
    (tmp_path / "b.arrow").write_bytes((tmp_path / "a.arrow").read_bytes()[:-30])
    with pytest.raises(rf.DataError, match=r"b\.arrow: it is cut short"):
        rf.read_arrow(tmp_path)
    table, stats = read_all(rf.read_arrow(tmp_path, on_error="skip"))
    assert (table.num_rows, stats["rows_skipped"]) == (50, 1)


@pytest.mark.parametrize(("type", "lost"), [(pa.string(), [12]), (pa.string_view(), range(10, 20))])
def test_a_damaged_value_takes_its_row_or_its_batch(tmp_path, type, lost):
    path = tmp_path / "a.arrow"
    write_arrow(path, pa.table({"text": pa.array([f"<{id}>" for id in range(30)], type)}), 10)
    path.write_bytes(path.read_bytes().replace(b"<12>", b"<\xff2>"))
    with pytest.raises(rf.DataError, match=f"row {lost[0]}: it cannot be decoded"):
        list(rf.read_arrow(path))
    table, stats = read_all(rf.read_arrow(path, on_error="skip"))
    assert table["text"].to_pylist() == [f"<{id}>" for id in range(30) if id not in lost]
    assert stats["rows_skipped"] == len(lost)


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_any_changed_byte_gives_rows_or_a_data_error(tmp_path, table, new):
    path, rng = tmp_path / "a.arrow", np.random.default_rng(0)
    write_arrow(path, table.select(["words", "pair", "image"])[103:109], 3, new)
    sound, refused = path.read_bytes(), 0
    for place in rng.choice(len(sound), 150, replace=False):
        path.write_bytes(sound[:place] + bytes([rng.integers(256)]) + sound[place + 1 :])
        try:
            for rows in rf.read_arrow(path).pipeline.source.read([Block(0, 0, 6)], Report()):
                rows.validate(full=True)
        except rf.DataError:
            refused += 1
    assert 0 < refused < 150
