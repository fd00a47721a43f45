import csv
import datetime
import gzip
import pickle
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from feeding import order, run, sequence
from tuning import as_if_large

import raydata_feed as rf
from raydata_feed.formats.parquet.source import ParquetSource
from raydata_feed.formats.source import Block, Report
from raydata_feed.storage.base import LocalStorage


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def numbered(path, start, stop, **options):
    return write(path, {"id": np.arange(start, stop), "text": [f"row {id}" for id in range(start, stop)]}, **options)


def read(data):
    """All rows, and the number skipped."""
    with rf.Feed(data.batch(4096), epochs=1) as feed:
        rows = [row for batch in feed.loader(format="arrow") for row in batch.to_pylist()]
        return rows, feed.stats()["rows_skipped"]


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0xFF
    path.write_bytes(content)


@pytest.fixture
def fetched(monkeypatch):
    """The size of each read from storage."""
    sizes, read_ranges = [], LocalStorage.read_ranges

    def counted(self, shards, starts, stops, *rest):
        sizes.append(int((stops - starts).sum()))
        read_ranges(self, shards, starts, stops, *rest)

    monkeypatch.setattr(LocalStorage, "read_ranges", counted)
    return sizes


def test_public_files_read_as_pyarrow_reads_them(samples):
    paths = sorted((samples / "parquet").glob("*.parquet"))
    assert len(paths) == 11
    for path in paths:
        assert read(rf.read_parquet(path))[0] == pq.read_table(path, coerce_int96_timestamp_unit="us").to_pylist()


def test_a_public_file_gives_its_expected_values(samples):
    rows, _ = read(rf.read_parquet(samples / "parquet/delta_encoding_optional_column.parquet"))
    with open(samples / "parquet/delta_encoding_optional_column_expect.csv") as file:
        expected = list(csv.reader(file))[1:]
    assert [["" if value is None else str(value) for value in row.values()] for row in rows] == expected


@pytest.mark.parametrize("group_rows", [20, 700, 3000])
def test_every_row_comes_once_and_a_checkpoint_resumes(tmp_path, group_rows):
    for index, (start, stop) in enumerate([(0, 3000), (3000, 3000), (3000, 3001), (3001, 5000)]):
        numbered(tmp_path / f"{index}.parquet", start, stop, row_group_size=group_rows)
    assert order(rf.read_parquet(tmp_path)) == list(range(5000))
    data = rf.read_parquet(tmp_path).shuffle(buffer_bytes=30_000).batch(500)
    steps = run(data, epochs=1, readers=2)
    ids = [id for _, id in sequence(steps)]
    assert sorted(ids) == list(range(5000)) != ids
    for step in (2, 7):
        assert sequence(run(data, epochs=1, readers=1, resume=steps[step][2])) == sequence(steps[step + 1 :])


