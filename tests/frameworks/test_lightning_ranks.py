"""Lightning and Fabric on two ranks."""

import json

import pytest
from feeding import run
from launching import run_python, torchrun
from places import SUPPORT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::.*lightning")]
pytest.importorskip("lightning")

from lightning_ranks import ROWS  # noqa: E402
from lightning_runs import Model, data, trainer  # noqa: E402

from raydata_feed.integrations.lightning import DataModule  # noqa: E402


def job(launch, folder, name, **variables):
    launch(SUPPORT / "lightning_ranks.py", folder, name, **variables)
    return [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(2)]


def plain(ranks):
    """Each step's batches, one for each rank."""
    return [batches for _, batches, _ in run(data(rows=ROWS), trainers=ranks, epochs=2)]


def rows(*ranks):
    """Each row with its epoch, in the order in which the ranks together saw them."""
    return [(epoch, row) for step in zip(*ranks, strict=True) for epoch, _, batch in step for row in batch]


def order():
    return [(index // ROWS, row) for index, row in enumerate(row for (batch,) in plain(1) for row in batch)]


def test_two_ranks_under_torchrun(tmp_path):
    found = job(torchrun, tmp_path, "under_torchrun")
    for rank, seen in enumerate(found):
        expected = [[*divmod(step, 5), batches[rank]] for step, batches in enumerate(plain(2))]
        assert seen["whole"] == seen["no length"] == expected
        assert seen["resumed"] == seen["resumed, no length"] == [[done, expected[done:]] for done in (4, 5, 5, 6)]
        assert seen["mean"] == pytest.approx(5)
        assert "mesh=trainer.strategy.device_mesh" in seen["no mesh"]
        assert rows(seen["split"]) == order()
        assert seen["fabric"] == [[done, [batch for *_, batch in expected[done:]]] for done in (0, 2, 5)]
    validations = zip(*(seen["validations"] for seen in found), strict=True)
    assert [sorted(first + second) for first, second in validations] == [list(range(11))] * 2

    alone = Model()
    trainer(max_epochs=2).fit(alone, DataModule(data(rows=ROWS)), ckpt_path=tmp_path / "1-batch_end.ckpt")
    assert rows(*(seen["whole"][:2] for seen in found)) + rows(alone.seen) == order()


def test_pytorch_lightnings_own_launcher_resumes_one_ranks_checkpoint_on_two(tmp_path):
    pytest.importorskip("pytorch_lightning")
    alone, first = Model(), trainer(max_steps=3)
    first.fit(alone, DataModule(data(rows=ROWS)))
    first.save_checkpoint(tmp_path / "one.ckpt")
    found = job(run_python, tmp_path, "on_its_own", LIGHTNING="pytorch_lightning")
    assert rows(alone.seen) + rows(*found) == order()
