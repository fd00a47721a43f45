"""Named caches, as the user's process sees them: their fingerprints, and `clear_cache`."""

from __future__ import annotations

import os
from dataclasses import replace

from raydata_feed.api.fingerprinting.packages import own_code
from raydata_feed.api.fingerprinting.values import Fingerprinter
from raydata_feed.errors import FeedError
from raydata_feed.formats.source import Source
from raydata_feed.plan.program import Work
from raydata_feed.reader.named_cache import folders
from raydata_feed.stages.order import Cache, Fingerprint, cache_folder, check_cache_name
from raydata_feed.stages.slices import Slice
from raydata_feed.stages.stage import Stage
from raydata_feed.storage.listing import Path


def clear_cache(name: str | None = None, *, folder: Path | None = None) -> int:
    """Removes a named cache from this machine, or without a name all those in the folder. Returns the bytes freed.

    A job that is using one goes on, and makes the rows again.
    """
    root = cache_folder(folder) or folders.default_folder()
    if name is not None:
        check_cache_name(name)
    names = [name] if name else os.listdir(root) if os.path.isdir(root) else []
    return sum(folders.remove(os.path.join(root, each)) for each in names)


def with_fingerprints(work: Work) -> Work:
    """Takes them as a feed starts, since a function's globals and the files may have changed since it was written."""
    caches = {chain.source: chain.cache for chain in work.chains if chain.cache and chain.cache.name}
    for source, cache in caches.items():
        caches[source] = replace(cache, fingerprint=_fingerprint(work.sources[source], cache, work.step_rows))
    chains = (replace(each, cache=caches.get(each.source, each.cache)) if each.cache else each for each in work.chains)
    return replace(work, chains=tuple(chains))


def _fingerprint(source: Source, cache: Cache, step_rows: int) -> Fingerprint:
    found = Fingerprinter(follows_code=cache.version is None)
    by_step = any(isinstance(stage, Slice) and stage.by_step for stage in cache.before)
    found.add((own_code(), cache.version, step_rows * by_step))
    parts: list[Source | Stage] = [source, *cache.before]
    for part in parts:
        try:
            found.add(part)
        except FeedError:
            raise
        except Exception as error:  # an object's own way of being pickled may raise anything
            label = getattr(part, "label", part.kind)
            raise ValueError(
                f"the cache {cache.name!r} could go stale, as it cannot tell whether {label} has changed: {error}. "
                "Give it a version=, and change that whenever the rows would change"
            ) from error
    return found.finished()
