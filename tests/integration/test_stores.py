"""Web servers, Google Cloud Storage, Azure, the Hugging Face Hub and fsspec, by their real clients, on loopback."""

import gzip
import io
import json
import pickle
import random
import struct
import traceback
from base64 import b64encode
from itertools import product

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from feeding import order, run
from pyarrow import fs
from record_files import framed
from stand_ins import Azure, Google, Hub, Server, Web
from tuning import as_if_large, tuned

import raydata_feed as rf
from raydata_feed.cli import main
from raydata_feed.storage.listing import list_files
from raydata_feed.storage.remote.address import Address, public
from raydata_feed.storage.remote.clients import google as google_client
from raydata_feed.storage.remote.store import Store

REPOSITORY = "hf://datasets/owner/name"


@pytest.fixture
def web():
    with Server(Web) as server:
        yield server


@pytest.fixture
def google():
    with Server(Google) as server:
        server.uri = f"gs://anonymous@data/set?scheme=http&endpoint_override={server.host}"
        yield server


@pytest.fixture
def azure(monkeypatch):
    with Server(Azure) as server:
        key, endpoint = b64encode(b"hush").decode(), f"{server.url}/account"
        text = f"DefaultEndpointsProtocol=http;AccountName=account;AccountKey={key};BlobEndpoint={endpoint}"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
        yield server
        fsspec.get_filesystem_class("az").clear_instance_cache()


@pytest.fixture
def hub(web, monkeypatch):
    with Server(Hub) as server:
        server.storage = web
        for name, value in {"ENDPOINT": server.url, "TOKEN": "hf_hush", "HUB_DISABLE_TELEMETRY": "1"}.items():
            monkeypatch.setenv(f"HF_{name}", value)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)  # it reads the variable on import
        yield server


STORES = ["web", "google", "hub", "wrapped", pytest.param("azure", marks=pytest.mark.slow)]


@pytest.fixture(params=STORES)
def upload(request):
    """Puts files in a store. It gives the arguments that read them, and the server that sends their bytes."""
    server = request.getfixturevalue("web" if request.param == "wrapped" else request.param)

    def put(files):
        server.files = {f"set/{name}": data for name, data in files.items()}
        if request.param == "hub":
            server.commit(server.files)
            return f"{REPOSITORY}/set", {}, server.storage
        if request.param == "wrapped":
            system = fs.PyFileSystem(fs.FSSpecHandler(fsspec.filesystem("http")))
            return [f"{server.url}/set/{name}" for name in files], {"filesystem": system}, server
        uris = {"web": f"{server.url}/set", "azure": "abfs://data@account.dfs.core.windows.net/set"}
        return uris.get(request.param) or server.uri, {}, server

    return put


def lines(first, count, size=10):
    rng = random.Random(first)
    rows = ({"id": id, "text": rng.randbytes(size).hex()} for id in range(first, first + count))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.mark.slow
def test_a_named_cache_notices_a_file_that_was_replaced(upload, tmp_path):
    for last, hits in [(1, False), (1, True), (2, False)]:
        if not hits:
            paths, options, _ = upload({"a": b'{"id": 0}\n{"id": %d}\n' % last})
        data = rf.read_jsonl(paths, **options).cache(name="rows", folder=tmp_path, version=1)
        with rf.Feed(data.batch(5000), epochs=1) as feed:
            assert [batch["id"][-1] for batch in feed.loader()] == [last]
            assert (feed.stats()["cache_misses"] == 0) == hits


