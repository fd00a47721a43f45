"""Object storage, against moto's S3 server through a proxy that adds 30 ms a request, 503s and cut connections."""

import gzip
import io
import json
import os
import pickle
import shutil
import socket
import tarfile
import threading
import time
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from feeding import FEATURES, order, run, write_shards
from pyarrow import fs
from s3_proxy import KEY, REGION, SECRET, Proxy
from tuning import as_if_large, tuned

import raydata_feed as rf
from raydata_feed.cli import main
from raydata_feed.formats.source import Block, Report
from raydata_feed.formats.tfrecord.framing import frame_payload
from raydata_feed.storage.listing import list_files, located, relative_names
from raydata_feed.storage.remote import objects as remote
from raydata_feed.storage.remote import requests as remote_requests
from raydata_feed.storage.remote.address import Address
from raydata_feed.storage.remote.store import Store


@pytest.fixture(scope="module")
def server():
    proxy = Proxy()
    yield proxy
    proxy.close()


@pytest.fixture
def s3(server, monkeypatch):
    server.reset()
    variables = {"ENDPOINT_URL": server.url, "REGION": REGION, "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    return server


def system(s3):
    return fs.S3FileSystem(access_key=KEY, secret_key=SECRET, region=REGION, endpoint_override=s3.url)


def signed(s3, path):
    return f"s3://{KEY}:{SECRET}@data/{path}?endpoint_override={s3.url}&region={REGION}"


def write_blobs(folder, format, files, rows, size):
    random = np.random.default_rng(0)
    for file in range(files):
        ids = range(file * rows, (file + 1) * rows)
        blobs = [random.bytes(int(random.integers(size // 2, size * 3 // 2))) for _ in ids]
        if format == "parquet":
            pq.write_table(pa.table({"id": ids, "blob": blobs}), folder / f"{file:03}", row_group_size=rows // 4)
            continue
        with rf.TFRecordWriter(folder / f"{file:03}") as writer:
            for id, blob in zip(ids, blobs, strict=True):
                writer.write({"id": id, "blob": blob})


@pytest.mark.parametrize(
    ("format", "size", "guessed"), [("tfrecord", 100_000, False), ("tfrecord", 5000, True), ("parquet", 5000, False)]
)
def test_an_epoch_has_the_order_of_the_disk_and_downloads_the_data_once(s3, tmp_path, format, size, guessed):
    write_blobs(tmp_path, format, 8, 2_500_000 // size, size)
    total, read = s3.upload(tmp_path, tmp_path.name), getattr(rf, f"read_{format}")
    expected = run(read(tmp_path).shuffle().batch(64), epochs=1)
    uri = f"s3://data/{tmp_path.name}"
    assert run(read(tuned(uri, always_scan_bytes=0) if guessed else uri).shuffle().batch(64), epochs=1) == expected
    assert total * 0.99 < s3.counts["bytes"] < total * 1.2


def test_windows_are_read_side_by_side_through_faults_without_a_head_each(s3, tmp_path):
    write_blobs(tmp_path, "tfrecord", 2, 300, 1000)
    s3.upload(tmp_path, "windows")
    s3.reset(faults=0.1)
    here, there = (
        rf.read_tfrecord(as_if_large(paths), key_column="key").shuffle(buffer_bytes=400_000).batch(64)
        for paths in (tmp_path, "s3://data/windows/0*")
    )
    assert run(there, "key", epochs=1) == run(here, "key", epochs=1)
    assert min(s3.counts["refused"], s3.counts["cut"]) > 0
    assert s3.counts["most at once"] > 2
    assert s3.counts["HEAD"] < s3.counts["GET"] / 2
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("raydata-feed")]


def test_small_data_whose_records_hold_records_reads_right(s3, tmp_path):
    payloads = [b"%d" % id for id in range(1100)] + [frame_payload(b"inner") * 20_000] * 3
    (tmp_path / "nested").write_bytes(b"".join(map(frame_payload, payloads)))
    s3.upload(tmp_path, "nested")
    assert order(rf.read_tfrecord("s3://data/nested", raw=True), column="record") == payloads


def test_a_delta_table_in_a_bucket_gives_its_live_rows(s3, tmp_path):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path, pa.table({"id": [1, 2, 3]}))
    deltalake.DeltaTable(tmp_path).delete("id = 2")
    s3.upload(tmp_path, "delta")
    for uri in ("s3://data/delta", signed(s3, "delta/part-{*,0*}.parquet")):
        assert order(rf.read_parquet(uri)) == [1, 3]


def tar_of(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def test_a_block_of_tar_samples_takes_one_request(s3, tmp_path):
    members = {f"{key:04}.{name}": bytes([key % 256]) * (key * 77 % 3000) for key in range(600) for name in "ab"}
    (tmp_path / "a.tar").write_bytes(tar_of(members))
    s3.upload(tmp_path, "held")
    here, there = (
        rf.read_webdataset(tuned(path, always_scan_bytes=0, kept_bytes=0)).pipeline.source
        for path in (tmp_path, "s3://data/held")
    )
    blocks = [Block(0, start, start + 100_000) for start in range(0, 2_000_000, 400_000)]
    s3.reset(faults=0)
    assert list(there.read(blocks, Report())) == list(here.read(blocks, Report())) != []
    assert s3.counts["GET"] == len(blocks)


LINES = b"".join(b"%d\n" % number for number in range(100_000, 160_000))
READERS = {
    "text": ({"a.gz": gzip.compress(LINES), "b": b"x\ny\n"}, {}),
    "csv": ({"a.csv": b'n,s\n1,"x\ny"\n2,z\n', "b.csv": b"n,s\n3,w\n"}, {}),
    "jsonl": ({"a": b'{"n": 1}\n{"n": 2}\n'}, {}),
    "fixed_length": ({"a": bytes(range(200))}, {"dtype": "u2"}),
    "webdataset": ({"a.tar": tar_of({"0.txt": b"a", "0.cls": b"1", "1.txt": b"b", "1.cls": b"2"})}, {}),
    "images": ({"cat/1.jpg": b"c", "dog/deep/2 %20é.png": b"dd", "dog/3": b"\xff\xd8\xff", "dog/.x.jpg": b"h"}, {}),
}


@pytest.mark.parametrize("name", READERS)
def test_every_reader(s3, tmp_path, name):
    files, options = READERS[name]
    for path, data in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(data)
    s3.upload(tmp_path, name)

    def result(paths, **where):
        data = getattr(rf, f"read_{name}")(paths, key_column="key", **options, **where).shuffle().batch(100_000)
        with rf.load(data, epochs=1, format="arrow") as loader:
            return [(batch, loader.state_dict()) for batch in loader]

    assert result(f"data/{name}", filesystem=system(s3)) == result(tmp_path) != []


@pytest.mark.slow
def test_load_files(s3):
    files = {f"{id} [x]": bytes([id]) * id for id in range(12)}
    for name, data in files.items():
        s3.put(f"loose/{name}", data)
    names = rf.from_items([*files, "s3://data/loose/3 [x]"])
    assert order(names.load_files("item", root=signed(s3, "loose")), column="item") == [*files.values(), b"\3\3\3"]
    assert s3.counts["most at once"] > 2
    with pytest.raises(rf.DataError, match="s3://data/loose/absent"):
        list(rf.from_items(["absent"]).load_files("item", root="data/loose", filesystem=system(s3)))


@pytest.mark.slow
def test_ray_mode(s3, tmp_path, ray_cluster):
    write_blobs(tmp_path, "tfrecord", 4, 100, 5000)
    total = s3.upload(tmp_path, "ray")
    there = rf.read_tfrecord(signed(s3, "ray")).shuffle(buffer_bytes=500_000).batch(50)
    here = rf.read_tfrecord(tmp_path).shuffle(buffer_bytes=500_000).batch(50)
    assert run(there, epochs=1, mode="ray", readers=2) == run(here, epochs=1)
    assert s3.counts["bytes"] < total * 1.2


def test_a_long_listing_is_complete(s3):
    names = [f"{id:04}" for id in range(1100)]
    for name in names:
        s3.put(f"many/{name}", b"x")
    assert relative_names(list_files("s3://data/many").paths) == names


def test_globs_match_as_on_disk(s3, tmp_path):
    for path in ["a.rec", "a-b/c.rec", "a/b.rec", "a/deep/c.txt", "run[1]/d.rec", "_SUCCESS", ".git/e.rec"]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(b"x")
    s3.upload(tmp_path, "globs")
    s3.reset(delay=0, faults=0)
    subtree = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    for patterns in (["*"], ["**/*.rec"], ["?/*", "a.rec"], ["*/"], ["run[1]/*"], ["*/deep"], ["a/**"], ["_SUCCESS"]):
        expected = list_files([f"{tmp_path}/{pattern}" for pattern in patterns]).paths
        found = list_files([f"s3://data/globs/{pattern}" for pattern in patterns]).paths
        assert [path.replace("s3://data/globs", str(tmp_path)) for path in found] == expected
        assert list_files(located(patterns, subtree)).paths == expected
    with pytest.raises(FileNotFoundError, match=r"no file matches 's3://data/globs/\*\.csv'"):
        list_files("s3://data/globs/*.csv")


@pytest.mark.parametrize("change", ["removed", "longer", "same size"])
def test_a_change_is_an_error_even_where_damage_is_skipped(s3, change):
    s3.put("changing/a", b"one\ntwo\n")
    data = rf.read_text("s3://data/changing", on_error="skip")
    if change == "removed":
        s3.backend.delete_object("data", "changing/a")
    else:
        s3.put("changing/a", b"six\nten\n" + b"more\n" * (change == "longer"))
    with pytest.raises(
        rf.DataError, match=f"s3://data/changing/a: .* {'removed' if change == 'removed' else 'changed'}"
    ):
        list(data)


def test_a_change_to_an_open_file_is_seen(s3):
    s3.put("open/a", b"before")
    aged = list_files(as_if_large("s3://data/open", trust_seconds=0))
    damaged, gone = (list_files(as_if_large("s3://data/open")) for _ in range(2))
    assert [storage.read(0, 0, 6).tobytes() for storage in (aged, damaged, gone)] == [b"before"] * 3
    s3.put("open/a", b"after!")
    with pytest.raises(rf.DataError, match="changed"):
        damaged.confirm(0)
    with pytest.raises(rf.DataError, match="changed"):
        aged.read(0, 0, 6)
    s3.backend.delete_object("data", "open/a")
    with pytest.raises(rf.DataError, match="removed"):
        gone.read(0, 0, 6)


@pytest.mark.parametrize(("status", "cause"), [(503, "failed 10 times"), (403, "refused")])
def test_a_failed_read_is_never_skipped_and_shows_no_credential(s3, tmp_path, monkeypatch, status, cause):
    s3.upload(write_shards(tmp_path, [50]), "failing")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    data = rf.read_tfrecord(as_if_large(signed(s3, "failing"), first_pause=0), FEATURES, on_error="skip")
    s3.refuse = lambda method, path: method == "GET" and status
    with pytest.raises(rf.DataError, match=rf"s3://data/failing/shard-000: .*{cause}.*not for \*\*\*") as caught:
        list(data)
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_store_that_refuses_connections_is_tried_no_longer_than_any_other(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(b"data")
    paths = as_if_large(str(tmp_path), first_pause=0)
    storage, tries = list_files(located(paths, fs.SubTreeFileSystem("/", fs.LocalFileSystem()))), []
    storage.read(0, 0, 4)

    def refuse(self, shard):
        tries.append(shard)
        raise ConnectionRefusedError("Connection refused")

    monkeypatch.setattr(remote.RemoteStorage, "_open", refuse)
    with pytest.raises(rf.DataError, match="failed 10 times"):
        storage.read(0, 0, 4)
    assert len(tries) == remote_requests.ATTEMPTS


def test_closing_does_not_wait_for_retries(s3, tmp_path):
    s3.upload(write_shards(tmp_path, [50, 50]), "closing")
    s3.reset(faults=0)  # or the listing would wait out a pause
    paths = as_if_large("s3://data/closing", first_pause=3600, longest_pause=3600)
    data, asked = rf.read_tfrecord(paths, FEATURES).batch(10), threading.Event()
    s3.refuse = lambda method, path: asked.set() or 503
    with rf.Feed(data) as feed:
        with pytest.raises(rf.FeedError):
            next(iter(feed.loader(timeout=0.3)))
        assert asked.wait(60)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("raydata-feed")]


def test_credentials_are_in_no_text(s3, tmp_path, caplog, capsys):
    shard = write_shards(tmp_path, [20]) / "shard-000"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    s3.upload(tmp_path, "secret")
    s3.reset(delay=0, faults=0)
    uri = signed(s3, "secret")
    data = rf.read_tfrecord(uri, on_error="skip", key_column="key").batch(50)
    with rf.Feed(data, epochs=1, max_skipped_share=0.5) as feed:
        loader = feed.loader()
        texts = [repr(list(loader)), json.dumps(loader.state_dict()), repr(feed.stats()), repr(feed), repr(data)]
    assert "s3://data/secret/shard-000" in caplog.text
    for wrong in (signed(s3, "absent"), f"{uri}&token={SECRET}", f"unknown://{KEY}:{SECRET}@host/a", [[uri]]):
        with pytest.raises((ValueError, TypeError)) as caught:
            rf.read_text(wrong)
        texts += traceback.format_exception(caught.value)
    with pytest.raises(rf.DataError) as caught:
        list(rf.from_items([signed(s3, "absent")]).load_files("item"))
    assert [main([command, uri]) for command in ("inspect", "verify")][1] == 1
    text = "".join([*texts, str(caught.value), caplog.text, *capsys.readouterr()])
    assert KEY not in text
    assert "hush" not in text


def test_the_callers_region_is_not_taken_for_the_buckets(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert Address.parse("s3://bucket/a").store_uri == "s3://bucket"  # for which pyarrow asks AWS
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    assert Address.parse("s3://bucket/a").store_uri == "s3://bucket?region=eu-west-1"


def test_options_that_pyarrow_does_not_pickle_reach_every_connection(s3, monkeypatch):
    s3.put("options/a", b"one\n")
    s3.reset(delay=0, faults=0)
    uri = "s3://data/options?tls_verify_certificates=false"
    wanted = fs.FileSystem.from_uri(Address.parse(uri).store_uri)[0]
    sent = pickle.dumps(Store(Address.parse(uri)))
    assert order(rf.read_text(uri), column="text") == ["one"]
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # as on another node
    assert pickle.loads(sent).client.connection().equals(wanted)

    given = Store(Address.parse("data/options", wanted))
    assert given.client.connection().equals(wanted)
    with pytest.raises(TypeError, match="put its options in the path"):
        pickle.dumps(given)
    assert pickle.loads(pickle.dumps(Store(Address.parse("data", system(s3))))).matches("data/options/a")


@pytest.mark.parametrize("late", [False, True])
def test_a_node_may_have_its_own_copy_of_local_files(tmp_path, monkeypatch, late):
    folder = write_shards(tmp_path / "data", [5, 5])
    if not late:
        shutil.copytree(folder, tmp_path / "copy", copy_function=lambda a, b: os.utime(shutil.copy(a, b), (5, 5)))
    sent = pickle.dumps(list_files(folder))
    folder.rename(tmp_path / "listed")
    if late:  # a node that joins during the run
        shutil.copytree(tmp_path / "listed", tmp_path / "copy", copy_function=shutil.copy)
        monkeypatch.setattr(socket, "gethostname", lambda: "another")
    (tmp_path / "copy").rename(folder)
    storage = pickle.loads(sent)
    assert storage.read(0, 0, 1 << 20).tobytes() == (folder / "shard-000").read_bytes()
    time.sleep(0.02)  # file times move in ticks
    for shard in (0, 1):
        (folder / f"shard-00{shard}").touch()
        with pytest.raises(rf.DataError, match="changed"):
            storage.read(shard, 0, 10)
