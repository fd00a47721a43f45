import os
import pickle

import numpy as np
import pytest
from pyarrow import fs
from tuning import as_if_large

import raydata_feed as rf
from raydata_feed import _native
from raydata_feed.errors import DataError
from raydata_feed.formats.source import Proof
from raydata_feed.storage.listing import list_files, located, relative_names

DATA = ["B.rec", "_DSC1.rec", "a.rec", "run[1]/c*.rec", "sub/b.rec", "sub/deep/é.rec"]
OTHERS = ["_SUCCESS", ".a.rec.crc", ".cache/x.rec", "sub/_temporary/0/y.rec", "sub_$folder$"]


@pytest.fixture
def root(tmp_path):
    for name in DATA + OTHERS:
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).write_text(name)
    return tmp_path / "root"


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (".", DATA),
        ("**", DATA),
        ("*", DATA),
        ("**/*.rec", DATA),
        ("*.rec", DATA[:3]),
        ("sub/", DATA[4:]),
        ("s*/", DATA[4:]),
        ("[ab].rec", ["a.rec"]),
        ("run[1]/c*.rec", ["run[1]/c*.rec"]),
        ("run[1]/*", ["run[1]/c*.rec"]),
        ("sub/../a.rec", ["a.rec"]),
        ("_SUCCESS", ["_SUCCESS"]),
        (".cache/*", [".cache/x.rec"]),
        (["sub/b.rec", "a.rec", "a.*"], ["a.rec", "sub/b.rec"]),
    ],
)
def test_what_paths_name(root, monkeypatch, paths, expected):
    expected = [str(root / name) for name in expected]
    assert list_files([f"{root}/{path}" for path in np.atleast_1d(paths)]).paths == expected
    monkeypatch.chdir(root)
    assert list_files(paths).paths == expected


def test_path_objects_uris_generators_and_home(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root))
    path = root / "sub/deep/é.rec"
    for paths in (path, path.as_uri(), (root / "sub/deep").iterdir(), (path,), "~/sub/deep/*"):
        assert list_files(paths).paths == [str(path)]


def test_names_survive_a_move(root):
    assert relative_names(list_files(root).paths) == DATA
    assert relative_names(list_files(root / "a.rec").paths) == ["a.rec"]
    assert relative_names(list_files(root.rename(root.with_name("moved"))).paths) == DATA


@pytest.mark.parametrize("name", ["missing", "*.csv", "sub/_temporary/empty", "nowhere/*", "_S*"])
def test_no_match_is_an_error_even_beside_a_match(root, name):
    (root / "sub/_temporary/empty").mkdir()
    with pytest.raises(FileNotFoundError, match="no file matches") as caught:
        list_files([root / "a.rec", root / name])
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("paths", "error"),
    [([], ValueError), ("", ValueError), ("unknown://host/a", ValueError), (None, TypeError), ([3], TypeError)],
)
def test_wrong_paths(paths, error):
    with pytest.raises(error):
        list_files(paths)


def test_an_empty_folder_and_an_open_file_are_named(root):
    (root / "new").mkdir()
    with pytest.raises(FileNotFoundError, match="the folder holds no file"):
        list_files(root / "new")
    with open(root / "a.rec") as file, pytest.raises(TypeError, match="an open file"):
        list_files(located(file, None))


def test_links_are_followed_but_not_in_circles(root):
    (root / "sub/deep/up").symlink_to(root / "sub")
    (root / "sub/link.rec").symlink_to(root / "a.rec")
    assert relative_names(list_files(root / "sub").paths) == ["b.rec", "deep/é.rec", "link.rec"]
    assert list_files(root / "sub/deep/up/../a.rec").paths == [str(root / "a.rec")]


def test_a_broken_link_and_a_pipe_are_named(root):
    (root / "sub/gone").symlink_to(root / "nothing")
    os.mkfifo(root / "pipe")
    with pytest.raises(DataError, match="gone: the file cannot be read"):
        list_files(root / "sub")
    with pytest.raises(DataError, match="pipe: this is a pipe"):
        list_files(root / "pipe")


def test_ranges_of_many_files_land_in_one_buffer(root):
    storage, out = pickle.loads(pickle.dumps(list_files(root))), np.zeros(9, np.uint8)
    storage.read_ranges(np.array([0, 4, 4]), np.array([0, 0, 4]), np.array([2, 3, 8]), out, np.array([7, 0, 3]))
    assert out.tobytes() == b"subb.reB."
    file = storage.open(2)
    assert [file.read(3).tobytes() for _ in range(3)] == [b"a.r", b"ec", b""]


@pytest.mark.parametrize(("start", "stop", "place"), [(0, 5, 0), (0, 2, 3), (0, 2, -1), (-1, 1, 0), (2, 1, 0)])
def test_a_range_outside_its_buffer_is_refused(root, start, stop, place):
    out = np.zeros(4, np.uint8)
    with pytest.raises(ValueError, match="outside"):
        list_files(root).read_ranges(np.array([0]), np.array([start]), np.array([stop]), out, np.array([place]))
    with pytest.raises(ValueError, match="outside"):
        _native.join_ranges(out, np.array([start]), np.array([stop]), memoryview(out[:1]))


def test_a_tuning_reaches_the_source_and_its_pickled_copies(tmp_path):
    (tmp_path / "a").write_text("a\n1\n")
    for paths in (tmp_path, str(tmp_path)):
        filesystem = None if paths is tmp_path else fs.SubTreeFileSystem("/", fs.LocalFileSystem())
        source = rf.read_csv(as_if_large(paths, scan_step=7), filesystem=filesystem).pipeline.source
        copy = pickle.loads(pickle.dumps(source))
        assert (copy.storage.tuning.scan_step, copy.proof) == (7, Proof.CONFIRM)
    assert rf.read_csv(tmp_path).pipeline.source.proof == Proof.SCAN
