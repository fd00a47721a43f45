"""A LightningDataModule that serves datasets to any number of ranks."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from typing import Any

from raydata_feed.api.connecting import load
from raydata_feed.api.dataset import Dataset
from raydata_feed.api.feed import check_dataset
from raydata_feed.loader.lightning.unread import keep_unread_positions
from raydata_feed.loader.loader import Loader

# Lightning comes under two names, and a Trainer takes only the classes of its own.
_NAMES = ("lightning", "pytorch_lightning")
_found = [name for name in _NAMES if name in sys.modules] or list(filter(importlib.util.find_spec, _NAMES))
if _found[:1] == ["pytorch_lightning"]:
    from pytorch_lightning import LightningDataModule
else:
    from lightning.pytorch import LightningDataModule


class DataModule(LightningDataModule):  # type: ignore[misc]
    """Starts a feed for each batched dataset when the Trainer first needs it, and closes them when the Trainer is done.

    `options` are those of `rf.load`, with `format="torch"` by default. The ranks and the mesh are the Trainer's.
    """

    def __init__(self, train: Dataset | None, val: Dataset | None = None, test: Dataset | None = None, **options: Any):
        super().__init__()
        keep_unread_positions()
        if taken := sorted({"epochs", "resume", "name", "rank", "trainers"} & set(options)):
            raise TypeError(
                f"a DataModule takes no {taken[0]}=. The Trainer sets the ranks, the epochs with max_epochs=, and the "
                "position with fit(ckpt_path=)"
            )
        self._datasets = {"train": train, "val": val, "test": test}
        self._options = {"format": "torch", **options}
        self._loaders: dict[str, Loader] = {}
        for name, dataset in self._datasets.items():
            hook = f"{name}_dataloader"
            if dataset is not None:
                check_dataset(dataset)
            elif getattr(type(self), hook) is getattr(DataModule, hook):
                setattr(self, hook, None)  # so that Lightning sees that there is none

    def train_dataloader(self) -> Loader:
        return self._loader("train")

    def val_dataloader(self) -> Loader:
        return self._loader("val")

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def teardown(self, stage: str) -> None:
        self._closing().close()

    def on_exception(self, exception: BaseException) -> None:
        """Closes the feeds, and has the other ranks raise too."""
        self._closing().__exit__(type(exception), exception, exception.__traceback__)

    def __str__(self) -> str:
        """Lightning's own would start the feeds, before there are ranks."""
        return "\n".join(f"{name}: {dataset!r}" for name, dataset in self._datasets.items())

    def _loader(self, name: str) -> Loader:
        dataset, options = self._datasets[name], self._options
        if dataset is None:
            raise ValueError(f"this DataModule was given no {name}= dataset")
        if self.trainer is None or self.trainer.state.status != "running":
            return load(dataset, **options)  # the caller's own, so that a look at a batch takes nothing from a fit
        if name not in self._loaders:
            mesh: Any = getattr(self.trainer.strategy, "device_mesh", None)
            if "data_parallel" in (getattr(mesh, "mesh_dim_names", None) or ()) and "replicas" not in options:
                options = {"mesh": mesh["data_parallel"], **options}
            self._loaders[name] = load(dataset, **options)
        return self._loaders[name]

    def _closing(self) -> contextlib.ExitStack:
        """Closes every loader on exit, even if one raises."""
        stack = contextlib.ExitStack()
        while self._loaders:
            stack.push(self._loaders.popitem()[1])
        return stack
