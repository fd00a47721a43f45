"""A Lightning model that records the rows it sees, for the package named by LIGHTNING."""

import importlib
import logging
import os
import warnings

import torch
import torchmetrics

import raydata_feed as rf

pl = importlib.import_module(os.environ.get("LIGHTNING", "lightning.pytorch"))
for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module=".*lightning")


def data(known=True, rows=19, batch=4):
    shuffled = rf.range(rows).shuffle(seed=1)
    return (shuffled if known else shuffled.filter(lambda row: row["id"] >= 0)).batch(batch)


def ids(batch):
    return batch["id"].tolist() if "id" in batch else [each and ids(each) for each in batch.values()]


class Model(pl.LightningModule):
    """`seen` has each training step's epoch, batch index and rows. `act` is called before each is counted."""

    def __init__(self, act=None, estimate=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.mean = torchmetrics.MeanMetric()
        self.seen, self.validations, self.act, self.estimate = [], [], act, estimate

    def configure_optimizers(self):
        if self.estimate:
            assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]  # once an epoch

    def training_step(self, batch, index):
        if self.act:
            self.act(self)
        self.seen.append([self.current_epoch, index, ids(batch)])
        return (self.weight - (batch["id"].float().mean() if "id" in batch else 0)) ** 2

    def on_validation_start(self):
        self.validations.append([])

    def validation_step(self, batch, index):
        self.validations[-1] += ids(batch)
        self.mean.update(batch["id"])
        self.log("mean", self.mean)

    def predict_step(self, batch):
        return ids(batch)

    on_test_start, test_step = on_validation_start, validation_step


class SaveEverywhere(pl.Callback):
    """`saved` has each checkpoint's path, and the training steps before it that are in its weights."""

    def __init__(self, folder, hooks=("batch_end", "validation_end", "epoch_start", "epoch_end")):
        self.folder, self.hooks, self.saved, self.stepped = folder, hooks, [], 0

    def save(self, trainer, hook):
        if hook in self.hooks and not trainer.sanity_checking:
            self.saved.append((self.folder / f"{len(self.saved)}-{hook}.ckpt", self.stepped))
            trainer.save_checkpoint(self.saved[-1][0])

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.stepped = len(model.seen)

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch_end")

    def on_validation_end(self, trainer, _):
        self.save(trainer, "validation_end")

    def on_train_epoch_start(self, trainer, _):
        self.save(trainer, "epoch_start")

    def on_train_epoch_end(self, trainer, _):
        self.save(trainer, "epoch_end")


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(**{"accelerator": "cpu", "enable_checkpointing": False, "max_epochs": 3, **quiet, **options})
