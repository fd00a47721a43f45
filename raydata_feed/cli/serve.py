"""Runs a dataset as a named feed on Ray, for trainers that join it with rf.connect."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
from concurrent.futures import wait
from pathlib import Path
from typing import Any

from raydata_feed.api.feed import LAST_WORD_SECONDS, PARTING_SECONDS, Feed, link_to
from raydata_feed.cli.flags import numbers, whole
from raydata_feed.cli.target import load_checkpoint, load_dataset
from raydata_feed.cli.terminal import counted, remark
from raydata_feed.errors import FeedError
from raydata_feed.protocol.coordinator import Calls, Link
from raydata_feed.runtimes.ray.cluster import attach

_LOOK_SECONDS = 0.1  # between looks for a signal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="MODULE:DATASET", help="or FILE.py:DATASET; a dataset, or a function that returns one")
    add("--name", required=True, help="the name that trainers connect to")
    add("--trainers", type=whole, default=1, metavar="N", help="the number of ranks; the default is 1")
    add("--readers", type=whole, metavar="N", help="the default follows the cluster's CPUs")
    add("--epochs", type=whole, metavar="N", help="the default is no limit")
    add("--resume", type=Path, metavar="FILE", help="a loader's state_dict(), saved as JSON")
    add("--allow-changes", action="store_true", help="resume with other weights or sources, or with added files")
    add("--address", metavar="HOST:PORT", help="the Ray cluster, or 'local' for an embedded one")
    add("--prefetch-bytes", type=whole, metavar="N", help="how far finished rows may run ahead of the slowest rank")
    add("--reader-resources", type=numbers, metavar="A=N,B=N", help="the Ray resources that each reader holds")


def run(arguments: argparse.Namespace) -> int:
    with contextlib.ExitStack() as held:
        signals = _Signals(held)
        resume = load_checkpoint(arguments.resume) if arguments.resume else None
        dataset = load_dataset(arguments.target)
        signals.idle = False
        cluster = attach(arguments.address)
        held.callback(cluster.release)
        names = ("name", "trainers", "readers", "epochs", "prefetch_bytes", "reader_resources", "allow_changes")
        options = {name: getattr(arguments, name) for name in names}
        feed = Feed(dataset, mode="ray", resume=resume, connect_timeout=None, **options)
        held.callback(feed.close)
        remark(f"serving {feed.name!r} to {counted(feed.trainers, 'trainer')} at {cluster.address}")
        link = link_to(feed)
        try:
            _join(link, signals)
        except FeedError as error:
            with contextlib.suppress(FeedError):
                link.call(Calls.parted, LAST_WORD_SECONDS).result()
            raise FeedError(str(error).partition("\nRay says")[0].partition("\n\n")[0]) from None
        # An embedded cluster ends with this process, and Ray would end a trainer that is still in it, saving its model.
        link.call(Calls.parted, None if cluster.embedded else PARTING_SECONDS).result()
        remark(
            f"{feed.name!r} has ended, after {counted(link.call(Calls.stats, False).result()['rows_delivered'], 'row')}"
        )
    return 0


class _Signals:
    """The first SIGTERM or SIGINT asks for a clean stop. The second ends the process, and the feed dies with it."""

    def __init__(self, held: contextlib.ExitStack[Any]):
        self.idle = True  # nothing has been started
        self.stop = False
        for number in (signal.SIGINT, signal.SIGTERM):
            held.callback(signal.signal, number, signal.signal(number, self._handle))

    def _handle(self, number: int, _: object) -> None:
        if self.stop:
            os._exit(128 + number)
        self.stop = True
        if self.idle:
            raise SystemExit(0)


def _join(link: Link, signals: _Signals) -> None:
    joined = link.call(Calls.join, None, True)
    while not signals.stop and not joined.done():
        wait([joined], _LOOK_SECONDS)
    if not joined.done():
        link.call(Calls.request_stop).result()
        remark("stopping; a second signal ends the feed at once")
        while not joined.done() and not link.call(Calls.finish_without_absent, PARTING_SECONDS).result():
            pass
    joined.result()
