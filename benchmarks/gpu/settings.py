"""A run's sizes, its data and our pipelines."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import cifar, clicks, crops, folder, packing, tokens
from benchmarks.workload import Data, cores

WORKLOADS = {
    "clicks": replace(clicks.CLICKS, rows=1_600_000),
    "cifar": replace(cifar.CIFAR, rows=192_000),
    "tokens": replace(tokens.TOKENS, rows=200_000),
    "folder": replace(folder.FOLDER, rows=25_600),
}
SHARDS = 32
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGE_OPTIONS = crops.OPTIONS | {"layout": "chw", "mean": MEAN, "std": STD, "dtype": "float16"}


@dataclass(frozen=True)
class Settings:
    device: str
    cache: Path
    scale: float
    seconds: float

    def scaled(self, full: int, least: int) -> int:
        """A size that shrinks with the data, and does not grow with it."""
        return max(least, round(full * min(self.scale, 1)))

    @property
    def image_batch(self) -> int:
        return self.scaled(folder.BATCH, 2)

    def data(self, name: str, **options: Any) -> Data:
        workload = replace(WORKLOADS[name], name=f"gpu-{name}", shards=self.scaled(SHARDS, 2))
        return workload.data(self.cache, self.scale, **options)


def generate(settings: Settings) -> dict[str, int]:
    """Writes what the cache lacks, on all cores, and gives each workload's rows."""
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("fork")) as pool:
        return {name: settings.data(name, map=pool.map).rows for name in WORKLOADS}


def stacked_clicks(data: Data) -> Any:
    rows = clicks.source(data).stack(clicks.FLOATS, "dense").stack(list(clicks.CATEGORIES), "sparse")
    return rows.shuffle(seed=0).batch(clicks.BATCH)


def ragged_tokens(data: Data) -> Any:
    return tokens.source(data).shuffle(seed=0).batch(packing.BATCH)


COLUMNS = {  # each pipeline with its workload
    "clicks": (clicks.pipeline, "clicks"),
    "stacked clicks": (stacked_clicks, "clicks"),
    "cifar": (cifar.pipeline, "cifar"),
    "packed tokens": (packing.pipeline, "tokens"),
    "ragged tokens": (ragged_tokens, "tokens"),
}


def columns(settings: Settings, name: str) -> Any:
    pipeline, workload = COLUMNS[name]
    return pipeline(settings.data(workload))


def images(root: Path, batch: int, on_gpu: bool, **options: Any) -> Any:
    """Training crops, which readers decode or else the loader's device does."""
    import raydata_feed as rf

    options |= IMAGE_OPTIONS | ({"device": "cuda"} if on_gpu else {})
    return rf.read_images(root).shuffle(seed=0).decode_image("image", **options).batch(batch)
