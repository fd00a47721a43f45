import importlib.util
import subprocess
import sys

import pytest
from places import ROOT

sys.path.append(str(ROOT))  # benchmarks/ is not installed with the package

from benchmarks.digest import WrongRows
from benchmarks.parsers.contest import Case, Contest, cpu_seconds, outcome

SIDES = {
    "whole": lambda path, _: lambda: int(path.read_bytes()),
    "first digit": lambda path, _: lambda: int(path.read_bytes()[:1]),
}
NUMBER = Contest(SIDES, {}, dict, lambda result, values: result == values)


def test_a_side_with_wrong_values_is_not_timed(tmp_path):
    with pytest.raises(WrongRows, match="first digit"):
        cpu_seconds(NUMBER, Case(b"12", 12), tmp_path / "file", 1)


@pytest.mark.parametrize(
    ("case", "outcomes"),
    [
        (Case(b"12", 12), ["right", "WRONG"]),
        (Case(b"1x", None), ["right (ValueError)", "ACCEPTS"]),
        (Case(b"1x", 1), ["REFUSES (ValueError)", "right"]),
    ],
)
def test_outcomes(tmp_path, case, outcomes):
    assert [outcome(NUMBER, side, case, tmp_path / "file") for side in SIDES] == outcomes


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["polars", "orjson", "libarchive"])), reason="needs the bench extra"
)
def test_ours_is_right_on_every_hard_file():
    command = [sys.executable, "-m", "benchmarks.parsers", "--rounds=1", "--scale=0.02"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    ours = {line.split(": ")[1].split(";")[0] for line in lines if line.startswith(" ")}
    assert ours == {"ours right", "ours right (DataError)", "ours right (BadImage)"}
