"""`origins` names the records that a step held. The files' own bytes say whether it is right."""

import gzip
import io
import json
import struct
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from arrays import write_arrow
from feeding import run, with_settings
from folders import tar_bytes
from pictures import picture, saved

import raydata_feed as rf
from raydata_feed.cli import main
from raydata_feed.ordering import RULES_OF_VERSION_1

EOS = 9999


def documents(folder, first=0, files=3, count=40):
    """JSON Lines files, in which every token of a document is its id."""
    folder.mkdir()
    for file in range(files):
        ids = range(first + file * count, first + (file + 1) * count)
        lines = (json.dumps({"id": id, "tokens": [id] * (1 + id * 7 % 23)}) + "\n" for id in ids)
        (folder / f"{file}.jsonl").write_text("".join(lines))
    return rf.read_jsonl(folder)


def line_at(path, offset):
    data = Path(path).read_bytes()
    data = gzip.decompress(data) if path.endswith(".gz") else data
    assert offset == 0 or data[offset - 1] == ord("\n")
    return data[offset:].split(b"\n")[0]


def id_at(path, offset):
    return json.loads(line_at(path, offset))["id"]


def found(table, read=id_at):
    """(rank, row, what the file holds there) for each record."""
    return [(each["rank"], each["row"], read(each["path"], each["offset"])) for each in table.to_pylist()]


def given(ranks):
    return [(rank, row, value) for rank, values in enumerate(ranks) for row, value in enumerate(values)]


def segments(ranks):
    """As `given`, for each document of packed rows. A segment that is only an end token has None."""
    return [
        (rank, row, None if tokens[start] == EOS else tokens[start])
        for rank, row, (tokens, numbers) in given(ranks)
        for start in [numbers.index(number) for number in range(1, max(numbers) + 1)]
    ]


def both(batch):
    return {"id": np.stack([batch["tokens"], batch["segment_ids"]], axis=1)}


def agree(ours, theirs):
    return all(one[:2] == other[:2] and other[2] in (one[2], None) for one, other in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    ("rows", "remainder"), [(25, "keep"), (29, "keep"), (2, "keep"), (24, "keep"), (29, "drop"), (29, "pad")]
)
def test_every_step_across_epochs(rows, remainder):
    data = rf.range(rows).shuffle(seed=1).batch(4, remainder=remainder)
    valid = data.map(lambda batch: {"id": batch["id"][batch["_valid"]]}) if remainder == "pad" else data
    steps = run(valid, trainers=3, epochs=2)
    for step, (_, ranks, _) in enumerate(steps):
        for resume in [None, steps[step - 1][2]] if step else [None]:
            table = rf.origins(valid, step=step, trainers=3, resume=resume)
            assert found(table, lambda path, offset: offset) == given(ranks)
            assert set(table["source"].to_pylist()) == {"range"} and table["path"].null_count == len(table)


@pytest.mark.slow
def test_through_stages(tmp_path, mode):
    data = (
        documents(tmp_path / "a")
        .skip(5)
        .filter(lambda row: row["id"] % 3)
        .cache()
        .shuffle(buffer_bytes=2000)
        .random_map(lambda row, rng: {"id": row["id"], "draw": rng.random()})
        .filter(lambda row: row["draw"] < 0.8)
        .map_batches(lambda batch: {"id": batch["id"]})
        .batch(4)
        .take(6)
        .cast(id="int32")
    )
    steps = run(data, trainers=4, replicas=2, epochs=2)
    table = rf.origins(data, 9, trainers=4, replicas=2, mode=mode, readers=1)
    assert table.column_names == ["source", "path", "offset", "rank", "row"]
    assert found(table) == given(steps[9][1][::2])


