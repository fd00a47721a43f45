import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from places import ROOT

import raydata_feed as rf

DEMO = ROOT / "examples" / "demo.py"


def demo(folder, data=""):
    environment = os.environ | {"DATA": str(data)}
    return subprocess.run(
        [sys.executable, DEMO], cwd=folder, env=environment, capture_output=True, text=True, timeout=150
    )


def ranks(result):
    """Each rank's rows and steps, from the summary of a run that succeeded."""
    assert result.returncode == 0, result.stderr
    assert "each row once in every epoch: yes" in result.stdout
    assert re.search(r"[\d,]+ rows/s", result.stdout)
    found = re.findall(r"rank \d \(process (\d+)\): (\d+) rows in (\d+) steps", result.stdout.replace(",", ""))
    assert len({pid for pid, _, _ in found}) == 2
    return [(int(rows), int(steps)) for _, rows, steps in found]


def complaint(result):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.slow
def test_samples_reach_two_trainer_processes(tmp_path):
    result = demo(tmp_path)
    assert ranks(result) == [(125_000, 490), (125_000, 490)]
    assert "rank 1  epoch 4" in result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_own_files_with_odd_characters_in_their_path(tmp_path):
    folder = tmp_path / "my data [1] $HOME 'é\";"
    rf.write_tfrecord(rf.range(601), folder, shards=3, compression="gzip")
    assert ranks(demo(tmp_path, folder / "part-*")) == [(301, 2), (300, 2)]


def test_data_that_matches_nothing(tmp_path):
    assert "no file matches 'no such/*.tfrecord'" in complaint(demo(tmp_path, "no such/*.tfrecord"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-3], "offset"),
        (lambda data: b"id,label\n1,2\n" * 9, "offset 0"),
        (lambda data: b"", "no rec"),
    ],
    ids=["truncated", "not TFRecord", "empty"],
)
def test_damaged_data(tmp_path, damage, cause):
    (shard,) = map(Path, rf.write_tfrecord(rf.range(100), tmp_path))
    shard.write_bytes(damage(shard.read_bytes()))
    line = complaint(demo(tmp_path, shard))
    assert shard.name in line and cause in line
