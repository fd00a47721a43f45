"""A resume is exact or refused, whatever was edited since the checkpoint."""

import gzip
import io
import json
import random
import tarfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from feeding import run, sequence, write_shards
from PIL import Image

import raydata_feed as rf

ROWS = 600
REFUSED = "cannot be resumed without losing or repeating rows"


def checkpoint_after(data, steps, column="id"):
    """The values of the first steps, and the checkpoint after them."""
    with rf.load(data) as loader:
        taken = [value for batch in loader.steps(steps) for value in batch[column].tolist()]
        return taken, json.loads(json.dumps(loader.state_dict()))


def values(data, column="id", epochs=1, **options):
    return [value for _, value in sequence(run(data, column, epochs=epochs, **options))]


def widened(width):
    return lambda row: {"id": row["id"], "blob": b"x" * width}


@pytest.mark.slow
def test_larger_rows_before_a_shuffle_are_refused(mode):
    def data(width):
        return rf.range(20_000).map(widened(width)).shuffle(buffer_bytes=400_000).batch(100)

    _, state = checkpoint_after(data(100), 30)
    with pytest.raises(rf.FeedError, match=f"{REFUSED}.*a stage before shuffle"):
        values(data(400), resume=state, mode=mode)
    with rf.load(data(400), mode=mode) as loader:
        loader.load_state_dict(state)
        with pytest.raises(rf.FeedError, match=REFUSED):
            next(iter(loader))


@pytest.mark.parametrize(
    "build",
    [
        lambda keep: rf.range(5000).filter(keep),
        lambda keep: rf.range(5000).filter(keep).shuffle(),
        lambda keep: rf.range(5000).shuffle().filter(keep),
        lambda keep: rf.range(5000).shuffle().filter(keep).take(2000).map(lambda row: row),
        lambda keep: rf.range(5000).shuffle().map_batches(lambda rows: {"id": rows["id"][keep(rows)]}),
        lambda keep: rf.mix([rf.range(5000).shuffle().filter(keep), rf.range(9)], [5, 1], until="all"),
    ],
)
def test_a_filter_that_keeps_other_rows_is_refused(build):
    _, state = checkpoint_after(build(lambda row: row["id"] % 3 > 0).batch(10), 73)
    with pytest.raises(rf.FeedError, match=REFUSED):
        values(build(lambda row: row["id"] % 7 > 0).batch(10), resume=state)


@pytest.mark.parametrize(
    "grouped", [lambda data: data.pack("tokens", 32).batch(2), lambda data: data.bucket_by_length("tokens", 2)]
)
def test_other_lengths_before_a_group_are_refused_and_other_tokens_are_not(grouped):
    def data(token, lengths):
        return grouped(rf.range(300).shuffle().map(lambda row: {"tokens": [token] * (row["id"] % lengths + 1)}))

    _, state = checkpoint_after(data(1, 9), 5, "tokens")
    expected = values(data(2, 9), "tokens")[10:]
    assert values(data(2, 9), "tokens", resume=state) == expected
    with pytest.raises(rf.FeedError, match="rows of other lengths"):
        values(data(1, 8), "tokens", resume=state)


def test_larger_rows_resume_where_they_cannot_move():
    """Without a shuffle after it, the edit only cuts a block's rows into more pieces."""
    for build in (lambda fn: rf.range(6400).take(300).map(fn), lambda fn: rf.range(6400).map(fn)):
        for before, after in ((10, 100_000), (100_000, 10)):
            taken, state = checkpoint_after(build(widened(before)).batch(10), 9)
            with rf.load(build(widened(after)).batch(10), resume=state) as loader:
                assert taken + [id for batch in loader.steps(25) for id in batch["id"]] == list(range(250))


@pytest.mark.parametrize("shuffle", [lambda data: data, lambda data: data.shuffle()])
def test_larger_rows_resume_beside_a_filter_though_they_are_cut_otherwise(shuffle):
    def data(width):
        return shuffle(rf.range(9600)).filter(lambda row: row["id"] % 3).map(widened(width)).batch(10)

    expected = checkpoint_after(data(10), 14)[0]
    for before, after in ((10, 500_000), (500_000, 10)):
        taken, state = checkpoint_after(data(before), 12)
        with rf.load(data(after), resume=state) as loader:
            assert taken + [id for batch in loader.steps(14) for id in batch["id"]] == expected


def dropping(digit):
    return lambda rows: {"id": rows["id"][rows["id"] % 10 != digit]}


def test_a_column_that_map_batches_numbers_afresh_is_not_taken_for_an_id():
    def data(parity):
        def keep(rows):
            kept = rows["x"][rows["x"] % 2 == parity].astype(int)
            return {"id": kept, "n": np.arange(len(kept))}

        numbered = rf.range(1024).map_batches(lambda rows: {"x": rows["id"] * 1.0, "n": np.arange(len(rows["id"]))})
        return numbered.map_batches(keep).batch(10)

    with pytest.raises(rf.FeedError, match=REFUSED):
        values(data(1), resume=checkpoint_after(data(0), 7)[1])


