"""Trains a digit classifier with DistributedDataParallel. Run it again, and it resumes from its checkpoint.

    python examples/classify_images.py runs/digits
    torchrun --nproc-per-node 2 examples/classify_images.py runs/mnist --mnist ~/data/mnist

It needs torch, and without --mnist scikit-learn. SIGTERM makes it save a checkpoint and leave.
"""

import argparse
import os
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import raydata_feed as rf

SHARD_ENDS = (0.05, 0.2, 0.45)  # uneven on purpose: every rank takes the same number of steps all the same


def read_idx(folder, prefix, kind, dtype, header_bytes):
    """The records of an idx file, which may be gzipped, and named with a dot or a dash before "idx"."""
    paths = sorted(path for path in folder.rglob(f"{prefix}-{kind}[-.]idx?-ubyte*") if path.is_file())
    if not paths:
        raise SystemExit(f"{folder} has no {prefix}-{kind} idx file. --mnist takes the folder of MNIST's four files")
    records = rf.read_fixed_length(paths[0], dtype, header_bytes=header_bytes).batch(10_000)
    with rf.load(records, rank=0, trainers=1) as loader:  # a feed of this process alone
        return np.concatenate([batch["item"] for batch in loader])


def read_splits(mnist):
    """The images, with pixels from 0 to 255, and the labels of "train" and "test"."""
    if mnist is not None:
        return {
            split: (read_idx(mnist, prefix, "images", ("u1", (28, 28)), 16), read_idx(mnist, prefix, "labels", "u1", 8))
            for split, prefix in (("train", "train"), ("test", "t10k"))
        }
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, held_out = (digits.images * 255 / 16).astype("u1"), np.arange(len(digits.target)) % 5 == 1
    return {split: (images[rows], digits.target[rows]) for split, rows in (("train", ~held_out), ("test", held_out))}


def write_shards(folder, mnist):
    for split, (images, labels) in read_splits(mnist).items():
        ends = [int(share * len(labels)) for share in SHARD_ENDS]
        for number, ids in enumerate(np.split(np.arange(len(labels)), ends)):
            rows = rf.from_arrays(
                {"id": ids, "image": [image.tobytes() for image in images[ids]], "label": labels[ids]}
            )
            rf.write_tfrecord(rows, folder / split, shards=1, prefix=f"shard{number}", overwrite=True)


def read_shards(folder, side):
    features = {"id": rf.FixedLen("int64"), "image": rf.FixedLen("bytes"), "label": rf.FixedLen("int64")}
    return rf.read_tfrecord(folder, features).decode_raw("image", "u1", (1, side, side))


def make_model():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d(4)),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"]).backward()
    optimizer.step()


@torch.no_grad()
def count_right(model, batch):
    return (model(batch["image"] / 255).argmax(1) == batch["label"]).sum()


def evaluate(model, loader, device):
    """The rows classified rightly and all rows, over all ranks. It sums, since batches differ in size."""
    totals = torch.zeros(2, dtype=torch.int64, device=device)
    for batch in loader:
        totals[0] += count_right(model, batch)
        totals[1] += len(batch["label"])
    if dist.is_initialized():
        dist.all_reduce(totals)
    return totals.tolist()


def save(path, model, optimizer, loader):
    """Replaces the checkpoint in one move, so that a kill at any moment leaves a whole one."""
    if loader.rank == 0:
        draft = path.with_suffix(".draft")
        with draft.open("wb") as file:
            torch.save({"model": model.state_dict(), "adam": optimizer.state_dict(), "feed": loader.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def train(options, device):
    several = dist.is_initialized()
    first = not several or dist.get_rank() == 0
    say = print if first else lambda *_, **__: None
    if first:
        write_shards(options.folder, options.mnist)
    if several:
        dist.barrier()

    torch.manual_seed(0)
    model = make_model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    path, position = options.folder / "checkpoint.pt", None
    if path.exists():
        saved = torch.load(path, map_location="cpu")
        position = saved["feed"]

    side = 28 if options.mnist else 8
    train_data = read_shards(options.folder / "train", side).shuffle(seed=0).batch(options.batch_size)
    test_data = read_shards(options.folder / "test", side).batch(100)
    with (
        rf.load(train_data, format="torch", device=device, epochs=options.epochs, resume=position) as loader,
        rf.load(test_data, format="torch", device=device, readers=1) as test_loader,
    ):
        if position is not None:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["adam"])
            say(f"resuming after step {loader.step}", flush=True)
        replicated = nn.parallel.DistributedDataParallel(model) if several else model
        signal.signal(signal.SIGTERM, lambda *_: loader.request_stop())
        for epoch in loader.epochs():
            for batch in loader:
                train_step(replicated, optimizer, batch)
                if loader.step % options.save_every == 0:
                    save(path, model, optimizer, loader)
            if loader.epoch_complete:
                right, rows = evaluate(model, test_loader, device)
                say(f"epoch {epoch}: accuracy {right / rows:.4f} on {rows} test images", flush=True)
        save(path, model, optimizer, loader)
        say(f"saved step {loader.step} in {path}")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the shards and the checkpoint go; every machine must see it")
    parser.add_argument("--mnist", type=Path, help="a folder of MNIST idx files (default: scikit-learn's digits)")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=32, help="rows a step for each rank")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    options = parser.parse_args(arguments)
    if options.save_every < 1:
        parser.error("--save-every must be 1 or more")
    return options


def main():
    options, device = parse(), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
