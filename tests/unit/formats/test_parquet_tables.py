import datetime
import json
import sys

import pyarrow as pa
import pytest
from folders import AS_STORE, fill, parquet_bytes, rows_of

import raydata_feed as rf
from raydata_feed.cli import main

deltalake = pytest.importorskip("deltalake")
DAY = datetime.date(2020, 1, 2)


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


@pytest.fixture
def table(tmp_path):
    """It has deleted and updated rows, a checkpoint, a late column, and partition values that folders spell badly."""
    root = tmp_path / "lake" / "table"
    rows = pa.table({"id": range(6), "part": ["7", "7", "a b/%", "a b/%", None, "8"], "day": [DAY] * 6})
    deltalake.write_deltalake(
        root, rows, partition_by=["part", "day"], configuration={"delta.enableChangeDataFeed": "true"}
    )
    table = deltalake.DeltaTable(root)
    table.delete("id = 1")
    table.create_checkpoint()
    table.update({"id": "12"}, predicate="id = 2")
    more = pa.table({"id": [6], "part": ["7"], "day": [DAY], "late": [0.5]})
    deltalake.write_deltalake(root, more, mode="append", schema_mode="merge")
    return root


@pytest.mark.parametrize("system", [None, AS_STORE])
def test_a_delta_table_gives_its_live_rows(table, system):
    parts = {0: "7", 3: "a b/%", 4: None, 5: "8", 6: "7", 12: "a b/%"}
    expected = [{"id": id, "part": part, "day": DAY, "late": 0.5 if id == 6 else None} for id, part in parts.items()]
    for paths in (table, table.parent, table / "**/*.parquet"):
        assert by_id(rows_of(rf.read_parquet(paths, filesystem=system))) == expected
    for paths in (table / "part=7", table / "part=7/*/*"):
        assert by_id(rows_of(rf.read_parquet(paths, filesystem=system))) == [expected[0], expected[4]]


def test_the_command_and_the_files_of_an_old_version(table, capsys):
    assert main(["head", str(table)]) == 0
    assert {json.loads(line)["id"] for line in capsys.readouterr().out.splitlines()} <= {0, 3, 4, 5, 6, 12}
    old = deltalake.DeltaTable(table, version=0).file_uris()
    assert [row["id"] for row in by_id(rows_of(rf.read_parquet(old)))] == list(range(6))


def test_a_lost_file_and_a_missing_library_are_named(table, monkeypatch):
    next(table.glob("part=8/*/*")).unlink()
    with pytest.raises(rf.DataError, match="log lists this file"):
        rf.read_parquet(table)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(rf.DataError, match=r"pip install '\.\[delta\]'"):
        rf.read_parquet(table)


def test_column_mapping_is_refused(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"id": [1]}), configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(rf.DataError, match="column mapping"):
        rf.read_parquet(tmp_path)


def test_deletion_vectors_are_refused_once_a_file_has_one(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"id": [1, 2]}), configuration={"delta.enableDeletionVectors": "true"})
    assert len(rows_of(rf.read_parquet(tmp_path))) == 2
    add = json.loads((tmp_path / f"_delta_log/{0:020}.json").read_text().splitlines()[-1])["add"]
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": 34, "cardinality": 1}
    actions = [{"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": vector}}]
    (tmp_path / f"_delta_log/{1:020}.json").write_text("\n".join(map(json.dumps, actions)))
    with pytest.raises(rf.DataError, match="deletion vectors"):
        rf.read_parquet(tmp_path)


@pytest.mark.parametrize("system", [None, AS_STORE])
@pytest.mark.parametrize(
    ("name", "marker"), [("Hudi", ".hoodie/hoodie.properties"), ("Iceberg", "metadata/v1.metadata.json")]
)
def test_other_tables_are_refused_by_name(tmp_path, system, name, marker):
    fill(tmp_path, {marker: b"{}", "data/p=1/a.parquet": parquet_bytes({"id": [1]})})
    for paths in (tmp_path, tmp_path / "data/p=1", tmp_path / "**/*.parquet"):
        with pytest.raises(rf.DataError, match=f"{name} table"):
            rf.read_parquet(paths, filesystem=system)
    assert rows_of(rf.read_parquet(tmp_path / "data/p=1/a.parquet", filesystem=system)) == [{"id": 1, "p": 1}]
