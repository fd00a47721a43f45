"""A job for a Ray cluster: one feed, and trainers that fit a logistic regression in step with each other.

    python cluster/submit.py -- python examples/job.py --reader-resources '{"feed_reader": 1}'

It needs no torch. Run by itself, it uses the cluster on this machine or starts an embedded one.
"""

import argparse
import asyncio
import json

import numpy as np
import ray

import raydata_feed as rf

LEARNING_RATE = 0.5


def made_up(rows=20_000):
    features = np.random.default_rng(0).normal(size=(rows, 16)).astype("float32")
    return rf.from_arrays({"features": features, "label": features @ np.linspace(-1, 1, 16) > 0.5})


@ray.remote(num_cpus=0)
class AllReduce:
    """Gives every rank the sum of what all ranks passed for a step."""

    def __init__(self, ranks):
        self.parts, self.barrier = [None] * ranks, asyncio.Barrier(ranks)

    async def sum(self, rank, part):
        self.parts[rank] = part
        await self.barrier.wait()
        total = sum(self.parts)
        await self.barrier.wait()  # no rank may pass its next part before all have added these
        return total


@ray.remote(max_retries=0)
def train(loader, all_reduce, width):
    """Returns the rows and the accuracy of each epoch, over all ranks."""
    weights, history = np.zeros(width + 1), []
    with loader:
        for _ in loader.epochs():
            rows = right = 0
            for batch in loader:
                label = batch["label"]
                inputs = np.array([[*row, 1.0] for row in batch["features"]]).reshape(-1, width + 1)
                error = (1 + np.tanh(inputs @ weights / 2)) / 2 - label
                part = np.append(error @ inputs, [len(label), np.sum(abs(error) < 0.5)])
                total = ray.get(all_reduce.sum.remote(loader.rank, part))
                weights -= LEARNING_RATE * total[:-2] / total[-2]
                rows, right = rows + int(total[-2]), right + total[-1]
            history.append((rows, right / rows))
    return history


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="Parquet files with `features` (numbers) and `label` (0 or 1); default: made up")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--gpus", type=int, default=0, help="GPUs that each trainer holds, which puts it on a GPU node")
    parser.add_argument("--readers", type=int)
    parser.add_argument("--reader-resources", type=json.loads, metavar="JSON")
    options = parser.parse_args()

    source = rf.read_parquet(options.data, columns=["features", "label"]) if options.data else made_up()
    width = len(next(iter(source))["features"])
    with rf.Feed(
        source.shuffle(seed=0).batch(256),
        mode="ray",
        trainers=options.trainers,
        epochs=options.epochs,
        readers=options.readers,
        reader_resources=options.reader_resources,
    ) as feed:
        if options.gpus:  # Ray would wait for ever for GPUs that are not there
            room = sum(node["Resources"].get("GPU", 0) // options.gpus for node in ray.nodes() if node["Alive"])
            if room < options.trainers:
                parser.error(f"the cluster has GPUs for {room:g} of {options.trainers} trainers; see `ray status`")
        all_reduce = AllReduce.remote(options.trainers)
        trainer = train.options(num_cpus=0, num_gpus=options.gpus)
        histories = ray.get([trainer.remote(feed.loader(rank), all_reduce, width) for rank in range(options.trainers)])
        feed.join()
        for epoch, (rows, accuracy) in enumerate(histories[0]):
            print(f"epoch {epoch}: {rows} rows, accuracy {accuracy:.3f}")
        print(feed.stats()["bottleneck"])


if __name__ == "__main__":
    main()
