"""Which nodes readers go to. It works on the node list that Ray gives, and needs no Ray itself."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from raydata_feed.runtimes.cores import spare_cores

MOST_DEFAULT_READERS = 64


class Site(NamedTuple):
    node: str
    cpus: float
    room: float  # the readers that its resources allow
    store: float  # the bytes of its object store


def checked_resources(resources: object) -> dict[str, float]:
    if resources is None:
        return {}
    if not isinstance(resources, Mapping) or not all(
        isinstance(name, str) and isinstance(amount, numbers.Real) and float(amount) >= 1e-4
        for name, amount in resources.items()
    ):
        raise ValueError(f"reader_resources is {resources!r}; it must map names to positive amounts, as {{'CPU': 1}}")
    return {name: float(amount) for name, amount in resources.items()}


def sites(nodes: Iterable[Mapping[str, Any]], resources: Mapping[str, float]) -> list[Site]:
    """The living nodes that can hold a reader. One with no CPUs, such as a head, counts only if there is no other."""
    found = []
    for node in nodes:
        has = node["Resources"] if node["Alive"] else {}
        room = min((int(has.get(name, 0) / amount + 1e-9) for name, amount in resources.items()), default=float("inf"))
        if node["Alive"] and room:
            found.append(Site(node["NodeID"], has.get("CPU", 0), room, has.get("object_store_memory", 0)))
    return [site for site in found if site.cpus] or [site._replace(cpus=1) for site in found]


def reader_count(places: list[Site], resources: Mapping[str, float], asked: int | None, trainers: int = 1) -> int:
    """By default, a reader for each spare CPU. Raises ValueError if the cluster can never hold them."""
    room = sum(site.room for site in places)
    if room < (asked or 1):
        raise ValueError(
            f"{asked or 1} reader(s) with reader_resources={dict(resources)} can never start: the cluster's nodes have "
            f"room for {room:g}. Ask for less, or add nodes with these resources; `ray status` lists what there is"
        )
    fitting = sum(min(site.cpus, site.room) for site in places)
    spare = spare_cores(int(sum(site.cpus for site in places)), trainers)
    return asked or max(1, int(min(fitting, spare, MOST_DEFAULT_READERS)))


def emptiest(places: list[Site], readers: Mapping[str, int]) -> str | None:
    """The node for one more reader, so that each has its share by CPUs. None if all are full."""
    free = [site for site in places if readers.get(site.node, 0) < site.room]
    return min(free, key=lambda site: (readers.get(site.node, 0) / site.cpus, -site.cpus)).node if free else None
