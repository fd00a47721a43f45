"""Memory follows the sizes that are seen while running, whatever the sample showed."""

import numpy as np
import pytest
from feeding import order, run, sequence, with_settings
from memory import measured

import raydata_feed as rf

MB = 1 << 20
PEAK = """
import json, sys
import memory, numpy as np, raydata_feed as rf

def rows_of(size):
    return lambda row: {"id": row["id"], "x": np.full(size, 1, np.uint8)}

def mix(sources):
    return rf.mix(sources, [1] * len(sources), until="all")

late = lambda row: row["id"] >= 5000  # no row of the sample passes
ids = rf.range(100_000)
pipeline, steps, folder = json.loads(sys.argv[1])
peak = memory.Peak()
with rf.load(eval(pipeline), readers=2) as loader:
    for batch in loader.steps(steps):
        if loader.step % (steps // 4) == 1:
            memory.until_readers_rest(0.2)
assert loader.step == steps
print(peak.mebibytes())
"""


def peak(pipeline, steps, folder=None):
    """In MiB, of a process that takes these steps, with its readers."""
    found = measured(PEAK, pipeline, steps, folder)
    print(pipeline, found, "MiB")
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    "pipeline",
    [
        "ids.map(rows_of(20_000_000)).batch(2)",
        "ids.shuffle().map(rows_of(20_000_000)).batch(2)",
        "ids.map(rows_of(20_000_000)).shuffle().batch(2)",
        "ids.filter(late).map(rows_of(20_000_000)).batch(2)",
        "ids.shuffle().filter(late).map(rows_of(20_000_000)).batch(2)",
        "ids.filter(late).map(rows_of(20_000_000)).shuffle().batch(2)",
        "ids.filter(late).map(rows_of(1_000_000)).shuffle().batch(32)",
        "ids.filter(late).map_batches(lambda rows: {'x': np.ones((len(rows['id']), 1 << 17))}).batch(32)",
        "mix([ids.filter(late).map(rows_of(1_000_000))] * 2).batch(32)",
    ],
)
def test_large_rows_stay_under_a_gibibyte(pipeline):
    assert peak(pipeline, 60) < 1024


@pytest.fixture(scope="module")
def token_files(tmp_path_factory):
    """350 MB once decoded, as they are and compressed."""
    folder, draw = tmp_path_factory.mktemp("tokens"), np.random.default_rng(0)
    for kind in ("plain", "gzip"):
        (folder / kind).mkdir()
        with rf.TFRecordWriter(unit := folder / kind / "00", compression="gzip" if kind == "gzip" else None) as writer:
            for _ in range(2000):
                writer.write({"tokens": draw.integers(50_000, size=draw.integers(100, 1000))})
        for number in range(1, 40):
            (folder / kind / f"{number:02}").write_bytes(unit.read_bytes())
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("sources", [30, 300])
@pytest.mark.parametrize(
    ("kind", "stages", "batch"),
    [
        ("plain", ".shuffle()", "padded_batch(256)"),
        ("gzip", ".shuffle()", "padded_batch(256)"),
        ("plain", ".shuffle().pack('tokens', 2048)", "batch(64)"),
    ],
)
def test_a_mixture_of_many_sources_stays_under_two_gibibytes(token_files, sources, kind, stages, batch):
    pipeline = f"mix([rf.read_tfrecord(folder){stages} for _ in range({sources})]).{batch}"
    assert peak(pipeline, 600, str(token_files / kind)) < 2048


def large(row):
    return {"id": row["id"], "x": bytes(MB)}


def late(row):
    return row["id"] >= 3900 and row["id"] % 5 > 0


SOURCE = rf.range(4000)
OVERFLOWING = {
    "in order": SOURCE.filter(late).map(large),
    "before shuffle": SOURCE.filter(late).map(large).shuffle(buffer_bytes=8 * MB),
    "after take": SOURCE.filter(len).take(4000).filter(late).map(large),
    "map_batches": SOURCE.filter(late).map_batches(lambda rows: {**rows, "x": np.zeros((len(rows["id"]), MB // 8))}),
    "cached": SOURCE.filter(late).map(large).cache(),
    "mixed": rf.mix([SOURCE.filter(late).map(large)], [1], until="all"),
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_calls_that_come_out_too_large_keep_the_promises(name):
    data = OVERFLOWING[name]
    steps = run(data.batch(3), epochs=1, readers=3)
    ids = [id for _, id in sequence(steps)]
    assert (sorted(ids) if "shuffle" in name else ids) == [id for id in range(3900, 4000) if id % 5]
    assert run(data.batch(3), epochs=1, readers=1) == steps
    for step in (1, 20):
        assert sequence(run(data.batch(7), epochs=1, resume=steps[step][2])) == sequence(steps[step + 1 :])


@pytest.mark.parametrize("staged", [False, True])
def test_a_part_that_is_gathered_an_output_at_a_time_gives_the_same_steps(staged):
    def nested(row):
        return {"id": row["id"], "x": bytes(2000), "y": None if row["id"] % 3 else [[row["id"]], []]}

    data = SOURCE.filter(late).map(nested).shuffle(buffer_bytes=40_000)
    data = (data.filter(len) if staged else data).batch(3)
    whole = with_settings(data, call_bytes=8000, chunk_bytes=8000, slow_call_rows=4)
    apart, options = with_settings(whole, large_row_bytes=1), {"epochs": 1, "prefetch_bytes": 20_000}
    steps = run(whole, **options)
    assert len(sequence(steps)) == 80 and run(apart, **options) == steps
    assert run(apart, resume=steps[12][2], **options) == steps[13:]
    with rf.load(apart, format="arrow", **options) as loader:
        assert all(row == nested(row) for batch in loader for row in batch.to_pylist())


def test_a_split_sample_shows_that_shapes_vary():
    data = rf.range(40).map(lambda row: {"id": row["id"], "x": np.zeros(3 * MB + row["id"], np.uint8)})
    assert str(data.schema.field("x").type) == "large_list<item: uint8>"
    assert order(data) == list(range(40))


def test_large_files_behind_small_ones_are_loaded_a_few_at_a_time(tmp_path):
    (tmp_path / "small").write_bytes(b"x")
    (tmp_path / "large").write_bytes(bytes(2 * MB))
    calls = []

    def sizes(rows):
        calls.append(sum(map(len, rows["path"])))
        return {"size": np.array([len(value) for value in rows["path"]])}

    paths = rf.from_items([{"path": "small"}] * 3960 + [{"path": "large"}] * 40)
    data = paths.load_files("path", root=tmp_path).map_batches(sizes)
    assert order(data, column="size") == [1] * 3960 + [2 * MB] * 40
    assert max(calls) <= 32 * MB
