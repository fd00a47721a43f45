"""Finds running feeds, reads their figures and stops them, from outside their job.

Each cluster is asked by a child process, which runs this module. A process can join only one cluster at a time, and Ray
ends a driver whose cluster has gone, as an embedded one does with its job.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from raydata_feed.errors import FeedError
from raydata_feed.protocol.coordinator import Calls
from raydata_feed.runtimes.ray.announcements import announced_addresses
from raydata_feed.runtimes.ray.cluster import answers, attach, started_cluster
from raydata_feed.runtimes.ray.internals import class_name_of, identity_of
from raydata_feed.runtimes.ray.runtime import NAMESPACE, RayLink, named_actor
from raydata_feed.runtimes.ray.silence import probe

ANSWER_SECONDS = 30  # for a cluster
LEAVING_SECONDS = 15.0  # for the connected ranks of a feed that has absent ones


class Found(NamedTuple):
    name: str
    address: str
    stats: dict[str, Any]


class Clusters:
    """The cluster at `address`, or else the configured or running one and those of this user's feeds on this machine.

    It starts no cluster, and is no rank of any feed.
    """

    def __init__(self, address: str | None):
        self._given = None if address == "local" else address
        named = address or os.environ.get("RAY_ADDRESS") or "auto"
        self._main = started_cluster() if named == "auto" else None if named == "local" else named
        self._children: dict[str, _Child] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._children:
            self._children.popitem()[1].end()

    def feeds(self, name: str | None) -> tuple[list[Found], list[FeedError]]:
        """The feeds called `name`, or all, and an error for each cluster that did not answer."""
        addresses = self._addresses(name)
        for address in self._children.keys() - addresses:
            self._children.pop(address).end()
        for address in addresses:
            self._child(address).ask("list", name)
        found: dict[str, Found] = {}  # by actor, since a cluster may go by several addresses
        errors = []
        for address in addresses:
            try:
                for identity, called, stats in self._children[address].answer():
                    found.setdefault(identity, Found(called, address, stats))
            except FeedError as error:
                self._children.pop(address).end()
                if address in self._addresses(name):  # or else its job has just ended
                    errors.append(error)
        return sorted(found.values(), key=lambda feed: feed[:2]), errors

    def stop(self, feed: Found) -> bool:
        """Requests a clean stop. Returns False if the feed still waits for ranks that have not connected."""
        child = self._child(feed.address)
        child.ask("stop", feed.name)
        try:
            return bool(child.answer())
        except FeedError:
            if probe(feed.address) != "refused":
                raise
            return True  # an embedded cluster has ended with its feed

    def _addresses(self, name: str | None) -> list[str]:
        nearby = [] if self._given else announced_addresses(name)
        return list(dict.fromkeys([self._main, *nearby] if self._main else nearby))

    def _child(self, address: str) -> _Child:
        if address not in self._children:
            self._children[address] = _Child(address)
        return self._children[address]


class _Child:
    def __init__(self, address: str):
        self._address = address
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, address],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def ask(self, verb: str, name: str | None) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `answer` tells of it
            self._process.stdin.write(json.dumps([verb, name]).encode() + b"\n")

    def answer(self) -> Any:
        pipe = self._process.stdout
        assert pipe is not None
        for _ in range(ANSWER_SECONDS):
            if select.select([pipe], [], [], 1)[0]:
                if not (line := pipe.readline()):
                    break
                error, value = json.loads(line)
                if error:
                    raise FeedError(error)
                return value
            if not answers(self._address):
                break
        raise FeedError(f"the Ray cluster at {self._address} does not answer. Check the address, and that it runs")

    def end(self) -> None:
        with self._process:
            self._process.kill()


def _links(address: str, name: str | None) -> Iterator[tuple[str, str, RayLink]]:
    import ray

    everyone: Any = ray.util.list_named_actors(all_namespaces=True)
    for called in [each["name"] for each in everyone if each["namespace"] == NAMESPACE]:
        actor = named_actor(called) if name in (None, called) else None
        # Queues have their actors in the same namespace.
        if actor is not None and class_name_of(actor) == "FeedCoordinator":
            identity = identity_of(actor)
            with contextlib.closing(RayLink(address, called, identity)) as link:
                yield identity, called, link


def _list(address: str, name: str | None) -> list[Any]:
    feeds = []
    for identity, called, link in _links(address, name):
        with contextlib.suppress(FeedError):  # it has just ended
            feeds.append((identity, called, link.call(Calls.stats, False).result()))
    return feeds


def _stop(address: str, name: str | None) -> bool:
    for _, _, link in _links(address, name):
        with contextlib.suppress(FeedError):
            link.call(Calls.request_stop).result()
            return bool(link.call(Calls.finish_without_absent, LEAVING_SECONDS).result())
    return True


def _serve_parent(address: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray may print
    try:
        attach(address, start=False)
        for verb, name in map(json.loads, sys.stdin):
            value = (_list if verb == "list" else _stop)(address, name)
            print(json.dumps((None, value)), file=replies, flush=True)
    except Exception as error:
        print(json.dumps((str(error) or repr(error), None)), file=replies, flush=True)


if __name__ == "__main__":
    _serve_parent(sys.argv[1])
