import gzip
import random

import pytest
from feeding import run, sequence
from tuning import tuned

import raydata_feed as rf


def read_all(data, column="text"):
    """A column's values in one epoch, and the number of records skipped."""
    with rf.Feed(data.batch(1000), epochs=1) as feed:
        values = [value for batch in feed.loader(format="arrow") for value in batch[column].to_pylist()]
        return values, feed.stats()["rows_skipped"]


def lines_of(tmp_path, content, **options):
    (tmp_path / "file").write_bytes(content)
    return read_all(rf.read_text(tmp_path / "file", **options))[0]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"a\nb\n", ["a", "b"]),
        (b"a\r\n\r\nb", ["a", "", "b"]),
        (b"a\r\rb\r", ["a", "", "b"]),
        (b"a\rb\nc\r\r\n", ["a\rb", "c\r"]),
        (b"\xef\xbb\xbfa\n\xef\xbb\xbfb\n", ["a", "\ufeffb"]),
        (b"\xef\xbb\xbf", []),
        (b"\n", [""]),
        (b"", []),
        (" é\0\x0b\u2028中 \n".encode(), [" é\0\x0b\u2028中 "]),
    ],
)
def test_lines(tmp_path, pack, content, expected):
    assert lines_of(tmp_path, pack(content)) == expected


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("header", [0, 1, 3])
def test_every_line_once_in_many_blocks(tmp_path, end, header):
    rng, expected = random.Random(0), []
    for index, pack in enumerate([bytes, gzip.compress, bytes]):
        lines = [f"{index}-{n}" + "é" * rng.choice([0, 1, 5, 5, 200 * (n % 9 == 0)]) for n in range(300)]
        (tmp_path / str(index)).write_bytes(pack(("\ufeff" + end.join(lines) + end * index).encode()))
        expected += lines[header:] + [""] * (index == 2)
    data = rf.read_text(tmp_path, skip_header_lines=header)
    assert read_all(data)[0] == expected
    shuffled = read_all(data.shuffle(buffer_bytes=8000))[0]
    assert shuffled != expected
    assert sorted(shuffled) == sorted(expected)


def test_resume_and_keys(tmp_path):
    (tmp_path / "a").write_text("".join(f"{n:04}\n" for n in range(1000)))
    data = rf.read_text(tmp_path / "a", key_column="key")
    assert read_all(data, "key")[0] == [f"a:{5 * n}" for n in range(1000)]
    data = data.shuffle(buffer_bytes=8000).batch(100)
    steps = run(data, "text", epochs=1)
    assert sequence(run(data, "text", epochs=1, resume=steps[5][2])) == sequence(steps[6:])


def test_a_header_longer_than_the_file(tmp_path):
    assert lines_of(tmp_path, b"\xff\nb\n", skip_header_lines=5) == []


@pytest.mark.parametrize("usual", ["\n", "\r"])
def test_mixed_line_ends_need_the_option(tmp_path, usual):
    for index in range(20):  # the sample leaves out the second
        end = usual if index != 1 else "\r\n".replace(usual, "")
        (tmp_path / f"{index:02}").write_bytes(f"a{end}b{end}".encode())
    with pytest.raises(rf.DataError, match=r"01, line 1.*split_on_cr=True"):
        read_all(rf.read_text(tmp_path, on_error="skip"))
    assert read_all(rf.read_text(tmp_path, split_on_cr=True))[0] == ["a", "b"] * 20


def test_a_lone_cr_can_be_kept(tmp_path):
    assert lines_of(tmp_path, b"a\rb", split_on_cr=False) == ["a\rb"]


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "€ é"), ("shift_jis", "表示"), ("UTF-8-SIG", "é")])
def test_encodings(tmp_path, encoding, text):
    assert lines_of(tmp_path, f"{text}\r\n\n{text}".encode(encoding), encoding=encoding) == [text, "", text]


def test_a_cut_character_does_not_take_the_next_line(tmp_path):
    assert lines_of(tmp_path, b"a\n\x95\nb\n", encoding="shift_jis", on_error="skip") == ["a", "b"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-7", "iso2022_jp", "unicode_escape", "cp037", "hex", "unheard"])
def test_encodings_that_are_refused(tmp_path, encoding):
    with pytest.raises(ValueError, match=f"encoding is '{encoding}'"):
        lines_of(tmp_path, b"a\n", encoding=encoding)


def test_utf16_is_named(tmp_path):
    with pytest.raises(rf.DataError, match="UTF-16"):
        lines_of(tmp_path, "a\nb\n".encode("utf-16"), on_error="skip")


@pytest.mark.parametrize(
    ("read", "options"),
    [
        (rf.read_text, {"skip_header_lines": 1}),
        (rf.read_text, {"on_error": "skip"}),
        (rf.read_jsonl, {"on_error": "skip"}),
    ],
)
def test_utf16_is_named_in_a_file_that_was_not_sampled(tmp_path, read, options):
    for index in range(20):
        (tmp_path / f"{index:02}").write_text('{"a": 1}\n{"a": 2}\n', "utf-16" if index == 1 else "utf-8")
    data = read(tmp_path, **options)
    with pytest.raises(rf.DataError, match=r"01.*UTF-16"):
        list(data)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_bad_bytes_are_placed_and_skipped(tmp_path, pack, caplog):
    bad = [700, 1025, 2049, 2050, 3000]
    content = b"".join(b"caf\xe9\n" if n in bad else b"%d\n" % n for n in range(1, 3001))
    with pytest.raises(rf.DataError, match=r"line 700.*b'\\xe9'.*encoding="):
        lines_of(tmp_path, pack(content))
    values, skipped = read_all(rf.read_text(tmp_path, on_error="skip").shuffle(buffer_bytes=10_000))
    assert (sorted(map(int, values)), skipped) == ([n for n in range(1, 3001) if n not in bad], 5)
    assert [caplog.text.count(f"line {n},") for n in bad] == [1] * 5


def test_the_line_limit(tmp_path, caplog):
    short = [str(n) for n in range(500)]
    content = "\n".join([*short, "x" * 999, "y" * 1000, "z" * 5000, *short]).encode()
    (tmp_path / "file").write_bytes(content)
    paths = tuned(tmp_path, line_limit=1000)
    with pytest.raises(rf.DataError, match=r"line 502.*limit of 1,000 bytes"):
        read_all(rf.read_text(paths))
    values, skipped = read_all(rf.read_text(paths, on_error="skip").shuffle(buffer_bytes=3000))
    assert (sorted(values), skipped) == (sorted([*short, "x" * 999, *short]), 2)
    assert "line 503," in caplog.text


def test_real_files(samples):
    for path in [samples / "csv/adult/adult.test", samples / "csv/frictionless_bom.csv"]:
        assert read_all(rf.read_text(path))[0] == path.read_text("utf-8-sig").splitlines()
