"""The trials that check values on the device. Each raises `WrongRows`, or says what it found to be right."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import raydata_feed as rf
from benchmarks import crops
from benchmarks.digest import WrongRows
from benchmarks.gpu import device, sides
from benchmarks.gpu.process import Result
from benchmarks.gpu.settings import Settings, columns, images
from benchmarks.gpu.sides import Batch

COLUMN_STEPS, IMAGE_STEPS, IMAGE_BATCH = 400, 40, 32  # about 100 MB or more of each, so that buffers are reused
LAG_SECONDS, LAGS = 0.3, 4  # how long the stream is held up, and how often in a pass
CAPTURE_SECONDS, CAPTURES = 0.005, 100  # how long a graph's capture stays open, and how often at most
COMPARED_STEPS = 4
PIXEL_TOLERANCE = 4  # the largest difference between the two paths, in levels of 255


class Seen(NamedTuple):
    """A batch as the trainer saw it."""

    layout: list[Any]  # each tensor's name, dtype and shape, and all other values
    octets: torch.Tensor


def columns_stay_right(name: str, settings: Settings) -> Result:
    return _stays_right(columns(settings, name), settings.scaled(COLUMN_STEPS, 4), None, settings)


def ragged_stays_right(settings: Settings) -> Result:
    """Its shapes vary, so no graph could take it."""
    dataset = columns(settings, "ragged tokens")
    return _stays_right(dataset, settings.scaled(COLUMN_STEPS, 4), None, settings, graph=False)


def images_stay_right(on_gpu: bool, settings: Settings) -> Result:
    """The device has a part in making these pixels, so they are compared with those of a trainer that waits for it."""
    dataset = images(settings.data("folder").folder, settings.scaled(IMAGE_BATCH, 2), on_gpu)
    return _stays_right(dataset, settings.scaled(IMAGE_STEPS, 4), settings.device, settings)


def _stays_right(dataset: Any, steps: int, reference: str | None, settings: Settings, graph: bool = True) -> Result:
    """`reference` is the device of the batches that the others must equal."""
    trainers = {"while the stream lags": _lagging, "when kept": _keeping} | ({"in a graph": _graphed} if graph else {})
    with rf.load(dataset, format="torch", device=reference) as loader:
        seen = (_seen(*_parts(batch, reference or "cpu")) for batch in loader.steps(steps))
        expected = [Seen(layout, octets.cpu()) for layout, octets in seen]
    for when, trainer in trainers.items():
        with rf.load(dataset, format="torch", device=settings.device) as loader:
            seen = list(trainer(loader.steps(steps), steps, settings.device))
        for step, (ours, theirs) in enumerate(zip(seen, expected, strict=True)):
            if ours.layout != theirs.layout or not torch.equal(ours.octets.cpu(), theirs.octets):
                raise WrongRows(f"batch {step} is wrong {when}")
    return {"note": f"{steps} batches are right {', '.join(trainers)}"}


def _lagging(batches: Iterator[Batch], steps: int, where: str) -> Iterator[Seen]:
    """Drops each batch long before the device reads it."""
    for step, batch in enumerate(batches):
        if step % (steps // LAGS) == 0:
            device.delay(where, LAG_SECONDS)
        yield _seen(*_parts(batch, where))


def _keeping(batches: Iterator[Batch], steps: int, where: str) -> Iterator[Seen]:
    return (_seen(*_parts(batch, where)) for batch in list(batches))


def _graphed(batches: Iterator[Batch], steps: int, where: str) -> Iterator[Seen]:
    """Copies each batch into a graph's inputs. At first it captures anew at each step, so that a capture meets the
    feed at work. Then it replays, while the stream lags. A batch of other shapes needs a new graph too."""
    inputs: list[torch.Tensor] = []
    captures = min(CAPTURES, steps // 2)
    for step, batch in enumerate(batches):
        layout, tensors = _parts(batch, where)
        if step < captures or [each.shape for each in inputs] != [each.shape for each in tensors]:
            inputs = [each.new_empty(each.shape) for each in tensors]
            replay = device.captured(where, lambda inputs=inputs: _joined(inputs), CAPTURE_SECONDS)
        if step == captures:
            device.delay(where, LAG_SECONDS)
        for static, tensor in zip(inputs, tensors, strict=True):
            static.copy_(tensor)
        yield Seen(layout, replay())


def _parts(batch: Batch, where: str) -> tuple[list[Any], list[torch.Tensor]]:
    layout, tensors = [], []
    for name, column in batch.items():
        for value in column if isinstance(column, list) else [column]:
            if not isinstance(value, torch.Tensor):
                layout.append((name, value))
            elif value.device.type == where:
                layout.append((name, value.dtype, value.shape))
                tensors.append(value)
            else:
                raise WrongRows(f"column {name!r} is on {value.device}, but must be on {where}")
    return layout, tensors


def _seen(layout: list[Any], tensors: list[torch.Tensor]) -> Seen:
    return Seen(layout, _joined(tensors))


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A copy by one kernel, since a stream can fall only about a thousand kernels behind."""
    return torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors])


