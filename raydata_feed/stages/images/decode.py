"""The stage that decodes a column of images, a column of masks, or one of each."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from raydata_feed import checks, hashing
from raydata_feed.columns.buffers import allocate, ragged, tensor, unsliced, wrap
from raydata_feed.columns.origin import Rows
from raydata_feed.stages.column_stage import ColumnStage, column_name
from raydata_feed.stages.images.crops import DRAWS, Cropping
from raydata_feed.stages.images.header import BadImage, Encoded, Pixels
from raydata_feed.stages.images.inputs import ImageFiles, encoded, may_hold_dicts
from raydata_feed.stages.images.masks import render_mask
from raydata_feed.stages.stage import Context

DTYPES = ("uint8", "uint16", "float16", "float32", "float64")
MASK_DTYPES = ("uint8", "uint16", "int16", "int32", "int64")
_LIBRARIES = ("cv2", "simplejpeg", "PIL", "imagecodecs")


class DecodeImage(ColumnStage):
    """Replaces each encoded image with an array of (height, width, channels), and each mask with (height, width)."""

    kind = "decode_image"
    slow = True

    def __init__(
        self,
        column: str | None,
        cropping: Cropping,
        flip: bool,
        channels: int,
        dtype: DTypeLike,
        seed: int | None,
        on_error: str,
        mask: str | None,
        mask_dtype: DTypeLike,
    ):
        if not isinstance(flip, bool):
            raise TypeError(f"flip is {flip!r}; it must be True, to mirror half of the images, or False")
        if checks.whole("channels", channels) not in (1, 3, 4):
            raise ValueError(f"channels is {channels}; it must be 1 (grey), 3 (RGB) or 4 (RGBA)")
        checks.on_error(on_error)
        if missing := [name for name in _LIBRARIES if not find_spec(name)]:
            raise ImportError(f"decode_image needs {', '.join(missing)}: pip install 'raydata-feed[images]'")
        if not isinstance(mask, str | None):
            raise TypeError(f"mask is {mask!r}; it must name the column of masks, as in decode_image(mask='label')")
        if column == mask:
            raise ValueError("decode_image takes a column of images, a column of masks as mask=, or one of each")
        self.column, self.mask = None if column is None else column_name(column), mask
        self.cropping, self.flip, self.on_error = cropping, flip, on_error
        self.channels, self.dtype = int(channels), _dtype("dtype", dtype, DTYPES)
        self.mask_dtype = _dtype("mask_dtype", mask_dtype, MASK_DTYPES)
        self._files = {name: ImageFiles(name) for name in (column, mask) if name is not None}
        if column is None and self.random:
            raise ValueError(
                f"a mask that is cropped or flipped at random would not match its image; decode both in one call, "
                f"as in decode_image('image', mask={mask!r})"
            )
        self.seed = None if seed is None else checks.whole("seed", seed)

    def arguments(self) -> dict[str, object]:
        masks = {} if self.mask is None else {"mask": self.mask, "mask_dtype": self.mask_dtype.name}
        return masks | {
            "column": self.column,
            "size": self.cropping.size,
            "crop": self.cropping.crop,
            "resize_shorter": self.cropping.shorter,
            "flip": self.flip,
            "channels": self.channels,
            "dtype": self.dtype.name,
            "seed": self.seed,
        }

    @property
    def random(self) -> bool:
        return self.flip or self.cropping.crop == "random"

    @property
    def own_seed(self) -> int | None:
        return self.seed

    def check(self, schema: pa.Schema) -> None:
        for name in self._files:
            if pa.types.is_large_string(type := self._type_of(schema, name)):
                raise ValueError(f"column {name!r} is text, not image bytes. If it holds paths, use load_files first")
            if not may_hold_dicts(type):
                self._check_bytes(schema, name)

    def transform(self, rows: Rows, context: Context) -> Rows:
        from raydata_feed.stages.images.pixels import finish, opened, render

        size = self.cropping.size
        if size:
            pixel_bytes = self.channels * self.dtype.itemsize if self.column is not None else 0
            pixel_bytes += self.mask_dtype.itemsize if self.mask is not None else 0
            context.meter.expect(rows.num_rows * size[0] * size[1] * pixel_bytes)
        data = {name: encoded(rows, files, context) for name, files in self._files.items()}
        whole = (
            allocate((rows.num_rows, *size, self.channels), self.dtype) if size and self.column is not None else None
        )
        kept = np.ones(rows.num_rows, np.bool_)
        images: list[Pixels] = []
        masks: list[Pixels] = []
        for index, draws in enumerate(self._draws(rows, context)):
            context.check_open()
            out = None if whole is None else whole[len(images)]
            flip, made = self.flip and draws[DRAWS] < 0.5, 0
            try:
                if (name := self.column) is not None:
                    image = opened(data[name][index])
                    pixels = render(image, self.cropping, draws, self.channels, out)
                    if self.on_error == "skip" and not (context.rules.reads_more or image.read_by_version_1):
                        raise BadImage("the release that began this run skipped such an image; a new run decodes it")
                if (name := self.mask) is not None:
                    mask = opened(data[name][index])
                    if self.column is not None:
                        _check_same_size(image, mask)
                    masks.append(render_mask(mask, self.cropping, draws, flip, self.mask_dtype))
                    made += masks[-1].nbytes
            except BadImage as fault:
                kept[index] = False
                cause = f"column {name!r}: {fault}"
                if self.on_error == "raise":
                    fix = "Replace the image, or pass on_error='skip' to decode_image"
                    raise context.error(rows, index, f"{cause}. {fix}") from None
                context.report.skip(context.error(rows, index, cause))
                context.meter.add(0)
                continue
            if self.column is not None:
                images.append(np.empty(pixels.shape, self.dtype) if out is None else out)
                finish(pixels, flip, images[-1])
                made += images[-1].nbytes
            context.meter.add(made)
        rows = rows if kept.all() else unsliced(rows).filter(wrap(kept))
        if self.column is not None:
            column = _ragged(images, self.dtype, self.channels) if whole is None else _tensor(whole[: len(images)])
            rows = rows.set_column(rows.schema.names.index(self.column), self.column, column)
        if self.mask is not None:
            dtype = self.mask_dtype
            column = _tensor(np.array(masks, dtype).reshape(-1, *size)) if size else _ragged(masks, dtype)
            rows = rows.set_column(rows.schema.names.index(self.mask), self.mask, column)
        return rows

    def _draws(self, rows: Rows, context: Context) -> list[list[float]]:
        """For each row, numbers in [0, 1): those of the crop, then one for the flip."""
        if not self.random:
            return [[]] * rows.num_rows
        keys = np.repeat(context.row_keys(rows), DRAWS + 1)
        words = hashing.scramble(0, keys, np.arange(len(keys)) % (DRAWS + 1))
        draws: list[list[float]] = ((words >> np.uint64(32)) / 2.0**32).reshape(rows.num_rows, -1).tolist()
        return draws


def _dtype(argument: str, dtype: DTypeLike, allowed: tuple[str, ...]) -> np.dtype[Any]:
    if not any(np.dtype(name) == dtype for name in allowed if dtype is not None):
        raise ValueError(f"{argument} is {dtype!r}; it must be one of {', '.join(allowed)}")
    return np.dtype(dtype)


def _check_same_size(image: Encoded, mask: Encoded) -> None:
    if image.upright_size != mask.upright_size:
        mask_size, image_size = ("{1}x{0}".format(*each.upright_size) for each in (mask, image))
        raise BadImage(f"the mask has {mask_size} pixels, but its image has {image_size} when upright")


def _tensor(images: Pixels) -> pa.Array:
    return tensor(wrap(images.reshape(-1)), images.shape)


def _ragged(images: list[Pixels], dtype: np.dtype[Any], channels: int | None = None) -> pa.Array:
    heights, widths = (np.array([image.shape[axis] for image in images], np.int64) for axis in (0, 1))
    values = np.concatenate([np.empty(0, dtype), *(image.reshape(-1) for image in images)])
    pixels = _tensor(values.reshape(-1, channels)) if channels else wrap(values)
    return ragged(heights, ragged(np.repeat(widths, heights), pixels))
