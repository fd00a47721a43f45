import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))  # benchmarks/ is not installed with the package

from benchmarks import clicks, harness  # noqa: E402
from benchmarks.digest import WrongRows, digest, require_same_rows  # noqa: E402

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


def test_ratio_is_of_medians_and_to_the_fastest_peer():
    figures = harness.compare({"local": [90, 60, 10], "slow": [1, 2, 99], "fast": [20, 20, 30]})
    assert {side: figures[side]["ratio"] for side in figures} == {"local": 3, "slow": 0.1, "fast": 1}
    assert (figures["local"]["min"], figures["local"]["max"]) == (10, 90)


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
