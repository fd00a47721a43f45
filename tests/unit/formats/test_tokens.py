import gzip
from itertools import chain

import numpy as np
import pytest
from arrays import documents, read_all, values, write_llmc, write_megatron
from tuning import tuned

import raydata_feed as rf
from raydata_feed.errors import Option

TOKENS = np.arange(1003, dtype=np.uint16)


@pytest.mark.parametrize(("length", "overlap"), [(10, 0), (11, 1), (17, 0), (8, 7)])
def test_windows_of_every_kind_of_file_and_their_tails(tmp_path, length, overlap):
    TOKENS.tofile(tmp_path / "a.bin")
    write_llmc(tmp_path / "b.bin", TOKENS + 2000)
    (TOKENS + 4000).tofile(tmp_path / "c.npy")  # as OLMo writes them
    np.save(tmp_path / "d.npy", TOKENS + 6000)
    TOKENS[:3].tofile(tmp_path / "e.bin")
    for name in ("meta.pkl", "prepare.py", "c.csv.gz"):
        (tmp_path / name).write_text("no tokens")
    starts = range(0, len(TOKENS) - length + 1, length - overlap)
    expected = [list(range(base + at, base + at + length)) for base in range(0, 8000, 2000) for at in starts]
    data = rf.read_tokens(tuned(tmp_path, batch_bytes=3000), length, overlap=overlap, dtype="uint16")
    table, stats = read_all(data.shuffle(buffer_bytes=len(expected) * length))
    assert sorted(table["tokens"].to_pylist()) == values(data, "tokens") == expected
    assert stats["rows_ignored"] == 1 + 4 * (starts[-1] + length < len(TOKENS))


def test_a_named_folder_is_never_passed_over(tmp_path):
    for name in ("one/a.bin", "other/a.tokens"):
        (tmp_path / name).parent.mkdir()
        TOKENS.tofile(tmp_path / name)
    with pytest.raises(rf.DataError, match="other: no file in this folder"):
        rf.read_tokens([tmp_path / "one", tmp_path / "other"], 1003, dtype="u2")
    assert len(list(rf.read_tokens([tmp_path / "one", tmp_path / "other/a.tokens"], 1003, dtype="u2"))) == 2


def test_the_dtype_is_stated_and_never_guessed(tmp_path):
    TOKENS.tofile(tmp_path / "bare.bin")
    write_llmc(tmp_path / "wide.bin", np.arange(70_000, 70_004, dtype="<u4"), 20240801, 7)
    write_llmc(tmp_path / "narrow.bin", TOKENS)
    with pytest.raises(rf.DataError) as raised:
        rf.read_tokens(tmp_path / "bare.bin", 4)
    assert raised.value.fixes == [Option("dtype", "uint16"), Option("dtype", "uint32")]
    (row,) = rf.read_tokens(tmp_path / "wide.bin", 4)
    assert row["tokens"].dtype == np.uint32 and row["tokens"].tolist() == [70_000, 70_001, 70_002, 70_003]
    with pytest.raises(rf.DataError, match="are uint32, but dtype is uint16"):
        rf.read_tokens(tmp_path / "wide.bin", 4, dtype="u2")
    with pytest.raises(rf.DataError, match="other files are uint16"):
        rf.read_tokens([tmp_path / "wide.bin", tmp_path / "narrow.bin"], 4)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_bytes(gzip.compress(TOKENS.tobytes())), "gzip"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.write_bytes(bytes(7)), "whole number of uint16"),
        (lambda path: write_llmc(path, TOKENS, 20240522), "not one of training tokens"),
        (lambda path: write_llmc(path, TOKENS.astype("u1")), "copy it again"),
        (lambda path: np.save(path, TOKENS[:8].reshape(2, 4)), "read_numpy"),
    ],
)
def test_what_is_not_tokens_is_named(tmp_path, write, cause):
    write(tmp_path / "a.npy")
    with pytest.raises(rf.DataError, match=cause):
        rf.read_tokens(tmp_path, 2, dtype="u2")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"length": 4, "eos": 0}, "only one"),
        ({"overlap": 1}, "length too"),
        ({"length": 4, "overlap": 4}, "less than length"),
        ({"length": 2000}, "longest file has 1,003"),
        ({"eos": 70_000}, "cannot hold"),
        ({"length": 4, "dtype": "f4"}, "integer dtype"),
        ({}, "length=1024.*eos=ID"),
    ],
)
def test_arguments(tmp_path, options, cause):
    write_llmc(tmp_path / "a.bin", TOKENS)
    with pytest.raises((ValueError, TypeError, rf.DataError), match=cause):
        rf.read_tokens(tmp_path, **options)


@pytest.mark.parametrize("name", ["eos", "bos"])
def test_documents_between_separators(tmp_path, name):
    expected = [*documents(300), list(range(1, 5000)), *documents(300, 1)]
    expected = [[*each, 0] if name == "eos" else [0, *each] for each in expected]
    expected.insert(len(expected) if name == "eos" else 0, [7, 8])  # a file may be cut within a document
    write_llmc(tmp_path / "a.bin", np.array(list(chain(*expected)), "<u2"))
    data = rf.read_tokens(tuned(tmp_path, batch_bytes=3000), **{name: 0})
    assert values(data, "tokens") == expected
    assert sorted(values(data.shuffle(buffer_bytes=12_000), "tokens")) == sorted(expected)


@pytest.mark.parametrize("path", ["", "a", "a.bin", "a.idx", "*.bin"])
def test_megatron_by_any_of_its_names(tmp_path, path):
    write_megatron(tmp_path / "a", expected := documents(50), "<i4")
    np.save(tmp_path / "cached-document_index.npy", TOKENS)
    assert values(rf.read_tokens(tmp_path / path), "tokens") == expected


def test_megatron_in_many_blocks_and_as_windows(tmp_path):
    expected = documents(900)
    for name, part in {"a": expected[:500], "b": [], "c": expected[500:]}.items():
        write_megatron(tmp_path / name, part)
    data = rf.read_tokens(tuned(tmp_path, batch_bytes=1000), key_column="key")
    assert sorted(values(data.shuffle(buffer_bytes=20_000), "tokens")) == sorted(expected)
    assert values(data, "key")[499:501] == ["a.bin:499", "c.bin:0"]
    tokens = list(chain(*expected[:500]))
    assert list(chain(*values(rf.read_tokens(tmp_path / "a", 16), "tokens"))) == tokens[: len(tokens) // 16 * 16]


def test_megatron_damage(tmp_path):
    expected = [[number, 1] for number in range(100)]
    for name in "ab":
        write_megatron(tmp_path / name, expected)
    with open(tmp_path / "a.idx", "r+b") as index:
        index.seek(34 + 4 * 40)
        index.write(b"\x01")  # the length of sequence 40
    with pytest.raises(rf.DataError, match=r"a\.bin: row 40: its entry"):
        list(rf.read_tokens(tmp_path))
    (tmp_path / "b.bin").write_bytes(bytes(10))
    with pytest.raises(rf.DataError, match=r"b\.bin: it has 10 bytes"):
        rf.read_tokens(tmp_path)
    table, stats = read_all(rf.read_tokens(tmp_path, on_error="skip"))
    assert (table["tokens"].to_pylist(), stats["rows_skipped"]) == (expected[:40] + expected[41:], 101)
    (tmp_path / "b.bin").unlink()
    with pytest.raises(rf.DataError, match=r"b\.idx: the \.bin file"):
        rf.read_tokens(tmp_path)
