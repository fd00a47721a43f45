"""Asks a running feed to end all its ranks at one step."""

from __future__ import annotations

import argparse

from raydata_feed.cli.status import unknown
from raydata_feed.cli.terminal import remark
from raydata_feed.errors import FeedError
from raydata_feed.runtimes.ray.listing import Clusters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the feed's name")
    parser.add_argument("--address", metavar="HOST:PORT", help="look only on this Ray cluster")


def run(arguments: argparse.Namespace) -> int:
    name = arguments.name
    with Clusters(arguments.address) as clusters:
        feeds, errors = clusters.feeds(name)
        if errors:  # the feed that is meant may be there
            raise errors[0]
        if not feeds:
            raise unknown(name, arguments.address)
        if len(feeds) > 1:
            places = ", ".join(feed.address for feed in feeds)
            raise FeedError(f"feeds named {name!r} run at {places}. Choose one with --address")
        if not clusters.stop(feeds[0]):
            raise FeedError(
                f"{name!r} is stopping, but waits for ranks that have not connected, as others have not left yet. "
                "Start those ranks, or stop it again when the others have left"
            )
    remark(f"{name!r} is stopping")
    return 0
