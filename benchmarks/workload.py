"""What a workload is, and the cache of its generated data."""

import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.digest import Batch, digest

SHARDS = 8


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
    sides: Mapping[str, Side]

    def data(self, cache: Path, scale: float = 1.0) -> Data:
        """The workload's shards, generated unless the cache has them. A folder appears only once it is complete."""
        rows = max(SHARDS, round(self.rows * scale))
        folder = cache / f"{self.name}-v{self.version}-{rows}"
        if not folder.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                draft = Path(scratch, "draft")
                draft.mkdir()
                (draft / "digest").write_text(digest(self._write(draft, rows)))
                draft.rename(folder)
        return Data(folder)

    def _write(self, folder: Path, rows: int) -> Iterator[Batch]:
        for shard in range(SHARDS):
            ids = range(rows * shard // SHARDS, rows * (shard + 1) // SHARDS)
            yield self.write_shard(folder / f"shard-{shard}", ids)