def sorting(sign):
    return lambda rows: {"id": sign * np.sort(sign * rows["id"])}


@pytest.mark.parametrize(("one", "other"), [(dropping(1), dropping(8)), (sorting(1), sorting(-1))])
@pytest.mark.parametrize("shuffle", [lambda data: data, lambda data: data.shuffle()])
def test_a_map_batches_that_gives_as_many_but_other_rows_is_refused(one, other, shuffle):
    _, state = checkpoint_after(shuffle(rf.range(6400).map_batches(one)).batch(10), 23)
    with pytest.raises(rf.FeedError, match=REFUSED):
        values(shuffle(rf.range(6400).map_batches(other)).batch(10), resume=state)


def test_other_lengths_are_refused_where_pack_comes_before_the_shuffle():
    def data(extra):
        documents = rf.range(4000).map(lambda row: {"tokens": [1] * (10 + extra * (row["id"] % 100 == 7))})
        return documents.pack("tokens", 512, mode="concat").shuffle().batch(4)

    _, state = checkpoint_after(data(0), 5, "tokens")
    with pytest.raises(rf.FeedError, match=REFUSED):
        values(data(1), "tokens", resume=state)


def test_an_epochs_end_allows_any_edit():
    _, state = checkpoint_after(rf.range(500).filter(lambda row: row["id"] % 2).shuffle().batch(50), 5)
    assert sorted(values(rf.range(500).filter(len).shuffle().batch(50), epochs=2, resume=state)) == list(range(500))


def images(bad):
    Image.new("L", (2, 2)).save(file := io.BytesIO(), "PNG")
    whole = file.getvalue()
    return rf.from_items([{"id": id, "image": b"?" * len(whole) if id == bad else whole} for id in range(1500)])


AROUND_TAKE = {
    "in order": lambda source, decode: decode(source).take(900),
    "after shuffle": lambda source, decode: decode(source.shuffle(buffer_bytes=20_000)).take(900),
    "between stages": lambda source, decode: (
        decode(source.shuffle().filter(len).map(lambda row: row)).take(900).filter(len)
    ),
    "steps": lambda source, decode: decode(source.shuffle()).batch(10).take(90),
    "after skip": lambda source, decode: decode(source).skip(7).take(900),
    "twice": lambda source, decode: decode(decode(source.map(lambda row: {**row, "b": row["image"]})), "b").take(900),
    "in a mix": lambda source, decode: rf.mix([decode(source.shuffle()).take(900)], [1], until="all"),
    "in a mix, with no take": lambda source, decode: (
        rf.mix([decode(source.shuffle())], [1], until="all").filter(len).take(900)
    ),
    "before map_batches": lambda source, decode: decode(source.shuffle()).take(900).map_batches(lambda rows: rows),
    "after a mix": lambda source, decode: decode(rf.mix([source.shuffle()], [1], until="all")).take(900),
}


@pytest.mark.parametrize("name", AROUND_TAKE)
def test_skipping_gets_a_checkpoint_past_a_bad_image(name):
    def data(bad, on_error):
        made = AROUND_TAKE[name](images(bad), lambda data, name="image": data.decode_image(name, on_error=on_error))
        return made if name == "steps" else made.batch(10)

    bad = values(data(None, "raise"))[700]
    taken = []
    with rf.load(data(bad, "raise")) as loader:
        with pytest.raises(rf.DataError, match="on_error='skip'"):
            for batch in loader:
                taken += batch["id"].tolist()
        state = loader.state_dict()
    assert len(taken) > 300
    mended = data(bad, "skip")
    expected = values(mended, epochs=2)
    assert len(expected) == 1800 and bad not in expected
    steps = run(mended, epochs=2, resume=state)
    assert taken + [id for _, id in sequence(steps)] == expected
    assert values(mended, epochs=2, resume=steps[2][2]) == expected[len(taken) + 30 :]


@pytest.mark.parametrize("before", ["raise", "skip"])
def test_skipping_does_not_hide_an_edited_filter(before):
    def data(modulus, on_error):
        source = (
            images(None).map(lambda row: {**row, "b": row["image"]}).shuffle().filter(lambda row: row["id"] % modulus)
        )
        return source.decode_image("image", on_error=on_error).decode_image("b", on_error=on_error).take(900).batch(10)

    _, state = checkpoint_after(data(3, before), 23)
    with pytest.raises(rf.FeedError, match=REFUSED):
        values(data(7, "skip"), resume=state)


def test_skipping_before_take_and_shuffle_keeps_the_rows_that_take_chose():
    def data(bad, on_error):
        return images(bad).decode_image("image", on_error=on_error).take(900).shuffle(buffer_bytes=4000).batch(10)

    expected = values(data(None, "raise"))
    bad = max(expected[-5:])  # past the sample
    taken, state = checkpoint_after(data(bad, "raise"), 20)
    assert sorted([*taken, *values(data(bad, "skip"), resume=state), bad]) == sorted(expected)


