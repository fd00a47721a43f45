"""The stage that decodes a column of JPEG and PNG bytes."""

from __future__ import annotations

from importlib.util import find_spec

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from raydata_feed import checks, hashing
from raydata_feed.columns.buffers import allocate, is_bytes, offsets_of, ragged, tensor, unsliced, validity, wrap
from raydata_feed.columns.origin import Rows
from raydata_feed.stages.column_stage import ColumnStage, column_name
from raydata_feed.stages.images.crops import DRAWS, Cropping
from raydata_feed.stages.images.header import BadImage, Pixels
from raydata_feed.stages.stage import Context

DTYPES = ("uint8", "uint16", "float16", "float32", "float64")


class DecodeImage(ColumnStage):
    """Replaces each encoded image with an array of (height, width, channels)."""

    kind = "decode_image"
    slow = True

    def __init__(
        self,
        column: str,
        cropping: Cropping,
        flip: bool,
        channels: int,
        dtype: DTypeLike,
        seed: int | None,
        on_error: str,
    ):
        if not isinstance(flip, bool):
            raise TypeError(f"flip is {flip!r}; it must be True, to mirror half of the images, or False")
        if checks.whole("channels", channels) not in (1, 3, 4):
            raise ValueError(f"channels is {channels}; it must be 1 (grey), 3 (RGB) or 4 (RGBA)")
        if not any(np.dtype(name) == dtype for name in DTYPES if dtype is not None):
            raise ValueError(f"dtype is {dtype!r}; it must be one of {', '.join(DTYPES)}")
        checks.on_error(on_error)
        if not (find_spec("cv2") and find_spec("simplejpeg")):
            raise ImportError("decode_image needs OpenCV and simplejpeg: pip install 'raydata-feed[images]'")
        self.column, self.cropping, self.flip, self.on_error = column_name(column), cropping, flip, on_error
        self.channels, self.dtype = int(channels), np.dtype(dtype)
        self.seed = None if seed is None else checks.whole("seed", seed)

    def arguments(self) -> dict[str, object]:
        return {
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
        if pa.types.is_large_string(self._type_of(schema, self.column)):
            raise ValueError(
                f"column {self.column!r} is text, not image bytes. If it holds paths, use load_files first"
            )
        self._check_bytes(schema, self.column)

    def transform(self, rows: Rows, context: Context) -> Rows:
        from raydata_feed.stages.images.pixels import finish, render

        size = self.cropping.size
        if size:
            context.meter.expect(rows.num_rows * size[0] * size[1] * self.channels * self.dtype.itemsize)
        whole = allocate((rows.num_rows, *size, self.channels), self.dtype) if size else None
        kept = np.ones(rows.num_rows, np.bool_)
        images: list[Pixels] = []
        for index, (data, draws) in enumerate(zip(self._encoded(rows), self._draws(rows, context), strict=True)):
            context.check_open()
            out = None if whole is None else whole[len(images)]
            try:
                pixels = render(data, self.cropping, draws, self.channels, out)
            except BadImage as fault:
                kept[index] = False
                cause = f"column {self.column!r}: {fault}"
                if self.on_error == "raise":
                    fix = "Replace the image, or pass on_error='skip' to decode_image"
                    raise context.error(rows, index, f"{cause}. {fix}") from None
                context.report.skip(context.error(rows, index, cause))
                context.meter.add(0)
                continue
            images.append(np.empty(pixels.shape, self.dtype) if out is None else out)
            finish(pixels, self.flip and draws[DRAWS] < 0.5, images[-1])
            context.meter.add(images[-1].nbytes)
        if whole is None:
            column = self._ragged(images)
        else:
            column = tensor(wrap(whole[: len(images)].reshape(-1)), (len(images), *whole.shape[1:]))
        rows = rows if kept.all() else unsliced(rows).filter(wrap(kept))
        return rows.set_column(rows.schema.names.index(self.column), self.column, column)

    def _encoded(self, rows: Rows) -> list[memoryview]:
        """Each row's bytes, which are empty where the value is missing."""
        column = rows.column(self.column)
        column = column if is_bytes(column.type) else column.cast(pa.large_binary())
        data, offsets, valid = memoryview(column.buffers()[2] or b"").cast("B"), offsets_of(column), validity(column)
        stops = offsets[1:] if valid is None else np.where(valid, offsets[1:], 0)
        return [data[start:stop] for start, stop in zip(offsets[:-1].tolist(), stops.tolist(), strict=True)]

    def _draws(self, rows: Rows, context: Context) -> list[list[float]]:
        """For each row, numbers in [0, 1): those of the crop, then one for the flip."""
        if not self.random:
            return [[]] * rows.num_rows
        keys = np.repeat(context.row_keys(rows), DRAWS + 1)
        words = hashing.scramble(0, keys, np.arange(len(keys)) % (DRAWS + 1))
        draws: list[list[float]] = ((words >> np.uint64(32)) / 2.0**32).reshape(rows.num_rows, -1).tolist()
        return draws

    def _ragged(self, images: list[Pixels]) -> pa.Array:
        heights, widths = (np.array([image.shape[axis] for image in images], np.int64) for axis in (0, 1))
        values = np.concatenate([np.empty(0, self.dtype), *(image.reshape(-1) for image in images)])
        pixels = tensor(wrap(values), (len(values) // self.channels, self.channels))
        return ragged(heights, ragged(np.repeat(widths, heights), pixels))
