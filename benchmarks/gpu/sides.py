"""Endless batches on the device, from us, DataLoader and DALI. Images are normalised float16, channels first."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import raydata_feed as rf
from benchmarks import crops, folder, png
from benchmarks.gpu.process import NotRun
from benchmarks.gpu.settings import MEAN, STD, Settings, images

SETTLE = 2  # the longest wait for reader processes, as a multiple of the timed seconds
DALI_SETTINGS = (2, 1.0), (4, 1.0), (8, 1.0), (8, 0.9), (16, 0.65)  # threads, and the JPEG engines' share of a batch

Batch = dict[str, Any]


class Stream(NamedTuple):
    batches: Iterator[Batch]
    paths: Callable[[Batch], list[Path]] | None = None  # of a batch's images, for the check
    note: Callable[[], str] = str


Side = Callable[[Settings], contextlib.AbstractContextManager[Stream]]


@contextlib.contextmanager
def settled(dataset: Any, device: str | None, settings: Settings) -> Iterator[Stream]:
    """A local feed with default settings, once its readers are in processes, as they are in a long job."""
    with rf.load(dataset, format="torch", device=device) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        next(batches)
        deadline = time.monotonic() + SETTLE * settings.seconds
        while time.monotonic() < deadline and loader.stats()["readers_in"] == "threads":
            next_look = min(time.monotonic() + 0.1, deadline)
            while time.monotonic() < next_look:
                next(batches)
        yield Stream(batches, note=lambda: f"readers in {loader.stats()['readers_in']}")


@contextlib.contextmanager
def ours(on_gpu: bool, settings: Settings) -> Iterator[Stream]:
    root = settings.data("folder").folder
    with settled(images(root, settings.image_batch, on_gpu), settings.device, settings) as stream:
        yield stream._replace(paths=lambda batch: [root / path for path in batch["path"]])


@contextlib.contextmanager
def data_loader(crop: crops.Crop, settings: Settings) -> Iterator[Stream]:
    """Bytes travel through pinned memory, and the device normalises them. No epoch ends, so no worker ever waits."""
    files = png.labelled_paths(settings.data("folder"))
    sampler = torch.utils.data.RandomSampler(files, num_samples=1 << 40)
    loader = folder.data_loader(
        crop, files, settings.image_batch, sampler=sampler, pin_memory=settings.device == "cuda"
    )
    mean, std = (each.to(settings.device, torch.float16) for each in _mean_and_std())

    def moved(pixels: torch.Tensor, labels: np.ndarray, paths: np.ndarray) -> Batch:
        image = pixels.to(settings.device, non_blocking=True).permute(0, 3, 1, 2).half().sub_(mean).div_(std)
        return {"image": image, "label": torch.from_numpy(labels).to(settings.device, non_blocking=True), "path": paths}

    yield Stream(itertools.starmap(moved, loader), lambda batch: [Path(path) for path in batch["path"]])


@contextlib.contextmanager
def dali(threads: int, engines_share: float, settings: Settings) -> Iterator[Stream]:
    """DALI's usual ImageNet pipeline. It is given each file's number as its label, so that its crops can be checked."""
    try:
        from nvidia.dali import fn, pipeline_def, types
        from nvidia.dali.plugin.pytorch import DALIGenericIterator
    except ModuleNotFoundError as error:
        raise NotRun(f"{error}; pip install '.[bench-gpu]'") from error
    paths, gpu = [path for path, _ in png.labelled_paths(settings.data("folder"))], settings.device == "cuda"

    @pipeline_def(batch_size=settings.image_batch, num_threads=threads, device_id=0 if gpu else None, seed=1)
    def pipeline() -> Any:
        jpegs, numbers = fn.readers.file(files=paths, labels=list(range(len(paths))), random_shuffle=True)
        crop = fn.decoders.image_random_crop(
            jpegs,
            device="mixed" if gpu else "cpu",
            hw_decoder_load=engines_share,
            preallocate_height_hint=crops.HEIGHT,
            preallocate_width_hint=crops.WIDTH,
        )
        image = fn.crop_mirror_normalize(
            fn.resize(crop, resize_x=crops.SIZE, resize_y=crops.SIZE),
            mirror=fn.random.coin_flip(),
            mean=[255 * each for each in MEAN],
            std=[255 * each for each in STD],
            output_layout="CHW",
            dtype=types.FLOAT16,
        )
        return image, numbers.gpu() if gpu else numbers

    batches = (batch for [batch] in DALIGenericIterator([pipeline()], ["image", "label"]))
    yield Stream(batches, lambda batch: [Path(paths[number]) for number in batch["label"].flatten().tolist()])


def levels(image: torch.Tensor) -> np.ndarray:
    """A batch of normalised images as levels from 0 to 255, channels last."""
    mean, std = _mean_and_std()
    return (image.cpu().float() * std + mean).permute(0, 2, 3, 1).contiguous().numpy()


def _mean_and_std() -> list[torch.Tensor]:
    return [255 * torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD)]
