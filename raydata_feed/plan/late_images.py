"""Which images the readers leave for the loader to finish, or for its GPU to decode."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from raydata_feed.plan.pipeline import Pipeline
from raydata_feed.stages.images.decode import DecodeImage
from raydata_feed.stages.images.parcels import LateImages
from raydata_feed.stages.stage import RowStage, Stage


def late_stages(pipeline: Pipeline) -> dict[int, tuple[Stage, LateImages]]:
    """By the `id` of each stage whose images nothing needs before the loader, the readers' part and the loader's.

    That follows from the pipeline alone, so it is the same for every rank and format. Raises ValueError if a stage
    needs images that a GPU is to decode.
    """
    stages, after = pipeline.row_stages, pipeline.planned[len(pipeline.row_stages) :]
    if not after:
        return {}  # rows that come one by one are decoded by the readers
    late: dict[int, tuple[Stage, LateImages]] = {}
    for index, stage in enumerate(stages):
        if isinstance(stage, DecodeImage) and (images := stage.late_images):
            needing = next((later for later in stages[index + 1 :] if not later.passes_on(images.column)), None)
            if needing is not None and images.device:
                raise ValueError(
                    f"decode_image(device={images.device!r}) makes its pixels in the trainer, so {needing.kind} cannot "
                    f"follow it here. Put {needing.kind} before decode_image"
                )
            if needing is None and (images.device or not any(later.takes_batches for later in after)):
                late[id(stage)] = stage.leaving_parcels(images.row_bytes if _sees_calls(stages[:index]) else 0), images
    inner = [stage for part in list(pipeline.parts())[1:] for stage in part.stages]
    inner += [each for stage in stages for each in stage.inner]
    for stage in _all(inner):
        if isinstance(stage, DecodeImage) and stage.device:
            raise ValueError(
                f"decode_image(device={stage.device!r}) makes its pixels in the trainer, so it cannot come before mix, "
                "concat or zip. Combine the sources first, and then decode"
            )
    return late


def _sees_calls(before: Sequence[Stage]) -> bool:
    """Whether a stage that may share the decoder's calls gives other rows if those are cut elsewhere."""
    since_shuffle = takewhile(lambda stage: not stage.shuffles, reversed(before))
    return any(isinstance(stage, RowStage) and not (stage.row_by_row or stage.slices) for stage in since_shuffle)


def _all(stages: Iterable[Stage]) -> Iterator[Stage]:
    for stage in stages:
        yield stage
        yield from _all(stage.inner)
