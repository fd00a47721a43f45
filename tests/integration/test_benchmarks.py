import contextlib
import itertools
import json
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from places import ROOT

sys.path.append(str(ROOT))  # benchmarks/ is not installed with the package

from benchmarks import clicks, crops, harness, report, trial
from benchmarks.catalogue import WORKLOADS
from benchmarks.digest import WrongRows, digest, require_same_rows
from benchmarks.measures.shuffle_quality import share_of_uniform
from benchmarks.timing import summary

ROWS = clicks.columns(range(50))


def take(indices):
    return {name: column[list(indices)] for name, column in ROWS.items()}


def changed(name, change):
    return take(range(50)) | {name: change(ROWS[name].copy())}


def test_digest_ignores_the_order_of_rows_and_columns_and_the_batch_size():
    order = np.random.default_rng(0).permutation(50)
    assert digest([take(order[:7]), dict(reversed(take(order[7:]).items()))]) == digest([ROWS])


@pytest.mark.parametrize(
    "batch",
    [
        pytest.param(take(range(49)), id="lost"),
        pytest.param(take([*range(50), 3]), id="repeated"),
        pytest.param(take([*range(49), 3]), id="one lost and one repeated"),
        pytest.param(changed("cz", lambda column: column + (ROWS["id"] == 9)), id="one integer"),
        pytest.param(changed("fa", lambda column: np.where(ROWS["id"] == 9, -column, column)), id="one float"),
        pytest.param(changed("cb", lambda column: np.roll(column, 1)), id="values in other rows"),
        pytest.param(changed("ca", lambda column: column.astype(np.int32)), id="dtype"),
        pytest.param(ROWS | {"fa": ROWS["fb"], "fb": ROWS["fa"]}, id="columns swapped"),
    ],
)
def test_check_catches_other_rows(batch):
    with pytest.raises(WrongRows, match=r"peer delivered .* but the data holds 50 rows"):
        require_same_rows("peer", digest([batch]), digest([ROWS]))


def test_check_refuses_read_only_batches():
    with pytest.raises(WrongRows, match="'id' is not a writable"):
        digest([{"id": np.frombuffer(bytes(8), np.int64)}])


def saved(path, **rates):
    figures = {side.replace("_", "-"): summary(runs, "rows/s") for side, runs in rates.items()}
    machine = {"cores": 2, "processor": "a Xeon", "python": "3.11", "libraries": {"ray": "2.61"}}
    path.write_text(json.dumps({"machine": machine, "results": {"clicks": figures}}))
    return path


def test_report_merges_runs_and_compares_medians_with_the_fastest_peer_and_the_limit(tmp_path):
    first = saved(tmp_path / "first.json", local=[90, 60, 10], fast=[20, 20, 30], bare_loop=[50])
    second = saved(tmp_path / "second.json", slow=[1, 2, 99])
    assert report.tables(report.merged(report.loaded([first, second])[0]), 2).splitlines()[2:] == [
        "| clicks | local | 60 rows/s | 10 to 90 | 3.00 | 60% |",
        "| clicks | fast | 20 rows/s | 20 to 30 | 1.00 | 20% |",
        "| clicks | bare-loop | 50 rows/s |  |  |  |",
        "| clicks | slow | 2 rows/s | 1 to 99 | 0.10 | 2% |",
    ]


def test_headline_gives_medians_of_separate_runs_with_ratios_taken_within_each(tmp_path):
    rates = [([1, 10, 99], [5]), ([40], [10]), ([90], [1, 6, 7])]
    paths = [saved(tmp_path / f"{run}.json", local=ours, peer=peer) for run, (ours, peer) in enumerate(rates)]
    assert report.headline(*report.loaded(paths)).splitlines()[2:] == [
        "| clicks | 3 | 40 (10 to 90) | peer 6 (5 to 10) | 4 (2 to 15) |  |",
        "",
        "Medians of separate runs, with their range, on 2 cores of a Xeon. Python 3.11, ray 2.61.",
    ]


def test_chart_labels_each_bar_with_its_ratio(tmp_path):
    pytest.importorskip("matplotlib")
    results = report.merged(report.loaded([saved(tmp_path / "run.json", local=[74], ray=[26], peer=[20])])[0])
    report.draw(results, tmp_path / "chart.svg")
    assert all(label in (tmp_path / "chart.svg").read_text() for label in ("<!-- 3.7", "<!-- 1.3", "over peer"))


@pytest.mark.parametrize("name", WORKLOADS)
def test_local_mode_and_the_bare_loop_give_the_workloads_rows(name, tmp_path, monkeypatch):
    workload = replace(WORKLOADS[name], model=None)
    monkeypatch.setitem(WORKLOADS, name, workload)
    data = workload.data(tmp_path, scale=16 / workload.rows)
    assert trial.throughput(name, "local", data.folder, seconds=0)["digest"] == data.digest
    if workload.bare:
        totals = itertools.accumulate(workload.bare(data))
        assert next(total for total in totals if total >= 16) == 16


@pytest.mark.parametrize("name", ["jpeg", "folder"])
def test_image_checks_catch_other_pixels(name, tmp_path):
    workload = WORKLOADS[name]
    data = workload.data(tmp_path, scale=0.001)
    with contextlib.closing(workload.sides["local"](data)) as epochs:
        [batch] = next(epochs)
    assert digest([workload.exact(data, batch)]) == data.digest
    images = batch["image"]
    for wrong in images[::-1], images[..., ::-1], np.zeros_like(images):
        with pytest.raises(WrongRows, match="levels from its crop"):
            workload.exact(data, batch | {"image": wrong.copy()})
    with pytest.raises(WrongRows, match="must be writable uint8"):
        workload.exact(data, batch | {"image": np.int16(images)})


def test_the_peers_crops_pass_the_check_unless_they_are_all_alike(tmp_path):
    [jpeg], path = crops.jpegs(range(1)), tmp_path / "0.jpg"
    path.write_bytes(jpeg)
    for crop in crops.PEERS.values():
        random.seed(0)
        images = crops.cropped(crop, [jpeg] * 64)
        crops.require_crops(images, [path] * 64)
    with pytest.raises(WrongRows, match="all alike"):
        crops.require_crops(images[[0] * 64], [path] * 64)


def test_shuffle_quality_is_near_0_for_sorted_labels_and_near_1_for_shuffled_ones():
    labels = np.arange(51_200) // 512
    assert share_of_uniform(labels) < 0.02
    assert share_of_uniform(np.random.default_rng(1).permutation(labels)) == pytest.approx(1, abs=0.01)


def test_harness_stops_when_a_side_delivers_other_rows(tmp_path):
    data = clicks.CLICKS.data(tmp_path, scale=0.0002)
    clicks.write_shard(Path(data.shards[0]), range(1000, 1010))
    with pytest.raises(WrongRows, match="local delivered 80 rows"):
        harness.throughput("clicks", data, ["local"], rounds=1, seconds=0.01)


def test_command_runs_the_local_side(tmp_path):
    options = ["--sides", "local", "--rounds", "1", "--seconds", "0.01", "--scale", "0.005"]
    paths = ["--cache", tmp_path, "--json", tmp_path / "report.json"]
    command = [sys.executable, "-m", "benchmarks", "clicks", "first-batch", *options, *paths]
    table = subprocess.check_output(command, cwd=ROOT, text=True)
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert f"| clicks | local | {results['clicks']['local']['median']:,.0f} rows/s |" in table
    assert results["clicks"]["local"]["median"] > 0
    assert results["first-batch"]["local"]["median"] > 0
