"""The timed trials. Each gives rows a second and the cores that were busy meanwhile."""

import contextlib
import itertools
import time

import numpy as np
import psutil
import torch

import raydata_feed as rf
from benchmarks import crops
from benchmarks.digest import WrongRows, count_rows
from benchmarks.gpu import device, models, sides
from benchmarks.gpu.process import Result
from benchmarks.gpu.settings import Settings, columns
from benchmarks.gpu.sides import Side, Stream

WARM_UP = 0.5  # as a share of the timed seconds. It also uses up what was prefetched


def feed(name: str, to_device: bool, settings: Settings) -> Result:
    with sides.settled(columns(settings, name), settings.device if to_device else None, settings) as stream:
        return _timed(stream, settings.device if to_device else "cpu", settings.seconds)


def images(side: Side, settings: Settings) -> Result:
    """A side whose images are wrong has failed, though its figures are kept."""
    with side(settings) as stream:
        figures = _timed(stream, settings.device, settings.seconds)
        batch = next(stream.batches)
        image, paths = batch["image"], stream.paths(batch)
        try:
            if (image.dtype, image.device.type) != (torch.float16, settings.device):
                raise WrongRows(f"the images are {image.dtype} on {image.device}, not float16 on {settings.device}")
            crops.require_crops(np.uint8(sides.levels(image).round().clip(0, 255)), paths)
        except WrongRows as error:
            figures["failed"] = str(error)
        return figures


def click_model(name: str, settings: Settings) -> Result:
    dataset, step = columns(settings, name), models.click_model(settings)
    with rf.load(dataset, format="torch") as loader:
        batch = {name: column.to(settings.device, copy=True) for name, column in next(iter(loader)).items()}
    unfed = _timed(Stream(itertools.repeat(batch)), settings.device, settings.seconds / 2, step)
    with sides.settled(dataset, settings.device, settings) as stream:
        return _beside(unfed, _timed(stream, settings.device, settings.seconds, step))


def resnet(side: Side, settings: Settings) -> Result:
    rows, step = settings.image_batch, models.resnet18(settings)
    image = torch.randn(rows, 3, crops.SIZE, crops.SIZE, device=settings.device).half()
    batch = {"image": image, "label": torch.arange(rows, device=settings.device)}
    unfed = _timed(Stream(itertools.repeat(batch)), settings.device, settings.seconds / 2, step)
    with side(settings) as stream:
        return _beside(unfed, _timed(stream, settings.device, settings.seconds, step))


def _beside(unfed: Result, fed: Result) -> Result:
    return fed | {"unfed": unfed["rate"], "share": fed["rate"] / unfed["rate"]}


def _timed(stream: Stream, where: str, seconds: float, step: models.Step = lambda batch: None) -> Result:
    """Each span ends when the device has done all that it was given."""
    for span in 0, WARM_UP * seconds, seconds:  # the first batch has a span of its own, since it may take seconds
        cpu, start, rows = _cpu_seconds(), time.perf_counter(), 0
        for batch in stream.batches:
            step(batch)
            rows += count_rows(batch)
            if time.perf_counter() - start >= span:
                break
        device.wait(where)
        elapsed = time.perf_counter() - start
    cores = (_cpu_seconds() - cpu) / (time.perf_counter() - start)
    return {"rate": rows / elapsed, "cores": cores, "note": stream.note()}


def _cpu_seconds() -> float:
    """Of this process and all that it has started."""
    total, this = 0.0, psutil.Process()
    for process in this, *this.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total
