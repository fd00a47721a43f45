"""Kills readers, the shuffler and nodes under a running feed. Run by test_chaos.py: `chaos.py FOLDER SETTINGS`."""

import contextlib
import json
import random
import sys
import time
from collections import Counter

import psutil
import ray
from mishaps import ROWS, Training, actors, kill, pids, pipeline, undisturbed, wait_for
from ray.cluster_utils import Cluster

import raydata_feed as rf

# By default Ray takes 15 s to find that a node has died.
QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300, "health_check_failure_threshold": 3}


class Killer:
    def __init__(self, cluster, chance):
        self._cluster, self._chance = cluster, chance
        self._nodes = [cluster.add_node(num_cpus=2) for _ in range(2)]
        self._dead = set()

    def reader(self):
        return self._kill(self._chance.choice(wait_for(lambda: pids("FeedReader", self._dead))))

    def shuffler(self):
        return self._kill(*wait_for(lambda: pids("FeedShuffler", self._dead)))

    def node(self):
        """Kills a node that has readers, with no warning, and adds another."""

        def readers_on(node):
            here = {actor["Pid"] for actor in actors("FeedReader") if actor["Address"]["NodeID"] == node.node_id}
            return here & set(pids("FeedReader", self._dead))

        if not (used := [node for node in self._nodes if readers_on(node)]):
            self.reader()  # its successor goes to an empty node
            return False
        self._nodes.remove(node := self._chance.choice(used))
        (raylet,) = node.all_processes["raylet"]
        children = psutil.Process(raylet.process.pid).children(recursive=True)
        self._cluster.remove_node(node, allow_graceful=False)
        for child in children:
            self._kill(child.pid)
        self._nodes.append(self._cluster.add_node(num_cpus=2))
        return True

    def _kill(self, pid):
        self._dead.add(pid)
        return kill(pid)


def main(folder, kills, seed, quick):
    chance, made = random.Random(seed), Counter()
    plan = list(Counter(kills).elements())
    chance.shuffle(plan)
    head = {"num_cpus": 0, "include_dashboard": False, "_system_config": QUICK if quick else {}}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        killer = Killer(cluster, chance)
        ray.init(cluster.address, log_to_driver=False)
        with rf.Feed(pipeline(folder), mode="ray", trainers=2) as feed, Training(feed, pause=0.02) as training:
            training.advance(1)
            for kind in plan:
                time.sleep(chance.random() / 2)
                while not getattr(killer, kind)():
                    training.advance(20)
                made[kind] += 1
                # Half of the kills come while the feed is still recovering from the one before.
                training.advance(chance.choice([0, 30]))
                print(dict(made), len(training.taken[0]), file=sys.stderr)
            training.advance(2 * ROWS // 100)
            lost = feed.stats()["readers_lost"]
        wait_for(lambda: not actors())
    finally:
        ray.shutdown()
        rays = psutil.Process().children(recursive=True)  # Ray's agents outlive `shutdown` for a while
        cluster.shutdown()
        for process in rays:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    first, second = training.taken
    assert training.taken == undisturbed(folder, len(first), trainers=2)
    epochs = first[-1][0]
    for epoch in range(epochs):
        assert sorted(id for step in first + second if step[0] == epoch for id in step[1]) == list(range(ROWS))
    print("result", json.dumps({"kills": made, "readers_lost": lost, "steps": len(first), "epochs": epochs}))


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
