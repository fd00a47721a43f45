"""Parquet files of very many columns: large footers, and row groups that go through a temporary file."""

import gc
import os
import random
import tempfile

import memory
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from feeding import run, sequence
from test_parquet import flip, numbered, read, write
from tuning import tuned

import raydata_feed as rf
from raydata_feed import _native
from raydata_feed.formats.parquet import file as parquet_file
from raydata_feed.formats.parquet.source import ParquetSource
from raydata_feed.formats.source import Block, Report

PEAK = """
import json, sys
import memory, raydata_feed as rf

folder, shuffled = json.loads(sys.argv[1])
peak, data, rows = memory.Peak(), rf.read_parquet(folder), 0
with rf.load((data.shuffle() if shuffled else data).batch(256), epochs=1, readers=2) as loader:
    for batch in loader:
        rows += len(batch["c4999"])
print(json.dumps([rows, peak.mebibytes()]))
"""


def wide_columns(count):
    ids = range(count)
    return {
        "id": np.arange(count),
        **{f"c{index}": np.arange(count) * index for index in range(300)},
        "kind": pa.array([None if id % 5 == 0 else "ab"[id % 2] * 900 for id in ids]).dictionary_encode(),
        "text": [f"row {id}" for id in ids],
        "pair": [{"a": id, "b": ["x"] * (id % 3)} for id in ids],
    }


def batches(path, **tuning):
    source = ParquetSource(tuned(path, **tuning), on_error="skip")
    return [source.sample().rows, *source.read([Block(0, 0, path.stat().st_size)], Report())]


def test_wide_rows_keep_their_values_and_resume(tmp_path):
    columns = wide_columns(600)
    path = write(tmp_path / "a.parquet", columns, row_group_size=250)
    assert read(rf.read_parquet(path))[0] == pa.table(columns).to_pylist()
    data = rf.read_parquet(path).shuffle(buffer_bytes=600_000).batch(100)
    steps = run(data, epochs=1)
    assert sorted(id for _, id in sequence(steps)) == list(range(600))
    assert sequence(run(data, epochs=1, resume=steps[3][2])) == sequence(steps[4:])


@pytest.mark.parametrize("damaged", [False, True])
def test_a_wide_group_is_cut_as_a_narrow_one_is(tmp_path, damaged):
    """The cuts decide the sample and the rows that damage takes, and so the order."""
    options = {"write_page_checksum": True, "data_page_size": 100, "write_batch_size": 100}
    path = write(tmp_path / "a.parquet", wide_columns(3000), **options)
    if damaged:
        chunk = pq.read_metadata(path).row_group(0).column(200)
        flip(path, chunk.dictionary_page_offset + chunk.total_compressed_size - 20)
    spilled = batches(path)
    assert len(spilled) > 4 and (sum(map(len, spilled[1:])) < 3000) == damaged
    assert spilled == batches(path, wide_leaves=1000)


def test_an_unusable_temporary_folder_is_named_and_never_skipped(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", wide_columns(3000))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(rf.FeedError, match=r"cannot be decoded into .*missing.*TMPDIR"):
        batches(path)


def test_a_large_footer_is_read_a_row_group_at_a_time(tmp_path):
    path = numbered(tmp_path / "a.parquet", 0, 600, row_group_size=3)
    whole = batches(path)
    assert ParquetSource(tuned(path, large_group_bytes=1))._footers[0].is_large
    assert batches(path, large_group_bytes=1) == whole


def test_the_search_for_row_groups_stays_within_a_damaged_footer(tmp_path):
    path = numbered(tmp_path / "a.parquet", 0, 60, row_group_size=3)
    footer, rng = path.read_bytes()[-8 - pq.read_metadata(path).serialized_size : -8], random.Random(0)
    places = np.empty(30, np.int64)
    assert _native.find_row_groups(memoryview(footer), places) == 22
    assert _native.find_row_groups(memoryview(footer), places[:21]) == 0
    for _ in range(3000):
        spoilt = bytearray(footer[: rng.choice([None, rng.randrange(1, len(footer))])])
        spoilt[rng.randrange(len(spoilt))] = rng.randrange(256)
        found = places[: _native.find_row_groups(memoryview(spoilt), places)].tolist()
        assert found == sorted(found) and all(0 < place <= len(spoilt) for place in found)


def test_reading_a_footer_leaves_nothing_behind(tmp_path):
    def kept():
        gc.collect()
        return sum(type(each) is parquet_file._Blank for each in gc.get_objects())

    before = kept()
    ParquetSource(numbered(tmp_path / "a.parquet", 0, 10))
    assert kept() == before


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("files", "groups", "rows", "shuffled"),
    [(5, 1, 10_000, True), (12, 20, 200, True), (2, 1, 25_000, False)],
    ids=["large groups", "small groups", "in order"],
)
def test_5000_columns_take_under_1_gib(tmp_path, files, groups, rows, shuffled):
    rng = np.random.default_rng(0)
    table = pa.table({f"c{index}": rng.random(rows, "float32") for index in range(5000)})
    with pq.ParquetWriter(tmp_path / "0.parquet", table.schema) as writer:
        for _ in range(groups):
            writer.write_table(table)
    del table
    for index in range(1, files):
        os.link(tmp_path / "0.parquet", tmp_path / f"{index}.parquet")
    count, peak = memory.measured(PEAK, str(tmp_path), shuffled)
    print(peak, "MiB")
    assert count == files * groups * rows and peak < 1024