def write(folder, format):
    """ROWS rows in three files, and a dataset of their column `id`."""
    if format == "range":
        return rf.range(ROWS)
    if format.startswith("tfrecord"):
        shards = write_shards(folder, [ROWS // 3] * 3, "gzip" if format.endswith("gz") else None)
        return rf.read_tfrecord(shards, {"id": rf.FixedLen("int64")})
    for number, ids in enumerate(np.arange(ROWS).reshape(3, -1)):
        path = folder / f"{number}.{format}"
        if format == "parquet":
            pq.write_table(pa.table({"id": ids}), path, row_group_size=30)
        elif format == "tar":
            with tarfile.open(path, "w") as tar:
                for id in ids:
                    member = tarfile.TarInfo(f"{id}.cls")
                    member.size = len(str(id))
                    tar.addfile(member, io.BytesIO(str(id).encode()))
        else:
            lines = [f'{{"id": {id}}}' for id in ids] if "json" in format else ["id", *map(str, ids)]
            data = ids.tobytes() if format == "bin" else "\n".join(lines).encode()
            path.write_bytes(gzip.compress(data) if format.endswith("gz") else data)
    if format == "tar":
        return rf.read_webdataset(folder).map(lambda row: {"id": row["cls"]})
    if format == "bin":
        return rf.read_fixed_length(folder, [("id", "i8")])
    return {"parquet": rf.read_parquet, "jsonl": rf.read_jsonl, "csv": rf.read_csv}[format.removesuffix(".gz")](folder)


FORMATS = ["range", "tfrecord", "tfrecord.gz", "csv", "csv.gz", "jsonl", "jsonl.gz", "parquet", "tar", "bin"]
ORIGINAL = {"width": 10, "fill": b"x", "modulus": 5}
EDITS = [{}, {"fill": b"y"}, {"width": 14}, {"width": 90}, {"width": 1}, {"modulus": 7}, {"modulus": 301}]


MORE_DRAWS = [pytest.param("local", seed, marks=pytest.mark.slow) for seed in range(20, 70)]


def pipeline(source, kinds, buffer, width, fill, modulus):
    stages = {
        "map": lambda data: data.map(lambda row: {"id": row["id"], "blob": fill * (width + row["id"] % 9)}),
        "random_map": lambda data: data.random_map(lambda row, rng: {**row, "noise": rng.random() + len(fill)}),
        "filter": lambda data: data.filter(lambda row: row["id"] % modulus != 1),
        "map_batches": lambda data: data.map_batches(
            lambda rows: {name: column[rows["id"] % modulus != 2] for name, column in rows.items()}
        ),
        "shuffle": lambda data: data.shuffle(seed=1, buffer_bytes=buffer),
        "take": lambda data: data.take(ROWS),
        "mix": lambda data: rf.mix(
            [data, data.map(lambda row: {**row, "id": row["id"] + ROWS})], [1, 1], until="first"
        ),
    }
    for kind in kinds:
        source = stages[kind](source)
    return source


@pytest.mark.parametrize(
    ("mode", "seed"), [*(("local", seed) for seed in range(20)), ("ray", 3), *MORE_DRAWS], indirect=["mode"]
)
def test_a_drawn_pipeline_resumes_exactly_or_is_refused(tmp_path, mode, seed):
    draw = random.Random(seed)
    source = write(tmp_path, FORMATS[seed % len(FORMATS)])
    kinds = draw.sample(["map", "random_map", "filter", "map_batches", "shuffle"], draw.randint(2, 5))
    kinds += draw.choice([[], [], ["take"], ["mix"]])
    buffer, edit = draw.choice([1500, 6000, 1 << 20]), EDITS[seed % len(EDITS)]
    original, edited = (pipeline(source, kinds, buffer, **ORIGINAL | each) for each in ({}, edit))

    def setting():
        return {"readers": draw.randint(1, 3), "trainers": draw.randint(1, 3), "epochs": 2}

    steps = run(original.batch(draw.randint(2, 30)), **setting())
    stop = draw.randrange(len(steps) // 2)
    taken, unbroken = sequence(steps[: stop + 1]), sequence(steps[stop + 1 :])
    before_shuffle = kinds[: kinds.index("shuffle")] if "shuffle" in kinds else []
    moves = ("width" in edit and "map" in before_shuffle) or (
        "modulus" in edit and bool({"filter", "map_batches"} & set(kinds))
    )
    try:
        rest = sequence(run(edited.batch(draw.randint(2, 30)), resume=steps[stop][2], mode=mode, **setting()))
    except rf.FeedError as error:
        assert moves and REFUSED in str(error)
        return
    if not moves:
        assert rest == unbroken
    # Whatever the edit, no row comes twice in an epoch, and every row that both pipelines keep comes once.
    assert max(Counter(taken + rest).values()) == 1
    wanted = set(sequence(run(edited.batch(1000), epochs=2)))
    assert set(rest) <= wanted
    assert wanted & set(taken + unbroken) <= set(taken + rest)