@pytest.mark.parametrize("packing", [{}, {"eos": EOS}, {"mode": "concat"}, {"mode": "concat", "eos": EOS}], ids=str)
@pytest.mark.parametrize("shuffle_last", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_through_pack(tmp_path, packing, shuffle_last):
    data = documents(tmp_path / "a")
    data = (
        data.pack("tokens", 16, **packing).shuffle() if shuffle_last else data.shuffle().pack("tokens", 16, **packing)
    )
    data = data.batch(20).map(both)
    steps = run(data, trainers=2, epochs=2)
    for step in (1, len(steps) - 1):
        assert agree(found(rf.origins(data, step, trainers=2, resume=steps[0][2])), segments(steps[step][1]))


@pytest.mark.parametrize("pack_first", [False, True])
def test_through_mixtures_that_repeat(tmp_path, pack_first):
    a, b, c = (documents(tmp_path / name, 1000 * n, n + 1, 20).shuffle(seed=n) for n, name in enumerate("abc"))
    if pack_first:
        a, b, c = (each.pack("tokens", 32) for each in (a, b, c))
    data = rf.mix([rf.mix([a, b], [3, 1], until="all"), c], [2, 1], until="all")
    data = (data if pack_first else data.pack("tokens", 32)).batch(16).map(both)
    steps = run(data, trainers=2, epochs=1)
    for step in (0, len(steps) - 2):
        table = rf.origins(data, step, trainers=2)
        assert found(table) == segments(steps[step][1])
        pairs = {(each["source"], Path(each["path"]).parent.name) for each in table.to_pylist()}
        assert pairs == {("0/0", "a"), ("0/1", "b"), ("1", "c")}


def test_a_mixture_of_files_and_memory_with_no_stages(tmp_path):
    documents(tmp_path / "a")
    files, memory = rf.read_jsonl(tmp_path / "a", columns=["id"]), rf.from_arrays({"id": np.arange(500, 520)})
    data = rf.mix([files, memory.shuffle()], [1, 1], until="all").batch(10)
    table = rf.origins(data, 7)
    assert found(table, lambda path, at: id_at(path, at) if path else 500 + at) == given(run(data, epochs=1)[7][1])


def test_through_buckets(tmp_path):
    data = documents(tmp_path / "a").shuffle().bucket_by_length("tokens", 4, {"tokens": 23})
    steps = run(data, trainers=2, epochs=2)
    assert found(rf.origins(data, 20, trainers=2, resume=steps[16][2])) == given(steps[20][1])


def test_rows_that_cannot_be_matched_have_what_their_call_shares(tmp_path):
    def doubled(batch):
        return {"value": batch["id"].repeat(2)}

    files = documents(tmp_path / "a")
    early = files.map_batches(doubled).shuffle().batch(30)
    table, ids = rf.origins(early, 2), run(early, "value", epochs=1)[2][1][0]
    assert table["path"].to_pylist() == [str(tmp_path / "a" / f"{id // 40}.jsonl") for id in ids]
    assert table["offset"].null_count == 30

    late = files.shuffle().map_batches(doubled).batch(4)
    assert rf.origins(late, 0).to_pylist()[3] == dict(source="read_jsonl", path=None, offset=None, rank=0, row=3)
    mixed = rf.mix([rf.range(50), rf.range(50)], [1, 1], until="all").map_batches(doubled).batch(4)
    assert rf.origins(mixed, 0)["source"].null_count == 4


def uneven(batch):
    """As many rows as it gets, but the first twice and the second not at all."""
    return {"value": np.concatenate([batch["id"][:1], batch["id"][:1], batch["id"][2:]])[: len(batch["id"])]}


@pytest.mark.parametrize(
    ("function", "known"),
    [
        (lambda batch: {"id": batch["id"][batch["id"] % 3 > 0]}, lambda id: id),
        (lambda batch: {"id": batch["id"].repeat(2)}, lambda id: id),
        (lambda batch: {"id": batch["id"][::-1]}, lambda id: id),
        (lambda batch: {"value": batch["id"] + 0.5, "mean": np.full(len(batch["id"]), batch["id"].mean())}, int),
        (lambda batch: {"id": batch["id"] // 2 * 2 + 1 - batch["id"] % 2}, lambda id: id ^ 1),
        (lambda batch: {"id": batch["id"][::2] // 2}, None),
        (lambda batch: {"value": batch["id"][::-1]}, None),
        (uneven, None),
    ],
    ids=["filter", "repeat", "reverse", "rename", "swap ids", "renumber", "hidden reverse", "hidden drop"],
)
def test_rows_of_map_batches_are_matched_only_on_evidence(function, known):
    plain = rf.range(100).map_batches(function).batch(12)
    for data in (plain, with_settings(plain, follows_moves=RULES_OF_VERSION_1.follows_moves)):
        values = next(iter(next(iter(rf.Dataset(data.pipeline))).values())).tolist()
        assert rf.origins(data, 0)["offset"].to_pylist() == [known and known(value) for value in values]


def tfrecord_at(path, offset):
    data = Path(path).read_bytes()
    return int(data[offset + 12 :][: struct.unpack_from("<Q", data, offset)[0]])


def write_tfrecord(path, ids):
    with rf.TFRecordWriter(path) as writer:
        for id in ids:
            writer.write(b"%d" % id)


def member_at(path, offset):
    with tarfile.open(fileobj=io.BytesIO(Path(path).read_bytes()[offset:])) as tar:
        return int(tar.extractfile(tar.next()).read())


def lines(form, head="", pack=bytes):
    return lambda path, ids: path.write_bytes(pack((head + "".join(form % id + "\n" for id in ids)).encode()))


def number_at(path, offset):
    return int(line_at(path, offset))


def numbers(path):
    return np.fromfile(path, "<u2")


def write_numbers(path, ids):
    np.array(ids, "<u2").tofile(path)


# By suffix: how to write ids, the reader, the column, and how to find an id at an offset without this package.
FORMATS = {
    "tfrecord": (write_tfrecord, lambda folder: rf.read_tfrecord(folder, raw=True), "record", tfrecord_at),
    "txt": (lines("%d"), rf.read_text, "text", number_at),
    "txt.gz": (lines("%d", pack=gzip.compress), rf.read_text, "text", number_at),
    "csv": (lines("%d", "id\n"), rf.read_csv, "id", number_at),
    "json": (
        lambda path, ids: path.write_text(json.dumps([{"id": id} for id in ids])),
        rf.read_jsonl,
        "id",
        lambda path, at: json.JSONDecoder().raw_decode(Path(path).read_text()[at + 1 :].lstrip())[0]["id"],
    ),
    "tar": (
        lambda path, ids: path.write_bytes(tar_bytes((f"{id}.txt", b"%d" % id) for id in ids)),
        rf.read_webdataset,
        "txt",
        member_at,
    ),
    "parquet": (
        lambda path, ids: pq.write_table(pa.table({"id": ids}), path, row_group_size=7),
        rf.read_parquet,
        "id",
        lambda path, at: pq.read_table(path)["id"][at].as_py(),
    ),
    "arrow": (
        lambda path, ids: write_arrow(path, pa.table({"id": ids}), 7),
        rf.read_arrow,
        "id",
        lambda path, at: pa.ipc.open_stream(path).read_all()["id"][at].as_py(),
    ),
    "npz": (lambda path, ids: np.savez(path, id=ids), rf.read_numpy, "id", lambda path, at: np.load(path)["id"][at]),
    "dat": (
        lambda path, ids: write_numbers(path, [0, 0, *ids]),
        lambda folder: rf.read_fixed_length(folder, [("id", "<u2")], header_bytes=4),
        "id",
        lambda path, at: struct.unpack_from("<H", Path(path).read_bytes(), at)[0],
    ),
    "windows.bin": (
        lambda path, ids: write_numbers(path, np.repeat(ids, 3)),
        lambda folder: rf.read_tokens(folder, 3, dtype="uint16"),
        "tokens",
        lambda path, at: numbers(path)[3 * at],
    ),
    "documents.bin": (
        lambda path, ids: write_numbers(path, [token for id in ids for token in (id, 0, EOS)]),
        lambda folder: rf.read_tokens(folder, dtype="uint16", eos=EOS),
        "tokens",
        lambda path, at: numbers(path)[at],
    ),
    "own": (
        lines("%d"),
        lambda folder: rf.from_files(folder, lambda file: ({"id": int(line)} for line in file)),
        "id",
        lambda path, at: int(Path(path).read_text().split()[at]),
    ),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format(tmp_path, suffix):
    write, reader, column, read = FORMATS[suffix]
    for file in range(3):
        write(tmp_path / f"{file}.{suffix}", list(range(100 + 20 * file, 120 + 20 * file)))
    data = reader(tmp_path).shuffle().map(lambda row: {"id": int(np.ravel(row[column])[0])}).batch(25)
    assert found(rf.origins(data, 4), read) == given(run(data, epochs=2)[4][1])


def test_images(tmp_path):
    for number, name in enumerate(["b/1.png", "a/2.png", "b/0.png", "a/3.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(saved(picture(4, 4 + number)))
    data = rf.read_images(tmp_path, classes=["b", "a"]).shuffle().batch(4)
    held = found(rf.origins(data, 0), lambda path, at: Path(path).read_bytes()[at:])
    assert held == given(run(data, "image", epochs=1)[0][1])


class Shelves(rf.Source):
    def shards(self):
        return {"100": 10, "200": 10}

    def read(self, shard, start, stop):
        return {"id": int(shard) + np.arange(start, stop)}


@pytest.mark.parametrize("source", [Shelves(), [{"id": id} for id in range(20)]], ids=["Source", "sequence"])
def test_sources_of_your_own(source):
    data = rf.from_source(source).shuffle().batch(8)
    assert found(rf.origins(data, 1), lambda path, at: int(path or 0) + at) == given(run(data, epochs=1)[1][1])


def test_without_batch_a_step_is_a_row():
    assert rf.origins(rf.from_items(["a", "b", "c"]), 4)["offset"].to_pylist() == [1]


def test_a_checkpoint_saves_the_reading_before_it():
    seen = set()
    data = rf.range(200_000).map_batches(lambda batch: seen.update(batch["id"].tolist()) or batch).batch(10_000)
    state = run(data, epochs=1)[17][2]
    seen.clear()
    assert rf.origins(data, 19, resume=state, epochs=1, readers_in="threads")["offset"][0].as_py() == 190_000
    assert 199_999 in seen and not seen & set(range(20_000, 100_000))


def test_refusals():
    data = rf.range(10).batch(2)
    with pytest.raises(ValueError, match="step is 1, but the checkpoint is from step 3"):
        rf.origins(data, 1, resume=run(data, epochs=1)[2][2])
    with pytest.raises(ValueError, match="step is 5, but the feed ends after 5 steps"):
        rf.origins(data, 5, epochs=1)
    with pytest.raises(ValueError, match="belongs to another dataset"):
        rf.origins(rf.range(11).batch(2), 4, resume=run(data, epochs=1)[2][2])
    with pytest.raises(ValueError, match="cannot be replayed"):
        rf.origins(rf.from_generator(lambda: iter([1])), 0)
    with pytest.raises(ValueError, match="step is -1"):
        rf.origins(data, -1)
    with pytest.raises(rf.FeedError, match="has no batches"):
        rf.origins(rf.range(0).batch(2), 3)


def test_the_command_prints_each_row_with_its_records(tmp_path, capsys, monkeypatch):
    data = documents(tmp_path / "a").shuffle().pack("tokens", 32).batch(3)
    call = f"rf.read_jsonl({str(tmp_path / 'a')!r}).shuffle().pack('tokens', 32).batch(3)"
    (tmp_path / "traced_job.py").write_text(f"import raydata_feed as rf\ntrain = {call}\n")
    steps = run(data, "tokens", trainers=2, epochs=1)
    (tmp_path / "state.json").write_text(json.dumps(steps[1][2]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["trace", "traced_job:train", "--step", "4", "--trainers", "2", "--resume", "state.json"]) == 0
    printed = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(line["rank"], line["row"], line["values"]["tokens"]) for line in printed] == given(steps[4][1])
    records = [{**each, "rank": line["rank"], "row": line["row"]} for line in printed for each in line["origins"]]
    assert records == rf.origins(data, 4, trainers=2).to_pylist()
    (tmp_path / "a" / "9.jsonl").write_text('{"id": 1, "tokens": [1]}\n')
    (tmp_path / "grown_job.py").write_text(f"import raydata_feed as rf\ntrain = {call}\n")
    arguments = ["trace", "grown_job.py:train", "--step", "4", "--trainers", "2", "--resume", "state.json"]
    assert main(arguments) == 1 and "pass --allow-changes" in capsys.readouterr().err
    assert main([*arguments, "--allow-changes"]) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == printed


@pytest.mark.slow
def test_readers_in_processes_with_small_windows(tmp_path):
    a, b = (documents(tmp_path / name, 10_000 * (n + 1), 4, 2000) for n, name in enumerate("ab"))
    packed = [a.shuffle(buffer_bytes=100_000).pack("tokens", 32), b.pack("tokens", 32).shuffle(buffer_bytes=100_000)]
    data = rf.mix(packed, [1, 2], until="all").batch(32).map(both)
    steps = run(data, trainers=3, epochs=2)
    for step in (40, len(steps) - 5):
        table = rf.origins(data, step, trainers=3, resume=steps[step - 30][2], readers=2, readers_in="processes")
        assert found(table) == segments(steps[step][1])
