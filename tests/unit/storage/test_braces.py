import pytest
from pyarrow import fs

from raydata_feed.storage.braces import expand_braces
from raydata_feed.storage.listing import entries, list_files, located, relative_names


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("s-{008..010}.tar", "s-008.tar s-009.tar s-010.tar"),
        ("{9..10}", "9 10"),
        ("{0..10..5}", "0 5 10"),
        ("{2..0}", "2 1 0"),
        ("{a,b}/{0..1}", "a/0 a/1 b/0 b/1"),
        ("{a,b{1..2}}x", "ax b1x b2x"),
        ("a{,.gz}", "a a.gz"),
        ("{id}/{{a,b}}", "{id}/{a} {id}/{b}"),
        ("{a,b", "{a,b"),
        ("[{]a,b}", "[{]a,b}"),
    ],
)
def test_what_a_pattern_stands_for(pattern, names):
    assert expand_braces(pattern) == names.split()


@pytest.mark.parametrize("pattern", ["{0..99999999999999999999}", "{0..9999}{0..9999}", "s3://k:secret@b/{0..9999999}"])
def test_a_huge_range_is_refused(pattern):
    with pytest.raises(ValueError, match="the limit is 1,000,000") as caught:
        list_files(pattern)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("system", [None, fs.SubTreeFileSystem("/", fs.LocalFileSystem())])
def test_every_shard_must_be_there(tmp_path, system):
    for name in ("00.a", "01.a", "02.a", "04.a"):
        (tmp_path / name).write_text("x")
    assert relative_names(list_files(located(tmp_path / "{00..01}.*", system)).paths) == ["00.a", "01.a"]
    with pytest.raises(FileNotFoundError, match=r"03\.a"):
        list_files(located(tmp_path / "{00..04}.a", system))


def test_braces_in_names_that_exist_are_plain(tmp_path):
    (tmp_path / "{a,b}").mkdir()
    (tmp_path / "{a,b}/1").write_text("x")
    for path in ("{a,b}", "{a,b}/*", "{a,b}/{1..1}"):
        assert list_files(tmp_path / path).paths == [str(tmp_path / "{a,b}/1")]


def test_a_store_gets_whole_names():
    assert list(map(str, entries("s3://bucket-{a,b}/1.tar"))) == ["s3://bucket-a/1.tar", "s3://bucket-b/1.tar"]
