"""Zeros in a tar file: an archive's end is read past, and a hole is never silent."""

import gzip
import itertools
import random
import shutil
import subprocess
import tarfile

import pytest
from test_webdataset import in_blocks, read, save, tar

import raydata_feed as rf

PACKS = pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 1)], ids=["plain", "gzip"])
SAMPLE = 3072  # two headers, 1,500 bytes of "bin" and a "cls"


def samples_of(ids, size=1500):
    return [{"__key__": f"{id:05}", "bin": bytes([1 + id % 255]) * size, "cls": id} for id in ids]


def archive(rows, factor=20):
    """A tar file as a writer with this blocking factor pads it."""
    members = [(f"{row['__key__']}.{name}", row[name]) for row in rows for name in ("bin", "cls")]
    members = [(name, value if isinstance(value, bytes) else b"%d" % value) for name, value in members]
    size = sum(512 + len(value) + -len(value) % 512 for _, value in members) + 1024
    return tar(members)[:size] + bytes(-size % (512 * factor))


def wiped(content, start, stop=None):
    return content[:start] + bytes(len(content[start:stop])) + (content[stop:] if stop else b"")


def check_refused(path, rows, lost):
    """`lost` is the range of samples that the zeros touch. Their neighbours may go too."""
    with pytest.raises(rf.DataError, match=r"a\.tar, offset \d+: .*(bytes of zeros|is damaged)"):
        read(rf.read_webdataset(path))
    found, skipped = read(rf.read_webdataset(path, on_error="skip"))
    assert 1 <= skipped <= 2
    assert all(row == rows[row["cls"]] and row["cls"] not in lost for row in found)
    assert len(rows) - len(lost) - 2 <= len(found) == len({row["cls"] for row in found})
    return found, skipped


@PACKS
@pytest.mark.parametrize("count", [16, 1000])
@pytest.mark.parametrize("within", [0, 200, 1000, 2048], ids=["sample", "header", "data", "second member"])
def test_a_second_half_of_zeros_is_reported(tmp_path, pack, count, within):
    rows = samples_of(range(count))
    path = save(tmp_path, pack(wiped(archive(rows), count // 2 * SAMPLE + within)))
    assert check_refused(path, rows, range(count // 2, count))[1] == 1


@PACKS
@pytest.mark.parametrize(
    ("start", "stop"),
    [
        (31 * SAMPLE, 33 * SAMPLE),
        (31 * SAMPLE + 1000, 45 * SAMPLE + 2048),
        (31 * SAMPLE + 2048, 45 * SAMPLE + 1000),
        (0, 45 * SAMPLE + 2048),
        (20 * 4096, 21 * 4096),
        (1 << 20, 2 << 20),
        (31 * SAMPLE, 800 * SAMPLE + 2048),
        (31 * SAMPLE, 800 * SAMPLE + 1000),
    ],
)
def test_zeros_with_members_after_them_are_reported(tmp_path, pack, start, stop):
    rows = samples_of(range(900))
    path = save(tmp_path, pack(wiped(archive(rows), start, stop)))
    found = check_refused(path, rows, range(start // SAMPLE, -(-stop // SAMPLE)))
    if pack is bytes:
        assert in_blocks(path, 50_001, on_error="skip") == found


@PACKS
@pytest.mark.parametrize("size", [512, 5000, 20_480, 65_536, 1 << 20, 3 << 20])
def test_a_file_of_zeros_is_reported(tmp_path, pack, size):
    rows = samples_of(range(3))
    save(tmp_path, pack(bytes(size)))
    save(tmp_path, archive(rows), "b.tar")
    with pytest.raises(rf.DataError, match=rf"a\.tar, offset 0: the tar file has {size:,} bytes of zeros"):
        read(rf.read_webdataset(tmp_path))
    assert read(rf.read_webdataset(tmp_path, on_error="skip")) == (rows, 1)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [None, 50 << 20])
def test_zeros_in_a_file_that_is_entered_at_guessed_boundaries(tmp_path, stop):
    rows, size = samples_of(range(700), 100_000), 101_888
    path = save(tmp_path, wiped(archive(rows), 350 * size + 9000, stop))
    data = rf.read_webdataset(path).shuffle(buffer_bytes=8 << 20)
    with pytest.raises(rf.DataError, match=f"bytes of zeros from offset {350 * size + 100_864}"):
        for row in data:
            assert row["bin"] == rows[row["cls"]]["bin"]
    found, skipped = read(rf.read_webdataset(path, on_error="skip").shuffle(buffer_bytes=8 << 20))
    assert sorted(found, key=lambda row: row["cls"]) == rows[:350] + (rows[stop // size + 1 :] if stop else [])
    assert skipped == (2 if stop else 1)


@PACKS
@pytest.mark.parametrize("factor", [1, 2, 7, 10, 20, 40, 64, 100, 126, 128, 256, 2048, 8192])
def test_padding_is_no_hole(tmp_path, pack, factor):
    rows = samples_of(range(150))
    rows[-1]["bin"] = rows[70]["bin"] = bytes(50_000)
    assert read(rf.read_webdataset(save(tmp_path, pack(archive(rows, factor))))) == (rows, 0)
    if factor > 20:
        joined = archive(rows[:140], factor) + archive(rows[140:], 1)
        assert read(rf.read_webdataset(save(tmp_path, pack(joined)))) == (rows, 0)


@PACKS
def test_joined_archives_may_differ_in_padding(tmp_path, pack):
    parts = [samples_of(range(first, first + count)) for first, count in [(0, 9), (9, 14), (23, 5)]]
    for factors in [*itertools.permutations([1, 20, 128]), (128, 128, 128), (20, 2048, 20)]:
        archives = list(map(archive, parts, factors))
        path = save(tmp_path, pack(b"".join(archives)))
        starts = [0, *itertools.accumulate(map(len, archives))]
        wanted = [
            {**row, "key": f"a.tar:{start + index * SAMPLE}"}
            for start, part in zip(starts, parts, strict=False)
            for index, row in enumerate(part)
        ]
        assert read(rf.read_webdataset(path, key_column="key")) == (wanted, 0)
        if pack is bytes:
            assert in_blocks(path, 20_001, key_column="key") == (wanted, 0)


def test_empty_archives_and_a_last_member_of_zeros(tmp_path):
    save(tmp_path, tar([]))
    save(tmp_path, bytes(1024), "b.tar")
    save(tmp_path, tar([]) + tar([("0.bin", b"x"), ("1.bin", bytes(3 << 20))], tarfile.PAX_FORMAT), "c.tar")
    assert [row["bin"] for row in read(rf.read_webdataset(tmp_path))[0]] == [b"x", bytes(3 << 20)]


@pytest.mark.parametrize("program", ["tar", "bsdtar"])
def test_what_tar_programs_write_is_read(tmp_path, program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    names = [save(tmp_path, random.Random(id).randbytes(900), f"{id}.bin").name for id in range(9)]
    for options in ([], ["-z"], ["-b", "1"], ["-b", "64"], ["-b", "126"], ["-b", "2048"]):
        made = subprocess.run([program, "-cf", "-", *options, *names], cwd=tmp_path, capture_output=True, check=True)
        for copies in (1, 2):
            rows, skipped = read(rf.read_webdataset(save(tmp_path, made.stdout * copies)))
            assert ([row["__key__"] + ".bin" for row in rows], skipped) == (names * copies, 0)
