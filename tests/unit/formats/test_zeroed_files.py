"""Text and gzip files that a broken download has left with zeros. test_webdataset_zeros.py has tar files."""

import gzip

import pytest
from test_webdataset import read, save

import raydata_feed as rf

LINES = [f"line {id * 7919}" for id in range(4000)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()
HALF = TEXT.index(b"\n", len(TEXT) // 2) + 1
READERS = pytest.mark.parametrize(
    "reader", [rf.read_text, lambda path, **more: rf.read_csv(path, names=["text"], **more)], ids=["text", "csv"]
)


def check_refused(reader, path):
    """Returns the lines that are read on request."""
    with pytest.raises(rf.DataError, match="as after a broken download"):
        read(reader(path))
    rows, skipped = read(reader(path, on_error="skip"))
    assert skipped == 1
    return [row["text"] for row in rows]


@READERS
@pytest.mark.parametrize(("start", "stop"), [(HALF, len(TEXT)), (HALF - 3, len(TEXT)), (HALF - 3, HALF + 4096)])
def test_zeros_in_text_are_no_row(tmp_path, reader, start, stop):
    lines = check_refused(reader, save(tmp_path, TEXT[:start] + bytes(stop - start) + TEXT[stop:], "a"))
    assert lines == LINES[: TEXT[:start].count(b"\n")] + LINES[TEXT[:stop].count(b"\n") + 1 :]


def test_values_may_be_padded_with_zeros(tmp_path):
    values = [line.ljust(1024, "\0") for line in LINES[:50]]
    path = save(tmp_path, ("id,padded\n" + "".join(f'1,"{value}"\n' for value in values)).encode(), "a")
    assert [row["padded"] for row in rf.read_csv(path)] == values


@READERS
def test_zeros_in_gzip_data_inflate_to_no_row(tmp_path, reader):
    packed = gzip.compress(TEXT)
    lines = check_refused(reader, save(tmp_path, packed[: len(packed) // 2].ljust(len(packed), b"\0"), "a"))
    assert len(lines) > 1000 and lines == LINES[: len(lines)]


@READERS
def test_zeros_after_a_gzip_member_pass_only_as_padding(tmp_path, reader):
    for count in (1, 14, 20, 10_240, 65_536 - len(gzip.compress(TEXT))):
        assert len(read(reader(save(tmp_path, gzip.compress(TEXT) + bytes(count), "a")))[0]) == len(LINES)
    assert check_refused(reader, save(tmp_path, gzip.compress(TEXT) + bytes(20_000), "a")) == LINES
