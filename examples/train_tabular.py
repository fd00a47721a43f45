"""Trains a classifier on CSV files in Ray Train.

    python examples/train_tabular.py runs/sample
    python examples/train_tabular.py runs/churn --train 'churn/train-*.csv' --test churn/test.csv --label left

The label is a column of 0 and 1, and every other column of numbers is an input. Without files, it writes
scikit-learn's breast cancer table as CSV. It needs torch and ray[train], and runs on the cluster that Ray finds.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import ray.train
import ray.train.torch

import raydata_feed as rf


def write_sample(folder):
    from sklearn.datasets import load_breast_cancer

    table = load_breast_cancer()
    rows = [[*inputs, label] for inputs, label in zip(table.data.tolist(), table.target.tolist(), strict=True)]
    kept = [row for number, row in enumerate(rows) if number % 5]
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in {"train-0": kept[:100], "train-1": kept[100:], "test": rows[::5]}.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([[*table.feature_names, "label"], *part])
    return sorted(folder.glob("train-*.csv")), folder / "test.csv"


def prepare(train_paths, test_paths, label):
    """Two datasets of the columns x and y, with x standardised by the training rows, and the width of x."""
    rows = rf.read_csv(train_paths)
    if label not in rows.schema.names:
        raise SystemExit(f"the files have no column {label!r}. Give --label one of: {', '.join(rows.schema.names)}")
    numbers = [each.name for each in rows.schema if pa.types.is_integer(each.type) or pa.types.is_floating(each.type)]
    inputs = [name for name in numbers if name != label]

    def read(paths):
        table = rf.read_csv(paths).select(*inputs, label)
        return table.stack(inputs, "x", dtype="float64").rename({label: "y"}).cast(y="float32")

    sample = next(iter(read(train_paths).shuffle().batch(10_000)))["x"]
    mean, spread = np.nanmean(sample, 0), np.nanstd(sample, 0)

    def standardise(columns):
        if not np.isin(columns["y"], (0, 1)).all():
            raise ValueError(f"the label {label!r} must be 0 or 1 in every row")
        x = (columns["x"] - mean) / np.where(spread > 0, spread, 1)
        return {**columns, "x": np.nan_to_num(x).astype("float32")}  # an empty cell becomes the mean

    return read(train_paths).map_batches(standardise), read(test_paths).map_batches(standardise), len(inputs)


def train(config):
    """Runs in each of Ray Train's workers."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    device = ray.train.torch.get_device()
    model = nn.Sequential(nn.Linear(config["width"], 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    position = None
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["adam"])
        position = saved["feed"]
    replicated = ray.train.torch.prepare_model(model)

    with (
        rf.load(config["train"], format="torch", device=device, epochs=config["epochs"], resume=position) as loader,
        rf.load(config["test"], format="torch", device=device, readers=1) as test_loader,
    ):
        for epoch in loader.epochs():
            for batch in loader:
                optimizer.zero_grad()
                nn.functional.binary_cross_entropy_with_logits(replicated(batch["x"]), batch["y"]).backward()
                optimizer.step()
            totals = torch.zeros(2, dtype=torch.int64, device=device)
            with torch.no_grad():
                for batch in test_loader:
                    totals[0] += ((model(batch["x"]) > 0) == batch["y"]).sum()
                    totals[1] += len(batch["y"])
            torch.distributed.all_reduce(totals)
            right, rows = totals.tolist()
            with tempfile.TemporaryDirectory() as folder:
                checkpoint = None
                if loader.rank == 0:
                    state = {"model": model.state_dict(), "adam": optimizer.state_dict(), "feed": loader.state_dict()}
                    torch.save(state, Path(folder, "state.pt"))
                    checkpoint = ray.train.Checkpoint.from_directory(folder)
                metrics = {"epoch": epoch, "step": loader.step, "accuracy": right / rows, "test_rows": rows}
                ray.train.report(metrics, checkpoint=checkpoint)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the checkpoints go; every node must see it")
    parser.add_argument("--train", help="a CSV file, folder or glob")
    parser.add_argument("--test", help="the same, for evaluation")
    parser.add_argument("--label", default="label")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    if (options.train is None) != (options.test is None):
        parser.error("--train and --test go together")

    folder = options.folder.resolve()
    paths = (options.train, options.test) if options.train else write_sample(folder / "sample")
    train_data, test_data, width = prepare(*paths, options.label)
    config = {"train": train_data.shuffle(seed=0).batch(16), "test": test_data.batch(256), "width": width}
    result = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={**config, "epochs": options.epochs},
        scaling_config=ray.train.ScalingConfig(num_workers=options.workers, use_gpu=options.gpu),
        run_config=ray.train.RunConfig(name="checkpoints", storage_path=str(folder)),
    ).fit()
    print(json.dumps(result.metrics))


if __name__ == "__main__":
    main()
