"""load_files."""

import pytest
from feeding import run, sequence

import raydata_feed as rf


def naming(folder, paths):
    """A dataset of these paths, read from a file so that errors have a place."""
    with rf.TFRecordWriter(folder / "list.tfrecord") as writer:
        for id, path in enumerate(paths):
            writer.write({"path": str(path), "id": id})
    return rf.read_tfrecord(folder / "list.tfrecord", {"path": rf.FixedLen("str"), "id": rf.FixedLen("int64")})


def test_every_way_to_name_a_file(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, data in {"z": b"last", "sub/é [1].bin": b"\0\xff", "empty": b"", ".hidden": b"h"}.items():
        (tmp_path / name).write_bytes(data)
    paths = ["z", "sub/é [1].bin", "empty", tmp_path / "z", "./sub/../.hidden", (tmp_path / "sub/é [1].bin").as_uri()]
    expected = [b"last", b"\0\xff", b"", b"last", b"h", b"\0\xff"]
    for root in (tmp_path, tmp_path.as_uri()):
        rows = list(naming(tmp_path, paths).load_files("path", root=root))
        assert rows == [{"path": data, "id": id} for id, data in enumerate(expected)]


def test_the_current_folder_is_that_of_the_call(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(b"A")
    monkeypatch.chdir(tmp_path)
    data = naming(tmp_path, ["a"]).load_files("path")
    monkeypatch.chdir("/")
    assert [row["path"] for row in data] == [b"A"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("absent", "No such file.*root="),
        ("goo?", "No such file"),
        (".", "a folder"),
        ("", "has no path"),
        ("a\0b", "not a path"),
        ("huge", "limit"),
        ("file://{}/goo?", "a glob"),
        ("file://{}/absent", "no file matches"),
    ],
)
def test_an_error_is_placed_at_the_row(tmp_path, path, cause):
    (tmp_path / "good").write_bytes(b"1")
    with open(tmp_path / "huge", "wb") as file:
        file.truncate((1 << 30) + 1)
    naming(tmp_path, ["good"])
    offset = (tmp_path / "list.tfrecord").stat().st_size
    with pytest.raises(rf.DataError, match=cause) as caught:
        list(naming(tmp_path, ["good", path.format(tmp_path), "good"]).load_files("path", root=tmp_path))
    assert (caught.value.path, caught.value.offset) == (str(tmp_path / "list.tfrecord"), offset)


def test_a_wrong_root_is_refused_at_the_call(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        naming(tmp_path, ["a"]).load_files("path", root=tmp_path / "absent")


def test_a_checkpoint_survives_a_move_of_the_files(tmp_path):
    (tmp_path / "old").mkdir()
    files = {str(id): bytes([id]) * (id * 37 % 500) for id in range(200)}
    for name, data in files.items():
        (tmp_path / "old" / name).write_bytes(data)
    listing = naming(tmp_path, files)

    def pipeline(root):
        return listing.load_files("path", root=root).shuffle(buffer_bytes=8000).batch(32)

    steps = run(pipeline(tmp_path / "old"), "path", epochs=1)
    assert sorted(data for _, data in sequence(steps)) == sorted(files.values())
    moved = pipeline((tmp_path / "old").rename(tmp_path / "somewhere else"))
    assert sequence(run(moved, "path", epochs=1, resume=steps[1][2])) == sequence(steps[2:])
