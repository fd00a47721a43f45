"""Memory follows the buffer and the prefetch budget, not the data. Each measurement has a process of its own."""

import gzip
import shutil

import numpy as np
import pytest
from memory import measured

import raydata_feed as rf

MB = 1 << 20
PEAKS = """
import json, sys
import memory, raydata_feed as rf

folder, epochs, shuffle, feed = json.loads(sys.argv[1])
peak, peaks = memory.Peak(), []
with rf.load(rf.read_tfrecord(folder).shuffle(**shuffle).batch(1000), epochs=epochs, readers=2, **feed) as loader:
    for epoch in loader.epochs():
        for batch in loader:
            if loader.step % 100 == 1:
                memory.until_readers_rest(0.05)
        peaks.append(peak.mebibytes())
print(json.dumps(peaks))
"""
SPILLS = """
import json, sys, time
import numpy as np, ray, raydata_feed as rf
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

store, shuffle = json.loads(sys.argv[1])
context = ray.init(num_cpus=2, object_store_memory=store, include_dashboard=False)
data = rf.range(store // 400).map_batches(lambda batch: {**batch, "x": np.ones((len(batch["id"]), 500))})
data = data.shuffle(**shuffle).cast(id="int32") if shuffle is not None else data
rows = 0
with rf.load(data.batch(1000), mode="ray", epochs=1) as loader:
    for batch in loader:
        rows += len(batch["id"])
        time.sleep(2 if loader.step % 200 == 1 else 0.01)
    stats = get_memory_info_reply(get_state_from_address(context.address_info["address"])).store_stats
assert rows == store // 400
print(json.dumps([stats.spilled_bytes_total, stats.object_store_bytes_fallback]))
"""


def write(folder, kind, megabytes):
    """Rows of about 1 KB: one file of 8 MB over and over, since shards and gzip members may simply be joined."""
    folder.mkdir()
    draw = np.random.default_rng(0)
    with rf.TFRecordWriter(folder / ".unit") as writer:
        for id in range(8000):
            writer.write({"id": id, "blob": draw.bytes(500) * 2})
    unit = (folder / ".unit").read_bytes()
    unit = gzip.compress(unit, 1) if kind == "gzip" else unit
    for index in range(megabytes // 8):
        with open(folder / (f"{index:04}" if kind == "many" else "all"), "ab") as file:
            file.write(unit)
    return str(folder)


# The peak is reached only when every reader happens to hold a window at once. With small windows, that luck is worth
# less than the growth that these tests look for.
SMALL = {"buffer_bytes": 8 * MB}, {"prefetch_bytes": 8 * MB, "readers_in": "processes"}
GROWTH = 60  # MiB


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["many", "one", "gzip"])
def test_ten_times_the_data_takes_no_more_memory(tmp_path, kind):
    usual = write(tmp_path / "usual", kind, 320)
    large = write(tmp_path / "large", kind, 3200)
    try:
        peaks = measured(PEAKS, usual, 2, *SMALL)[-1], measured(PEAKS, large, 1, *SMALL)[-1]
        by_default = measured(PEAKS, large, 1, {}, {})[-1]
    finally:
        shutil.rmtree(tmp_path)
    print(kind, peaks, by_default, "MiB")
    assert peaks[1] < peaks[0] + GROWTH
    assert by_default < 1400  # the 664 MiB of docs/memory.md, three interpreters, and what their allocators keep


@pytest.mark.slow
@pytest.mark.parametrize("readers_in", ["threads", "processes"])
def test_memory_is_flat_over_30_epochs(tmp_path, readers_in):
    shuffle, feed = SMALL
    peaks = measured(PEAKS, write(tmp_path / "data", "many", 120), 30, shuffle, feed | {"readers_in": readers_in})
    print(readers_in, peaks, "MiB")
    assert peaks[-1] < peaks[4] + GROWTH


@pytest.mark.slow
def test_a_slow_trainer_holds_back_the_readers(tmp_path):
    small = {"buffer_bytes": 4 * MB}, {"prefetch_bytes": 4 * MB, "readers_in": "processes"}
    little = measured(PEAKS, write(tmp_path / "little", "many", 40), 1, *small)[-1]
    assert measured(PEAKS, write(tmp_path / "much", "one", 400), 1, *small)[-1] < little + 60


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("store", "shuffle"),
    [
        (80 * MB, {"buffer_bytes": 16 * MB}),
        (80 * MB, None),
        (512 * MB, {}),
    ],
)
def test_nothing_spills_with_data_ten_times_the_object_store(store, shuffle):
    assert measured(SPILLS, store, shuffle) == [0, 0]


@pytest.mark.slow
def test_more_than_2_gib_of_bytes_in_one_window(mode):
    def blobs(batch):
        return {"id": batch["id"], "blob": [bytes([id % 251]) * (MB + id) for id in batch["id"]]}

    data = rf.range(2200).map_batches(blobs).shuffle(buffer_bytes=4 << 30)
    ids = []
    with rf.load(data.batch(2100), mode=mode, epochs=1) as loader:
        for batch in loader:
            ids += batch["id"].tolist()
            assert all(
                blob == bytes([id % 251]) * (MB + id) for id, blob in zip(batch["id"], batch["blob"], strict=True)
            )
    assert sorted(ids) == list(range(2200)) != ids
