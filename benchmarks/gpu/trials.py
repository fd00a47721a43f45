"""Every trial of a run, in order. Importing this module imports torch, and does not start CUDA."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks import crops
from benchmarks.gpu import checks, rates, sides
from benchmarks.gpu.process import NotRun, Result
from benchmarks.gpu.settings import Settings
from benchmarks.gpu.targets import FEEDS, Results, fastest_dali

OURS = {"GPU path": True, "CPU path": False}  # whether the GPU decodes
PEERS = {name: partial(sides.data_loader, crop) for name, crop in crops.PEERS.items()}
DALI = {f"DALI, {each[0]} threads, load {each[1]}": partial(sides.dali, *each) for each in sides.DALI_SETTINGS}


class Trial(NamedTuple):
    name: str  # it starts with its group
    run: Callable[[Settings], Result]
    allowance: float  # the seconds that are set aside for it


def trials(seconds: float, results: Results) -> Iterator[Trial]:
    """`results` is filled as they run."""
    check, rate, model = 9, 5 + 2 * seconds, 11 + 3 * seconds
    for name in FEEDS:
        yield Trial(f"checks: {name}", partial(checks.columns_stay_right, name), check)
    yield Trial("checks: ragged tokens", checks.ragged_stays_right, check)
    for name, on_gpu in OURS.items():
        yield Trial(f"checks: {name}", partial(checks.images_stay_right, on_gpu), check)
        yield Trial(f"checks: pixels of the {name}", partial(checks.same_pixels, on_gpu), check)
    yield Trial("checks: odd files", checks.odd_files, check)
    for name in FEEDS:
        yield Trial(f"feeds: {name}", partial(rates.feed, name, False), rate)
        yield Trial(f"feeds: {name} with device=", partial(rates.feed, name, True), rate)
    for name in "stacked clicks", "clicks":
        yield Trial(f"click-model: {name}", partial(rates.click_model, name), model)
    image_sides = {name: partial(sides.ours, on_gpu) for name, on_gpu in OURS.items()} | PEERS
    for name, side in (image_sides | DALI).items():
        yield Trial(f"images: {name}", partial(rates.images, side), rate)
    for name, side in image_sides.items():
        yield Trial(f"resnet: {name}", partial(rates.resnet, side), model)
    yield Trial("resnet: DALI at its fastest", partial(_resnet_on_dali, results), model)


def _resnet_on_dali(results: Results, settings: Settings) -> Result:
    if not (name := fastest_dali(results)):
        raise NotRun("no trial of images gave a rate for DALI")
    return rates.resnet(DALI[name], settings) | {"note": name}