def test_a_stream_gives_the_same_rows_however_it_is_cut(tmp_path):
    path = numbered(tmp_path / "a.parquet", 0, 3000, row_group_size=1000)
    source, size = pickle.loads(pickle.dumps(ParquetSource(path))), path.stat().st_size
    whole, cuts = source.stream(Block(0, 0, size)), [size * part // 7 for part in range(8)]
    for start, stop in pairwise(cuts):
        alone = source.stream(Block(0, 0, size))
        alone.skip(start)
        ids = [
            [id for rows in stream.read(stop, Report()) for id in rows["id"].to_pylist()] for stream in (whole, alone)
        ]
        assert ids[0] == ids[1] == list(range(3000 * start // size, 3000 * stop // size))


@pytest.mark.parametrize("shape", ["repeated", "late", "large", "lists", "delta"])
def test_a_small_file_that_decodes_to_much_comes_in_bounded_batches(tmp_path, shape):
    places = np.repeat([0, 1], [20_000 if shape == "late" else 0, 1000]).astype(np.int32)
    column = pa.DictionaryArray.from_arrays(places, ["", "x" * 100_000])
    options = {"store_schema": False}
    if shape == "lists":
        column = pa.ListArray.from_arrays(np.arange(501) * 10_000, np.zeros(5_000_000))
    elif shape == "large":
        column, options = column.dictionary_decode().cast(pa.large_string()), {}
    elif shape == "delta":
        column, options = column.dictionary_decode(), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    path = write(tmp_path / "a.parquet", {"value": column}, **options)
    assert path.stat().st_size < 200_000
    before, count = pa.total_allocated_bytes(), 0
    for rows in ParquetSource(path).read([Block(0, 0, path.stat().st_size)], Report()):
        count += rows.num_rows
        assert rows.nbytes < 5 << 20 and pa.total_allocated_bytes() - before < 20 << 20
    assert count == len(column)


def test_a_large_group_in_a_later_file_is_never_held_whole(tmp_path, fetched):
    for index in range(3):
        write(tmp_path / f"{index}.parquet", {"id": np.arange(100)})
    path = write(tmp_path / "3.parquet", {"id": np.arange(3_000_000)}, row_group_size=3_000_000, compression="none")
    before = pa.total_allocated_bytes()
    batches = ParquetSource(tmp_path).read([Block(3, 0, 100)], Report())
    assert max(pa.total_allocated_bytes() - before for _ in batches) < 16 << 20
    assert max(fetched) < 6 << 20 and sum(fetched) > path.stat().st_size * 0.99


@pytest.mark.parametrize("group_rows", [2000, 20_000])
def test_an_epoch_reads_the_chosen_columns_about_once(tmp_path, fetched, group_rows):
    values = np.random.default_rng(0).integers(1 << 60, size=(4, 20_000))
    for index in range(24):
        write(tmp_path / f"{index}.parquet", dict(zip("abcd", values, strict=True)), row_group_size=group_rows)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    for columns, share in ((None, 1), (["c"], 1 / 4)):
        fetched.clear()
        data = rf.read_parquet(tmp_path, columns=columns).shuffle(buffer_bytes=4 << 20).batch(50_000)
        assert sum(len(batch["c"]) for batch in data) == 480_000
        assert 0.9 < sum(fetched) / (size * share) < 1.2


def test_few_footers_are_read_at_first_and_few_files_are_counted(tmp_path, fetched):
    content = numbered(tmp_path / "0.parquet", 0, 3).read_bytes()
    assert ParquetSource(tmp_path).known_count() == 3
    assert ParquetSource(tmp_path, on_error="skip").known_count() is None
    for index in range(1, 300):
        (tmp_path / f"{index}.parquet").write_bytes(content)
    fetched.clear()
    assert ParquetSource(as_if_large(tmp_path)).known_count() is None
    assert len(fetched) <= 32


def test_columns_match_by_name_and_defaults_fill_in(tmp_path):
    write(tmp_path / "a.parquet", {"n": pa.array([1, None], pa.int32()), "x": pa.array([None, 2], pa.float32())})
    write(tmp_path / "b.parquet", {"tags": [["a"], None], "n": [1 << 40, 4]})
    assert [row["tags"] for row in read(rf.read_parquet(tmp_path))[0]] == [None, None, ["a"], None]
    rows, _ = read(rf.read_parquet(tmp_path, defaults={"x": 0.1, "tags": [], "n": None}, key_column="key"))
    tenth = float(np.float32(0.1))
    assert [list(row.values()) for row in rows] == [
        [1, tenth, [], "a.parquet:0"],
        [None, 2, [], "a.parquet:1"],
        [1 << 40, tenth, ["a"], "b.parquet:0"],
        [4, tenth, [], "b.parquet:1"],
    ]
    assert read(rf.read_parquet(tmp_path, columns=["new"], defaults={"new": "z"}))[0] == [{"new": "z"}] * 4


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ({"n": [7.0]}, None),
        ({"n": [7.5]}, "column 'n' is double here, but int64 .*cannot hold 7.5"),
        ({"n": ["7"]}, "column 'n' is .*string.* here, but int64"),
        ({"n": [7], "more": [1]}, "column 'more' is not in the files that were sampled"),
        ({"m": [7]}, "column 'm' is not in"),
    ],
)
def test_a_file_beyond_the_sample_is_cast_or_refused(tmp_path, late, message):
    for index in range(40):
        write(tmp_path / f"{index:02}.parquet", late if index == 1 else {"n": [7]})
    data = rf.read_parquet(as_if_large(tmp_path), on_error="skip")
    if message is None:
        assert order(data, column="n") == [7] * 40
        return
    with pytest.raises(rf.DataError, match=r"01\.parquet: " + message):
        read(data)


def test_a_column_of_nulls_takes_its_type_from_a_later_file(tmp_path):
    for index in range(40):
        write(tmp_path / f"{index:02}.parquet", {"note": ["here" if index == 1 else None]})
    assert order(rf.read_parquet(tmp_path), column="note") == [None, "here"] + [None] * 38


def test_folders_give_columns(tmp_path):
    root = tmp_path / "rate=0.1" / "table"
    write(root / "year=2020/month=01/city=S%C3%A3o%2FP/0.parquet", {"id": [0]})
    write(root / "year=2020/month=11/city=__HIVE_DEFAULT_PARTITION__/0.parquet", {"id": [1, 2]})
    assert read(rf.read_parquet(root))[0][:2] == [
        {"id": 0, "year": 2020, "month": "01", "city": "São/P"},
        {"id": 1, "year": 2020, "month": "11", "city": None},
    ]
    assert order(rf.read_parquet(root, columns=["city"], defaults={"city": "?"}), column="city") == ["São/P", "?", "?"]


def test_nested_dotted_and_old_columns_keep_their_values(tmp_path):
    columns = {
        "a": [{"b": 1, "c": "x"}, None],
        "a.b": [2, 3],
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
        "kind": pa.array(["u", None]).dictionary_encode(),
        "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int16(), 2)),
        "end": [datetime.datetime(9999, 12, 31), None],
    }
    path = write(tmp_path / "a.parquet", columns | {"__index_level_0__": [5, 9]}, use_deprecated_int96_timestamps=True)
    assert read(rf.read_parquet(path))[0] == pa.table(columns).to_pylist()
    assert read(rf.read_parquet(path, columns=["a.b"]))[0] == [{"a.b": 2}, {"a.b": 3}]


@pytest.mark.parametrize("buffer_bytes", [100_000, 1 << 24])
def test_damage_loses_the_rest_of_its_row_group(tmp_path, buffer_bytes):
    options = {"write_page_checksum": True, "use_dictionary": False, "compression": "none", "data_page_size": 100}
    path = numbered(tmp_path / "a.parquet", 0, 20_000, row_group_size=1000, write_batch_size=100, **options)
    chunk = pq.read_metadata(path).row_group(7).column(0)
    flip(path, chunk.data_page_offset + chunk.total_compressed_size - 20)
    with pytest.raises(rf.DataError, match=r"a\.parquet: row 7\d\d\d: row group 7 is damaged .*CRC"):
        read(rf.read_parquet(path))
    rows, skipped = read(rf.read_parquet(path, on_error="skip").shuffle(buffer_bytes=buffer_bytes))
    assert 100 <= skipped < 1000
    assert sorted(row["id"] for row in rows) == [*range(8000 - skipped), *range(8000, 20_000)]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-9], "truncated"),
        (lambda content: b"id,text\n1,a\n2,b\n", "not a Parquet file"),
        (gzip.compress, "gunzip"),
        (lambda content: content[:-8] + b"\xff\xff\xff\x7fPAR1", "footer claims"),
        (lambda content: content[:-600] + b"\xff" * 592 + content[-8:], "footer cannot be read"),
    ],
)
def test_a_file_without_a_sound_footer_is_an_error_or_one_skip(tmp_path, spoil, message):
    content = numbered(tmp_path / "b.parquet", 0, 1000, row_group_size=100).read_bytes()
    (tmp_path / "a.parquet").write_bytes(spoil(content))
    with pytest.raises(rf.DataError, match=rf"a\.parquet: .*{message}"):
        rf.read_parquet(tmp_path)
    rows, skipped = read(rf.read_parquet(tmp_path, on_error="skip").shuffle(buffer_bytes=5000))
    assert (len(rows), skipped) == (1000, 1)


