"""What exact resumes cost in Lightning: a Trainer's rate on our loader and DataModule, over that on plain passes.

The model is one weight, so that the step hides none of the cost. Run `python -m benchmarks.lightning_cost`.
"""

import logging
import statistics
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

import raydata_feed as rf
from raydata_feed.integrations.lightning import DataModule
from raydata_feed.loader.loader import next_pass

BATCH, STEPS, ROUNDS = 256, 300, 15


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


class PlainModule(LightningDataModule):  # type: ignore[misc]
    """Lightning looks up three hooks on any DataModule at each step, so ours is compared with another."""

    def __init__(self, loader: rf.Loader):
        super().__init__()
        self.loader = loader

    def train_dataloader(self) -> Plain:
        return Plain(self.loader)


def seconds_a_step(given: object) -> float:
    model = Model()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    Trainer(accelerator="cpu", max_epochs=1, enable_checkpointing=False, **quiet).fit(model, given)
    return (model.times[-1] - model.times[0]) / (len(model.times) - 1)


def one_round(data: rf.Dataset) -> dict[str, float]:
    seconds = {}
    for name, wrap in {"plain": Plain, "loader": lambda loader: loader, "plain module": PlainModule}.items():
        with rf.load(data, format="torch") as loader:
            seconds[name] = seconds_a_step(wrap(loader))
    return {**seconds, "DataModule": seconds_a_step(DataModule(data))}


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rounds = [one_round(rf.range(BATCH * STEPS).shuffle(seed=0).batch(BATCH)) for _ in range(ROUNDS)]
    for ours, plain in (("loader", "plain"), ("DataModule", "plain module"), ("DataModule", "plain")):
        ratios = sorted(each[plain] / each[ours] for each in rounds)
        step = statistics.median(each[ours] for each in rounds) * 1e6
        print(
            f"{ours} over {plain}: {statistics.median(ratios):.3f} of the rate ({ratios[0]:.2f} to {ratios[-1]:.2f}), "
            f"at {step:.0f} microseconds a step"
        )


if __name__ == "__main__":
    main()
