"""A short run of the fuzzer without sanitizers, and the faults that it has found. `make fuzz` is the long run."""

import io
import tarfile
from collections import Counter

import pytest
from fuzz import TARGETS
from fuzz.cases import Case

import raydata_feed as rf


@pytest.mark.parametrize("target", TARGETS)
def test_mutated_input_gives_the_right_values_or_is_refused(tmp_path, target):
    check, share = TARGETS[target]
    counts = Counter()
    for seed in range(max(share, 10)):
        check(case := Case(target, seed, tmp_path))
        counts += case.counts
    assert 0 < counts["refused"] < max(counts.values())


def test_a_json_key_may_hold_a_zero_byte(tmp_path):
    (tmp_path / "a").write_text('{"a\\u0000b": 1, "a": 2}\n')
    assert list(rf.read_jsonl(tmp_path)) == [{"a\0b": 1, "a": 2}]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize(("start", "size"), [(0, 512), (0, 1), (40, 4)])
def test_zeros_in_a_long_tar_name_are_damage(tmp_path, format, start, size):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as tar:
        for name in ("0.a", "d" * 120 + "/1.a", "2.a"):
            tar.addfile(tarfile.TarInfo(name))
    file.seek(1024 + start)
    file.write(bytes(size))
    (tmp_path / "a").write_bytes(file.getvalue())
    with pytest.raises(rf.DataError, match="damaged"):
        list(rf.read_webdataset(tmp_path))


def test_every_kind_of_png_gives_its_samples_under_every_filter(tmp_path):
    for seed in range(300):
        TARGETS["png"][0](Case("png", seed, tmp_path))
