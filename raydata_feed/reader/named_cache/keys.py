"""The key of a named cache's variant: its fingerprint, and what only a reader can add to that."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from raydata_feed.errors import FeedError
from raydata_feed.formats.source import Proof
from raydata_feed.plan.program import Work
from raydata_feed.plan.sizes import Survey
from raydata_feed.storage.base import PASSED_OVER, stamp

MOST_FILES = 200_000  # in a folder that a stage names


class NamedFiles:
    """The files that the stages before named caches may read. It is made before the survey runs them."""

    def __init__(self, work: Work):
        self._stamps: dict[int, dict[str, object]] = {}  # by source and file
        for chain in work.chains:
            if chain.cache and chain.cache.fingerprint and chain.source not in self._stamps:
                files = [file for path in chain.cache.fingerprint.paths for file in _files(path)]
                self._stamps[chain.source] = {file: stamp(file) for file in files}

    def digests(self, made: Mapping[int, Sequence[str]]) -> dict[int, str]:
        """By source. A file that has changed meanwhile is one that the stages write, such as a log, and is left out."""
        return {
            source: _digest(made.get(source), [pair for pair in sorted(stamps.items()) if stamp(pair[0]) == pair[1]])
            for source, stamps in self._stamps.items()
        }


def key_of(work: Work, survey: Survey, source: int) -> tuple[str, int]:
    """The key of a source's variant, and the number of its first chain.

    An entry is what one block or call gave, so the key has all that cuts them. No seed, reader or batch size does.
    """
    sizes, layout = survey.plan_sizes, survey.plan_sizes.layouts[source]
    chains = {number: chain for number, chain in enumerate(work.chains) if chain.source == source and chain.cache}
    calls = [
        (
            sizes.chain_rows[number] if chain.stages else 0,
            all(stage.row_by_row for stage in chain.stages),
            [str(schema) for schema in survey.schemas[number][: chain.cached]],
        )
        for number, chain in chains.items()
    ]
    # An entry may rest on a guessed boundary, and the windows decide whether a feed checks those.
    guessed = work.sources[source].proof in (Proof.CONFIRM, Proof.TRUST)
    cuts = layout if guessed else (layout.block, layout.segment, layout.marks)
    cache = chains[min(chains)].cache
    assert cache and cache.fingerprint
    return _digest(cache.fingerprint.digest, survey.cache_digests[source], sizes.rules, cuts, calls), min(chains)


def _files(path: str) -> list[str]:
    path = os.path.expanduser(path)
    if not os.path.isdir(path):
        return [os.path.abspath(path)] if os.path.isfile(path) else []
    files = list(islice(_below(os.path.abspath(path), set()), MOST_FILES + 1))
    if len(files) > MOST_FILES:
        raise FeedError(
            f"a stage before cache(name=...) names the folder {path!r}, whose more than {MOST_FILES:,} files are too "
            "many to check for changes. Give the cache a version=, and change that whenever they or your code change"
        )
    return files


def _below(folder: str, seen: set[str]) -> Iterator[str]:
    """`seen` stops a link that leads back up."""
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    with suppress(OSError):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if PASSED_OVER.fullmatch(entry.name):
                continue
            if entry.is_dir():
                yield from _below(entry.path, seen)
            elif entry.is_file():
                yield entry.path


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()