def same_pixels(on_gpu: bool, settings: Settings) -> Result:
    """Either path's images on the device, beside the CPU path's with no device."""
    root, steps = settings.data("folder").folder, settings.scaled(COMPARED_STEPS, 2)
    runs = []
    for decodes, where in (False, None), (on_gpu, settings.device):
        with rf.load(images(root, settings.image_batch, decodes), format="torch", device=where) as loader:
            runs.append(list(loader.steps(steps)))
    return _compared(*runs, PIXEL_TOLERANCE if on_gpu else 0)


def odd_files(settings: Settings) -> Result:
    """The same on files that a GPU's JPEG engines refuse, and on one cut in half, which they take without an error."""
    with tempfile.TemporaryDirectory() as scratch:
        _write_odd_files(Path(scratch, "class"))
        runs = []
        for on_gpu in False, True:
            options = {"format": "torch", "device": settings.device if on_gpu else None, "epochs": 1}
            with rf.load(images(Path(scratch), 4, on_gpu, on_error="skip"), **options) as loader:
                runs.append(list(loader))
                skipped = loader.stats()["rows_skipped"]
            if skipped != 1 or any("half" in path for batch in runs[-1] for path in batch["path"]):
                raise WrongRows(f"{skipped} rows were skipped, but the one JPEG that is cut in half must be")
        try:
            with rf.load(images(Path(scratch), 4, on_gpu=True), **options) as loader:
                list(loader)
        except rf.DataError:
            compared = _compared(*runs, PIXEL_TOLERANCE)
            return compared | {"note": f"a JPEG cut in half is a counted skip or an error; {compared['note']}"}
    raise WrongRows('a JPEG cut in half gave no error without on_error="skip"')


def _write_odd_files(folder: Path) -> None:
    from PIL import Image

    folder.mkdir()
    [jpeg] = crops.jpegs(range(1))
    (folder / "whole.jpg").write_bytes(jpeg)
    (folder / "half.jpg").write_bytes(jpeg[: len(jpeg) // 2])
    with Image.open(folder / "whole.jpg") as image:
        image.save(folder / "progressive.jpg", progressive=True)
        image.save(folder / "full-colour.jpg", subsampling="4:4:4")
        image.convert("CMYK").save(folder / "cmyk.jpg")
        image.convert("L").save(folder / "grey.jpg")
        image.resize((37, 61)).save(folder / "small.jpg")
        image.resize((1501, 1125)).save(folder / "large.jpg")
        image.save(folder / "lossless.png", compress_level=1)


def _compared(on_cpu: list[Batch], on_gpu: list[Batch], tolerance: int) -> Result:
    rows = [[(batch["path"], batch["label"].tolist()) for batch in batches] for batches in (on_cpu, on_gpu)]
    if rows[0] != rows[1]:
        raise WrongRows("the rows on the device are not the CPU path's, or are in another order")
    expected, ours = (np.concatenate([sides.levels(each["image"]) for each in batches]) for batches in (on_cpu, on_gpu))
    differences = np.abs(ours - expected)
    largest, mean = float(differences.max()), float(differences.mean())
    found = f"{len(ours)} rows are the CPU path's, and pixels differ by at most {largest:.2f} levels, mean {mean:.3f}"
    figures = {"largest": largest, "mean": mean}
    if largest < tolerance + 0.5:  # float16 rounds by up to an eighth of a level
        return figures | {"note": found}
    worst = [path for paths, _ in rows[0] for path in paths][differences.max(axis=(1, 2, 3)).argmax()]
    return figures | {"note": found, "failed": f"{found}. The limit is {tolerance}, and the worst is {worst}"}
