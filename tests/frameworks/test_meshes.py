"""A 2 x 2 DeviceMesh under torchrun, and checkpoints through torch.distributed.checkpoint."""

import json

import pytest
from feeding import run
from launching import torchrun
from places import SUPPORT
from released.cases import CASES
from released.data import write_small

import raydata_feed as rf

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]
torch = pytest.importorskip("torch")


def test_processes_at_one_place_in_the_mesh_get_a_plain_loops_batches_under_any_layout(tmp_path):
    from mesh_ranks import data

    torchrun(SUPPORT / "mesh_ranks.py", tmp_path, ranks=4)
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    steps = [ranks for _, ranks, _ in run(data(2), trainers=2, epochs=2)]
    for rank, seen in enumerate(found):
        assert seen["dp inner"] == [step[rank % 2] for step in steps[:13]]
        for saved, first in [("middle", 5), ("edge", 13)]:
            assert seen[f"dp outer, {saved}"] == [step[rank // 2] for step in steps[first:20]]
            assert seen[f"one model, {saved}"] == [step[0] + step[1] for step in steps[first:20]]
        assert seen["stop"] == found[0]["stop"] >= 20
        assert "Pass mesh['dp']" in seen["whole mesh"]


def test_a_checkpoint_of_another_pipeline_is_loaded_and_then_refused_by_name(tmp_path):
    import torch.distributed.checkpoint as dcp

    with rf.load(rf.range(9).batch(2)) as loader:
        dcp.save({"feed": loader}, checkpoint_id=tmp_path)
    mixed = rf.mix([rf.range(9)] * 2, [1, 1], until="all").batch(2)
    with rf.load(mixed) as loader, pytest.raises(BaseException, match="its source is range, and this one is mix"):
        dcp.load({"feed": loader}, checkpoint_id=tmp_path)


@pytest.mark.parametrize("name", ["csv_gzip-windows", "mix-random_map_after"])
def test_what_the_first_release_saved_this_way_resumes(tmp_path, name):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    recorded = json.loads((SUPPORT / "released" / "checkpoints.json").read_text())
    state = recorded[name]["checkpoint"]
    dcp.save({"feed": state}, checkpoint_id=tmp_path / "saved")
    write_small(tmp_path)
    data = CASES[name].rows(tmp_path).batch(4)
    with rf.load(data, resume=state) as expected, rf.load(data) as loader:
        if name.startswith("mix"):
            with pytest.raises(BaseException, match="dcp_to_torch_save"):
                dcp.load({"feed": loader}, checkpoint_id=tmp_path / "saved")
            dcp_to_torch_save(tmp_path / "saved", tmp_path / "whole.pt")
            loader.load_state_dict(torch.load(tmp_path / "whole.pt")["feed"])
        else:
            dcp.load({"feed": loader}, checkpoint_id=tmp_path / "saved")
        assert loader.state_dict() == expected.state_dict()
