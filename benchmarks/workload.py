"""What a workload is, and the cache of its generated data."""

import itertools
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.digest import Batch, digest

BARE = "bare-loop"  # runs like a side, but is neither ours nor a peer


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Data:
    folder: Path

    @property
    def shards(self) -> list[str]:
        return sorted(str(path) for path in self.folder.glob("shard-*"))

    @property
    def digest(self) -> str:
        """Of the values that the shards were written from, so that it depends on no side's parser."""
        return (self.folder / "digest").read_text()

    @property
    def rows(self) -> int:
        return int(self.digest.split()[0])


Epochs = Generator[Iterable[Batch], None, None]
# Yields epochs without end. It imports its library when called, so that no side's process holds another's.
Side = Callable[[Data], Epochs]


@dataclass(frozen=True)
class Workload:
    name: str
    version: int  # raise it when `write_shard` changes, or cached data is used again
    rows: int
    write_shard: Callable[[Path, range], Batch]  # writes the rows with these ids, and returns their values
    sides: Mapping[str, Side] = field(default_factory=dict)
    fastest: tuple[str, ...] = ()  # the peers that --fastest runs
    bare: Callable[[Data], Iterator[int]] | None = None  # decodes the shards without end, and yields row counts
    exact: Callable[[Data, Batch], Batch] = lambda data, batch: batch  # what the digest covers; it checks the rest
    suffix: str = ""
    shards: int = 8
    model: Callable[[], Callable[[Batch], object]] | None = None  # makes the step that takes each timed batch

    def data(self, cache: Path, scale: float = 1.0, map: Callable[..., Iterator[Batch]] = map) -> Data:
        """The workload's shards, generated unless the cache has them. A folder appears only once it is complete.

        A pool's `map` writes several shards at once.
        """
        rows = max(self.shards, round(self.rows * scale))
        folder = cache / f"{self.name}-v{self.version}-{rows}"
        if not folder.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                draft = Path(scratch, "draft")
                draft.mkdir()
                paths = [draft / f"shard-{shard}{self.suffix}" for shard in range(self.shards)]
                edges = [rows * shard // self.shards for shard in range(self.shards + 1)]
                ids = [range(start, stop) for start, stop in itertools.pairwise(edges)]
                (draft / "digest").write_text(digest(map(self.write_shard, paths, ids)))
                draft.rename(folder)
        return Data(folder)
