"""Records that are skipped, and records that kill their reader."""

import logging
import os

import pytest
from feeding import FEATURES, on_every_rank, order, write_shards

import raydata_feed as rf


def write_with_bad(path, count, bad):
    with rf.TFRecordWriter(path) as writer:
        for id in range(count):
            writer.write({"id": "text" if id in bad else id, "blob": b""})
    return rf.read_tfrecord(path, FEATURES, on_error="skip")


def test_skips_are_counted_and_keep_order_and_lockstep(tmp_path, mode, caplog):
    bad = range(5, 600, 20)
    data = write_with_bad(tmp_path / "data", 600, bad).shuffle(buffer_bytes=2000)
    with caplog.at_level(logging.WARNING), rf.Feed(data.batch(4), mode=mode, trainers=3, epochs=1, readers=2) as feed:
        ranks = on_every_rank(feed, list)
        assert feed.stats()["rows_skipped"] == len(bad)
    assert len({record.message for record in caplog.records if "data, offset" in record.message}) == len(bad)
    ids = [id for step in zip(*ranks, strict=True) for batch in step for id in batch["id"]]
    assert ids == order(data)
    assert sorted(ids) == sorted(set(range(600)) - set(bad))


@pytest.mark.parametrize(
    ("count", "bad", "share", "fails"),
    [
        (1000, range(100), 0.1, False),
        (1000, range(101), 0.1, True),
        (1000, range(900), 0.9, False),
        (20, range(10), 0.1, False),
        (5, range(5), 0.1, True),
        (1000, [7], 0, True),
    ],
)
def test_too_many_skips_fail(tmp_path, count, bad, share, fails):
    data = write_with_bad(tmp_path / "data", count, bad)
    if fails:
        with pytest.raises(rf.DataError, match=rf"{len(bad)} of the .*max_skipped_share.*offset"):
            order(data, max_skipped_share=share)
    else:
        assert len(order(data, max_skipped_share=share)) == count - len(bad)


def fatal(row):
    if row["id"] == 2500:
        os._exit(1)
    return row


@pytest.mark.parametrize(
    "build",
    [
        lambda data: data.shuffle().map(fatal),
        pytest.param(lambda data: data.map(fatal).shuffle(buffer_bytes=9000), marks=pytest.mark.slow),
        pytest.param(lambda data: data.skip(2500).map(fatal), marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_record_that_kills_its_reader_is_named(tmp_path, ray_cluster, build):
    data = rf.read_tfrecord(write_shards(tmp_path, [1500, 1500]), FEATURES, key_column="key")
    (key,) = (row["key"] for row in data if row["id"] == 2500)
    with (
        pytest.raises(rf.DataError, match=r"readers in turn died here, while map\(fatal\)") as caught,
        rf.load(build(data).batch(50), mode="ray", readers=2) as loader,
    ):
        list(loader)
    assert f"{caught.value.path}:{caught.value.offset}" == str(tmp_path / key)