def shard(format, first, count):
    data = lines(first, count, 500)
    if format == "parquet":
        table, file = pa.Table.from_pylist(list(map(json.loads, data.splitlines()))), io.BytesIO()
        pq.write_table(table, file, row_group_size=count // 4)
        return file.getvalue()
    if format == "tfrecord":
        return framed(data.splitlines())
    return pa.compress(data, "zstd", asbytes=True) if format == "zstd" else data


def check_an_epoch(upload, folder, format, rows, buffer_bytes, **tuning):
    files = {f"{file}": shard(format, file * rows, rows) for file in range(4)}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    paths, options, server = upload(files)
    read = {"parquet": rf.read_parquet, "tfrecord": rf.read_tfrecord}.get(format, rf.read_jsonl)
    raw, column = ({"raw": True}, "record") if format == "tfrecord" else ({}, "id")
    here, there = (
        order(read(where, **raw, **more).shuffle(buffer_bytes=buffer_bytes), column=column)
        for where, more in [(folder, {}), (tuned(paths, **tuning), options)]
    )
    assert there == here and len(here) == 4 * rows
    assert 0.95 < sum(server.sent) / sum(map(len, files.values())) < 1.3


def test_an_epoch_has_the_order_of_the_disk_and_downloads_the_data_once(upload, tmp_path):
    check_an_epoch(upload, tmp_path, "jsonl", 500, None)


def test_small_compressed_data_is_downloaded_once_though_it_is_looked_at_whole(web):
    rng = random.Random(0)
    text = "id,text\n" + "".join(f"{id},x{rng.randbytes(200).hex()}\n" for id in range(10_000))
    web.files = {"a.csv.zst": pa.compress(text.encode(), "zstd", asbytes=True)}
    data = rf.read_csv(tuned(f"{web.url}/a.csv.zst", kept_bytes=1 << 20))
    assert order(data) == list(range(10_000))
    assert sum(web.sent) < 1.3 * len(web.files["a.csv.zst"])


def test_bare_tokens_are_read_from_a_server_that_refuses_what_it_lacks(web):
    web.files, web.refuse = {"train.bin": bytes(range(8))}, lambda: 403 * (web.requests[-1][0] != "/train.bin")
    rows = rf.read_tokens(f"{web.url}/train.bin", 4, dtype="uint8")
    assert [row["tokens"].tolist() for row in rows] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_delta_table_with_escaped_partitions_is_read_from_a_web_server(web, tmp_path):
    rows = [{"id": 1, "city": "New York"}, {"id": 2, "city": "a/b?"}]
    pytest.importorskip("deltalake").write_deltalake(tmp_path, pa.Table.from_pylist(rows), partition_by=["city"])
    web.files = {f"t/{file.relative_to(tmp_path)}": file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert list(rf.read_parquet(f"{web.url}/t")) == rows


def test_token_checkpoints_are_bound_to_the_files_that_are_read_and_their_index(hub):
    def index(*lengths):
        starts = [sum(lengths[:place]) for place in range(2)]
        return struct.pack("<9sQBQQ2i2q3q", b"MMIDIDX", 1, 1, 2, 3, *lengths, *starts, 0, 1, 2)

    def read():
        return rf.read_tokens(REPOSITORY).batch(1)

    files = {"a.bin": bytes(range(4)), "a.idx": index(1, 3), "README.md": b"old"}
    hub.commit(files)
    with rf.Feed(read()) as feed, feed.loader() as loader:
        next(iter(loader))
        state = loader.state_dict()
    hub.commit(files | {"README.md": b"new"})
    with rf.Feed(read()) as feed, feed.loader() as loader:
        loader.load_state_dict(state)
        assert next(iter(loader))["tokens"][0].tolist() == [1, 2, 3]
    hub.commit(files | {"a.idx": index(2, 2)})
    with rf.Feed(read()) as feed, feed.loader() as loader, pytest.raises(ValueError, match="reads other files"):
        loader.load_state_dict(state)
    with rf.Feed(read(), resume=state) as feed, feed.loader() as loader:
        assert next(iter(loader))["tokens"][0].tolist() == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("upload", "format"),
    [("google", "jsonl"), *product(["web", "hub", "azure"], ["zstd", "parquet", "tfrecord"])],
    indirect=["upload"],
)
def test_so_does_an_epoch_of_several_windows(upload, tmp_path, format):
    check_an_epoch(upload, tmp_path, format, 6000, 10 << 20)


@pytest.mark.parametrize("upload", ["web", "google", "hub", STORES[-1]], indirect=True)
def test_folders_load_files_the_command_and_a_pickled_copy(upload, capsys):
    uri, _, _ = upload({"a b.jsonl": lines(0, 3), "empty.jsonl": b"", "sub/c.jsonl": lines(3, 2), "_SUCCESS": b"x"})
    data = rf.read_jsonl(as_if_large(uri), key_column="key")
    copy = rf.Dataset(pickle.loads(pickle.dumps(data.pipeline)))
    assert [key.partition(":")[0] for key in order(copy, column="key")] == ["a b.jsonl"] * 3 + ["sub/c.jsonl"] * 2
    assert order(rf.read_jsonl(uri.replace("/set", "/set/*/*.jsonl"))) == [3, 4]
    assert order(rf.from_items(["sub/c.jsonl"]).load_files("item", root=uri), column="item") == [lines(3, 2)]
    with pytest.raises(FileNotFoundError, match="no file matches"):
        rf.read_jsonl(uri.replace("/set", "/set/absent"))
    assert [main([command, uri]) for command in ("inspect", "verify")] == [0, 0]
    assert public(uri) == uri and uri in capsys.readouterr().out


@pytest.mark.parametrize("upload", ["web", "google", "wrapped", STORES[-1]], indirect=True)
@pytest.mark.parametrize("changed", [b"longer\n", b"two\n"])
def test_a_change_is_an_error(upload, changed):
    paths, options, _ = upload({"a": b"one\n"})
    data = rf.read_text(as_if_large(paths), on_error="skip", **options)
    upload({"a": changed})
    with pytest.raises(rf.DataError, match="changed"):
        list(data)


def test_a_server_that_ignores_ranges_is_named(web):
    web.files, web.ranges = {"a": lines(0, 100)}, False
    with pytest.raises(rf.DataError, match="serve it with range requests"):
        rf.read_jsonl(f"{web.url}/a")


def test_a_web_server_is_asked_again_and_its_credentials_are_in_no_text(web):
    web.files, failures = {"a@b": b"one\n"}, [503, 429]
    web.refuse = lambda: failures and failures.pop()
    paths = as_if_large(f"http://me:hush@{web.host}/a@b?signature=hush2&x=1", first_pause=0)
    data = rf.read_text(paths)
    assert list(data) == [{"text": "one"}]
    assert {(path, headers["Authorization"]) for path, headers in web.requests} == {
        ("/a@b?signature=hush2&x=1", "Basic " + b64encode(b"me:hush").decode())
    }
    web.refuse = lambda: 403
    with pytest.raises(rf.DataError, match=rf"{web.url}/a@b: .*refused.*403") as caught:
        list(data)
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_a_google_object_with_content_encoding_gzip_is_read_whole(google):
    google.files, google.gzipped = {"set/a": gzip.compress(lines(0, 2000))}, {"set/a"}
    assert order(rf.read_jsonl(google.uri)) == list(range(2000))
    assert order(rf.from_items(["a"]).load_files("item", root=google.uri), column="item") == [lines(0, 2000)]
    google.ranges = False  # as for an object whose Content-Type is gzip too
    with pytest.raises(rf.DataError, match="Content-Encoding"):
        rf.read_jsonl(google.uri)


def test_opening_a_google_object_downloads_none_of_it(google):
    google.files = {"set/a": bytes(1 << 20)}
    assert len(list_files(google.uri).read(0, 500, 600)) == sum(google.sent) == 100


def test_google_requests_are_signed_with_the_default_credentials(web, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("subject")
    account = {"type": "external_account", "audience": "a", "subject_token_type": "b", "token_url": f"{web.url}/token"}
    (tmp_path / "account").write_text(json.dumps(account | {"credential_source": {"file": str(tmp_path / "token")}}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "project")

    def issue(handler):
        handler.rfile.read(int(handler.headers["Content-Length"]))
        handler.command = "GET"
        handler.answer(200, {"access_token": "issued", "expires_in": 3600})

    monkeypatch.setattr(Web, "do_POST", issue, raising=False)
    client = Store(Address.parse(f"gs://data?endpoint_override={web.host}")).client
    try:
        assert client._headers()["authorization"] == "Bearer issued"
    finally:
        google_client._credentials.cache_clear()


class Buffered(fsspec.AbstractFileSystem):
    """As most of fsspec's own, it has no `cat_file` but that of its base, which opens a file that reads ahead."""

    protocol, data, fetched = "buffered", bytes(8 << 20), 0

    def info(self, path, **_):
        return {"name": path, "type": "file", "size": len(self.data)}

    def cat_file_part(self, start, end):
        Buffered.fetched += end - start
        return self.data[start:end]

    def _open(self, path, mode="rb", **options):
        file = type("File", (fsspec.spec.AbstractBufferedFile,), {"_fetch_range": self.cat_file_part})
        return file(self, path, mode, **options)


def test_fsspec_does_not_read_ahead():
    fsspec.register_implementation("buffered", Buffered, clobber=True)
    assert len(list_files("buffered://a").read(0, 500, 600)) == Buffered.fetched == 100


def test_an_fsspec_file_system_is_taken_bare_wrapped_or_by_its_uri(tmp_path):
    memory, folder = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    memory.pipe({f"{folder}/a": b"one\n", f"{folder}/sub/b": b"two\n"})
    wrapped = fs.PyFileSystem(fs.FSSpecHandler(memory))
    ways = [(f"memory://{folder}", None), (folder, memory), (folder[1:], wrapped), (f"memory:/{folder}", wrapped)]
    for path, system in [*ways, (folder[1:], fs.SubTreeFileSystem("/", wrapped))]:
        assert order(rf.read_text(path, filesystem=system), column="text") == ["one", "two"]
    memory.rm(folder, recursive=True)


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("hdfs://host:8020/user/a@b", "/user/a@b"),
        ("abfs://container@account.dfs.core.windows.net/a/b", "container/a/b"),
        ("abfss://account.blob.core.windows.net/container/a", "container/a"),
        ("s3://bucket/a", "bucket/a"),
    ],
)
def test_a_uri_becomes_a_path_of_a_pyarrow_file_system(uri, path):
    address = Address.parse(uri, fs.LocalFileSystem())
    assert Store(address).path_of(address) == path


def repository(first, files=2):
    return {f"data/{file}.jsonl": lines(first + 100 * file, 100) for file in range(files)}


def shuffled(path=f"{REPOSITORY}/data"):
    return rf.read_jsonl(as_if_large(path)).shuffle().batch(20)


def test_a_run_and_its_checkpoints_stay_at_one_commit(hub):
    commit = hub.commit(repository(1000))
    data = shuffled()
    steps = run(data, epochs=2)
    hub.commit(repository(5000, files=3))
    assert run(data, epochs=2) == steps
    assert run(shuffled(), epochs=2, resume=steps[3][2]) == steps[4:]
    named = run(shuffled(f"{REPOSITORY}@{commit}/data"), epochs=2, resume=steps[3][2])
    assert [step[:2] for step in named] == [step[:2] for step in steps[4:]]
    assert min(order(rf.read_jsonl(f"{REPOSITORY}/data"))) == 5000


def test_a_running_feed_takes_a_checkpoint_only_if_its_files_are_the_same(hub, tmp_path):
    commit = hub.commit(files := repository(1000))
    steps = run(shuffled(), epochs=1)
    hub.commit(files | {"README.md": b"news"})
    for name, data in files.items():
        (tmp_path / name.removeprefix("data/")).write_bytes(data)
    for data in (shuffled(), shuffled(tmp_path)):
        with rf.load(data) as loader:
            loader.load_state_dict(steps[3][2])
            assert next(iter(loader))["id"].tolist() == steps[4][1][0]
    hub.commit(repository(2000))  # the same names and sizes
    with rf.load(shuffled()) as loader, pytest.raises(ValueError, match=f"resume=.*@{commit}"):
        loader.load_state_dict(steps[3][2])


@pytest.mark.slow
def test_mixtures_and_load_files_resume_at_their_commits(hub):
    def mixed():
        names = rf.from_items(["0.jsonl"] * 50).load_files("item", root=f"{REPOSITORY}/data")
        loaded = names.map(lambda row: {"id": json.loads(row["item"].splitlines()[0])["id"]})
        read = rf.read_jsonl(iter([f"{REPOSITORY}/data"]), columns=["id"])
        return rf.mix([read, loaded], [4, 1], until="first").batch(25)

    hub.commit(repository(1000))
    steps = run(mixed(), epochs=1)
    hub.commit(repository(5000, files=3))
    assert run(mixed(), epochs=1, resume=steps[2][2]) == steps[3:]


@pytest.mark.slow
@pytest.mark.parametrize("call", ["split", "concat", "zip"])
def test_parts_and_members_resume_at_their_commits(hub, call):
    def made():
        data = rf.read_jsonl(f"{REPOSITORY}/data")
        if call == "concat":
            data = rf.concat(rf.range(30), data.select("id").skip(5))
        if call == "zip":
            data = rf.zip(data.select("id").cast(id="int32"), copy=rf.concat(data))
        return data.split([0.8, 0.2])[0].shuffle().batch(20)

    commit = hub.commit(repository(1000))
    steps = run(made(), epochs=1)
    hub.commit(repository(5000, files=3))
    assert run(made(), epochs=1, resume=steps[2][2]) == steps[3:]
    hub.commit(repository(2000))  # the same names and sizes
    with rf.load(made()) as loader, pytest.raises(ValueError, match=f"resume=.*@{commit}"):
        loader.load_state_dict(steps[2][2])


@pytest.mark.slow
@pytest.mark.parametrize("where", ["ray", "processes"])
def test_readers_in_other_processes_read_the_pinned_commit(hub, request, where):
    hub.commit(repository(1000))
    steps = run(shuffled(), epochs=1)
    hub.commit(repository(5000, files=3))
    if where == "ray":
        request.getfixturevalue("ray_cluster")
    options = {"mode": "ray"} if where == "ray" else {"readers_in": "processes"}
    assert run(shuffled(), epochs=1, resume=steps[3][2], readers=1, **options) == steps[4:]


def test_the_hubs_token_goes_to_no_other_host_and_a_redirect_is_used_until_it_expires(hub):
    hub.commit({"a": bytes(1000)})
    storage, failures = list_files(as_if_large(f"{REPOSITORY}/a")), [None, 403, None, None]
    hub.storage.refuse = failures.pop
    assert [len(storage.read(0, start, start + 10)) for start in (0, 100, 200)] == [10] * 3
    resolved = [headers["Authorization"] for path, headers in hub.requests if "/resolve/" in path]
    assert resolved == ["Bearer hf_hush"] * 2
    assert not any("Authorization" in headers for _, headers in hub.storage.requests)


@pytest.mark.parametrize(("path", "cause"), [("other/a", "set HF_TOKEN"), ("name@v2/a", "no revision 'v2'")])
def test_a_wrong_repository_or_revision_is_named(hub, path, cause):
    hub.commit({"a": b"one\n"})
    with pytest.raises(rf.DataError, match=cause):
        rf.read_text(f"hf://datasets/owner/{path}")
