"""The webdataset workload: tar files of samples with a label and about 12 KB that are not decoded."""

import io
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.digest import Batch
from benchmarks.sides import our_sides
from benchmarks.workload import Data, Epochs, Workload

BATCH = 64
BUFFER_ROWS = 1000


def write_shard(path: Path, ids: range) -> Batch:
    rng = np.random.default_rng(ids.start)
    samples = [{"__key__": f"{key:08}", "cls": key % 1000, "jpg": rng.bytes(rng.integers(8000, 16_000))} for key in ids]
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for sample in samples:
            for extension, content in ("cls", b"%d" % sample["cls"]), ("jpg", sample["jpg"]):
                member = tarfile.TarInfo(f"{sample['__key__']}.{extension}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return _checked_values(collate(samples))


def collate(samples: list[dict[str, Any]]) -> Batch:
    texts = {name: np.array([sample[name] for sample in samples], object) for name in ("__key__", "jpg")}
    return texts | {"cls": np.array([int(sample["cls"]) for sample in samples], np.int64)}


def _checked_values(batch: Batch) -> Batch:
    crcs = np.array([zlib.crc32(value) for value in batch["jpg"]], np.int64)
    return {"key": batch["__key__"].astype(np.int64), "cls": batch["cls"], "jpg": crcs}


def exact(data: Data, batch: Batch) -> Batch:
    return _checked_values(batch)


def pipeline(data: Data) -> Any:
    import raydata_feed as rf

    return rf.read_webdataset(data.shards).shuffle(seed=0).batch(BATCH)


def on_webdataset(data: Data) -> Epochs:
    import webdataset

    samples = webdataset.WebDataset(data.shards, shardshuffle=len(data.shards)).shuffle(BUFFER_ROWS)
    batches = samples.batched(BATCH, collation_fn=collate)
    while True:
        yield batches


SIDES = our_sides(pipeline) | {"webdataset": on_webdataset}
WEBDATASET = Workload("webdataset", 1, 16_000, write_shard, SIDES, ("webdataset",), exact=exact, suffix=".tar")
