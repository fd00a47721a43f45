"""The language model example, run as its docstring says."""

import runpy

import pytest
from launching import EXAMPLES
from test_torchrun import torchrun

EXAMPLE = EXAMPLES / "train_language_model.py"


@pytest.mark.slow
def test_two_ranks_then_one_train_like_one_unbroken_run(tmp_path):
    torch = pytest.importorskip("torch")
    example, cpu = runpy.run_path(str(EXAMPLE)), torch.device("cpu")
    assert "step 20: " in torchrun(EXAMPLE, tmp_path, "--steps=20", CUDA_VISIBLE_DEVICES="")
    data = example["mixture"](tmp_path / "sample" / "sentences.jsonl", tmp_path / "sample" / "sums.tfrecord")

    states, losses = [], []
    batch = {name: torch.from_numpy(column) for name, column in next(iter(data.batch(4))).items()}
    model = example["Model"]()
    for name in ("checkpoint.pt", "unbroken.pt"):
        example["train"](data, tmp_path / name, 30, 1, cpu)
        states.append(torch.load(tmp_path / name))
        model.load_state_dict(states[-1]["model"])
        losses.append(model(**batch).item())
    assert states[0]["feed"] == states[1]["feed"]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert losses[0] / example["predicted"](batch["segment_ids"]).sum() < 2.5  # chance is 5.5

    # Packed rows cost what their sequences cost alone, so nothing crosses a boundary and padding counts for nothing.
    alone = [
        model(**{name: column[row][segments == number][None] for name, column in batch.items()}).item()
        for row, segments in enumerate(batch["segment_ids"])
        for number in range(1, segments.max() + 1)
    ]
    assert len(alone) > 8
    assert sum(alone) == pytest.approx(losses[1], rel=1e-4)