def test_a_changed_byte_in_the_footer_gives_rows_or_a_data_error(tmp_path):
    path = write(tmp_path / "a.parquet", {"tags": [["a"], None, []]}, store_schema=False, row_group_size=2)
    content, refused = path.read_bytes(), 0
    for offset in range(len(content) - pq.read_metadata(path).serialized_size - 8, len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x10]) + content[offset + 1 :])
        try:
            for rows in ParquetSource(path).read([Block(0, 0, len(content))], Report()):
                rows.validate(full=True)
        except rf.DataError:
            refused += 1
    assert refused > 50


def test_a_failed_read_is_never_skipped(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": np.arange(1_500_000)}, row_group_size=1 << 21, compression="none")
    batches = ParquetSource(path, on_error="skip").read([Block(0, 0, 100)], Report())
    next(batches)
    path.unlink()
    with pytest.raises(rf.DataError, match="was removed"):
        list(batches)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"columns": "id"}, TypeError, "list of column names"),
        ({"columns": []}, ValueError, "at least one"),
        ({"columns": ["Id"]}, ValueError, r"the files have \['id', 'text'\]"),
        ({"defaults": [1]}, TypeError, "must be a dict"),
        ({"defaults": {"Id": 1}}, ValueError, "check the spelling"),
        ({"defaults": {"id": 0.5}}, ValueError, "the column is int64"),
    ],
)
def test_wrong_arguments_are_refused_where_written(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        rf.read_parquet(numbered(tmp_path / "a.parquet", 0, 3), **options)
