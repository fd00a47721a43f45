"""Three trainers on two nodes, fed from two others, one of which is lost. Run by test_chaos.py."""

import contextlib

import numpy as np
import psutil
import ray
from chaos import QUICK
from mishaps import actors, wait_for
from ray.cluster_utils import Cluster

import raydata_feed as rf


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, loader):
        self._loader = loader

    def take(self, steps):
        batches = list(self._loader.steps(steps))
        assert all((batch["x"] == batch["id"][:, None, None]).all() for batch in batches)
        return [batch["id"].tolist() for batch in batches]


def main():
    data = rf.range(30_001).shuffle(buffer_bytes=40_000)
    data = data.map_batches(lambda batch: {**batch, "x": batch["id"].repeat(64).reshape(-1, 8, 8)}).batch(100)
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 0, "_system_config": QUICK, "include_dashboard": False}
    )
    try:
        cluster.add_node(num_cpus=0, resources={"far": 2})
        reader_nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
        ray.init(cluster.address, log_to_driver=False)
        with rf.Feed(data, mode="ray", trainers=3, epochs=1, prefetch_bytes=1 << 20) as feed:
            places = [{"node:__internal_head__": 0.01}, {"far": 1}, {"far": 1}]
            trainers = [Trainer.options(resources=place).remote(feed.loader(rank)) for rank, place in enumerate(places)]
            before = ray.get([trainer.take.remote(40) for trainer in trainers])
            assert len(actors("FeedDealer")) == 2
            cluster.remove_node(reader_nodes[0], allow_graceful=False)
            after = ray.get([trainer.take.remote(999) for trainer in trainers])
        wait_for(lambda: not actors("FeedDealer"))
    finally:
        ray.shutdown()
        rays = psutil.Process().children(recursive=True)
        cluster.shutdown()
        for process in rays:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    found = [id for ranks in (before, after) for step in zip(*ranks, strict=True) for batch in step for id in batch]
    assert found == np.concatenate([batch["id"] for batch in data]).tolist()
    print("the same order")


if __name__ == "__main__":
    main()
