"""Shows running feeds: each rank's speed, the time in each stage, buffer use and the bottleneck."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterator

from raydata_feed.cli.terminal import counted, remark, say
from raydata_feed.errors import FeedError
from raydata_feed.runtimes.ray.listing import Clusters, Found

WATCH_SECONDS = 2.0
_CLEAR = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the default is all feeds")
    parser.add_argument("--watch", action="store_true", help="show them again every two seconds")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each feed")
    parser.add_argument("--address", metavar="HOST:PORT", help="look only on this Ray cluster")


def run(arguments: argparse.Namespace) -> int:
    name, seen = arguments.name, False
    with Clusters(arguments.address) as clusters:
        while True:
            feeds, errors = clusters.feeds(name)
            if not feeds and not seen and (errors or name is not None):
                raise errors[0] if errors else unknown(name, arguments.address)
            if arguments.watch and not arguments.json and sys.stdout.isatty() and (feeds or name is None):
                print(_CLEAR, end="")
            for index, feed in enumerate(feeds):
                if arguments.json:
                    say(json.dumps({"name": feed.name, "address": feed.address, **feed.stats}))
                else:
                    for line in [""] * bool(index or (seen and not sys.stdout.isatty())) + list(_lines(feed)):
                        say(line)
            sys.stdout.flush()
            for error in errors:
                remark(f"error: {error}")
            if not feeds and not errors:
                remark("no feed is running" if name is None else f"{name!r} has ended")
            if not arguments.watch or (name is not None and not feeds):
                return int(bool(errors))
            seen = True
            time.sleep(WATCH_SECONDS)


def unknown(name: str, address: str | None) -> FeedError:
    where = f"at {address}" if address else "on this machine or its cluster"
    return FeedError(f"no feed named {name!r} runs {where}. `raydata-feed status` lists the feeds")


def _lines(feed: Found) -> Iterator[str]:
    stats = feed.stats
    yield f"{feed.name} at {feed.address}: {stats['state']}, epoch {stats['epoch']}"
    rows = [f"{stats[f'rows_{kind}']:,} {kind}" for kind in ("delivered", "dropped", "skipped")]
    yield f"  rows     {', '.join(rows)}"
    lost = f", {stats['readers_lost']} lost" * bool(stats["readers_lost"])
    nodes = counted(len({reader["node"] for reader in stats["readers"]}), "node")
    yield f"  readers  {len(stats['readers'])} on {nodes}, {stats['readers_busy_share']:.0%} busy{lost}"
    yield f"  buffer   {stats['buffer_bytes'] / 2**20:,.1f} of {stats['prefetch_bytes'] / 2**20:,.1f} MiB"
    for rank in stats["ranks"]:
        speed = f"{rank['rows_per_second']:,.0f} rows/s, waiting {rank['waiting_share']:.0%}"
        yield f"  rank {rank['rank']:<3} {speed if rank['connected'] else 'not connected'}"
    for stage, seconds in stats["stage_seconds"].items():
        yield f"  stage    {seconds:,.1f} s in {stage}"
    yield f"  {stats['bottleneck']}"
