"""What exact resumes cost in Lightning: a Trainer's rate on a DataModule, over its rate on a loader's plain passes.

The model is one weight, so that the step hides none of the cost. Run `python -m benchmarks.lightning_cost`.
"""

import logging
import statistics
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

import raydata_feed as rf
from raydata_feed.integrations.lightning import DataModule
from raydata_feed.loader.loader import next_pass

BATCH, STEPS, ROUNDS = 256, 400, 11


class Model(LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.times: list[float] = []

    def training_step(self, batch: dict[str, Any]) -> Any:
        self.times.append(time.perf_counter())
        return self.weight * batch["id"][0]

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.0)


class Plain:
    """A loader as any iterable, with no checkpoint. Lightning fetches ahead from it only if it has no length."""

    def __init__(self, loader: rf.Loader):
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return next_pass(self.loader)

    def __len__(self) -> int:
        return len(self.loader)


def steps_per_second(given: object) -> float:
    model = Model()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    Trainer(accelerator="cpu", max_epochs=1, enable_checkpointing=False, **quiet).fit(model, given)
    return (len(model.times) - 1) / (model.times[-1] - model.times[0])


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rows = rf.range(BATCH * STEPS).shuffle(seed=0)
    for name, data in (("known", rows), ("unknown", rows.map_batches(lambda batch: batch))):
        plain, ours = [], []
        for _ in range(ROUNDS):
            with rf.load(data.batch(BATCH), format="torch") as loader:
                plain.append(steps_per_second(Plain(loader)))
            ours.append(steps_per_second(DataModule(data.batch(BATCH))))
        ratios = sorted(a / b for a, b in zip(ours, plain, strict=True))
        print(
            f"length {name}: plain {statistics.median(plain):.0f} steps/s, DataModule {statistics.median(ours):.0f}, "
            f"median ratio {statistics.median(ratios):.3f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
