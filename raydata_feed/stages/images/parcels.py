"""Images that readers leave for the loader to finish, so that bytes travel and a GPU can do the rest.

Each row's image is then one bytes value, a *parcel*, whose last byte says what comes before it:

- 1 or 2: its views, cropped, resized and flipped, as (views, height, width, channels) with that many bytes a value.
- 0: a JPEG that is known to be whole, and then a record of `GEOMETRY` that says how to make the views of it.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydata_feed.columns.buffers import allocate
from raydata_feed.stages.images.crops import Axis, Cut, Interpolation, Window, around
from raydata_feed.stages.images.finishing import Finish
from raydata_feed.stages.images.header import Encoded, Pixels

JPEG = 0
MOST_DEVICE_SIDE = 8192  # of a JPEG that is left to the GPU
MOST_DEVICE_PIXELS = 1 << 25

# For each view: the size of the JPEG, the first four fields of an `Axis` down and across, and the flip.
GEOMETRY = np.dtype([("size", "<i8", 2), ("axes", "<f8", (2, 4)), ("flip", "<i8")])
_PACKED_GEOMETRY = struct.Struct("<2q8dq")


@dataclass(frozen=True)
class LateImages:
    """What a loader knows of a column of parcels."""

    column: str
    size: tuple[int, int]
    views: int | None
    finish: Finish
    interpolation: Interpolation
    device: str | None  # that decodes, if one was asked for

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a finished row."""
        return (*([self.views] if self.views else []), *self.finish.shape(*self.size))

    @property
    def pixel_shape(self) -> tuple[int, ...]:
        return (self.views or 1, *self.size, self.finish.channels)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.finish.dtype.itemsize

    def pixels(self, parcel: memoryview) -> Pixels:
        """The views in a parcel that holds no JPEG."""
        return np.frombuffer(parcel[:-1], f"u{parcel[-1]}").reshape(self.pixel_shape)

    def jpeg(self, parcel: memoryview) -> tuple[memoryview, memoryview]:
        """The file and the records in a parcel that holds one."""
        end = len(parcel) - 1 - (self.views or 1) * GEOMETRY.itemsize
        return parcel[:end], parcel[end:-1]

    def finished(self, parcels: Sequence[memoryview]) -> NDArray[Any]:
        """What the readers would have made of these images."""
        result = allocate((len(parcels), self.views or 1, *self.finish.shape(*self.size)), self.finish.dtype)
        for parcel, row in zip(parcels, result, strict=True):
            for pixels, out in zip(self._views(parcel), row, strict=True):
                self.finish.write(pixels, out)
        return result.reshape(len(parcels), *self.shape)

    def _views(self, parcel: memoryview) -> list[Pixels]:
        from raydata_feed.stages.images.jpeg import decode_cut
        from raydata_feed.stages.images.pixels import mirrored
        from raydata_feed.stages.images.resizing import resized

        if parcel[-1] != JPEG:
            return list(self.pixels(parcel))
        file, records = self.jpeg(parcel)
        pixels, views = decode_cut(file), []
        for _, axes, flip in np.frombuffer(records, GEOMETRY).tolist():
            sized = zip(axes.tolist(), self.size, strict=True)
            window = Window(
                *(Axis(int(start), int(stop), at, length, size) for (start, stop, at, length), size in sized)
            )
            views.append(mirrored(resized(pixels, window, self.interpolation), flip))
        return views


def pixel_parcel(views: Sequence[Pixels]) -> bytes:
    return b"".join([*(np.ascontiguousarray(view).data for view in views), bytes([views[0].itemsize])])


def jpeg_parcel(image: Encoded, cuts: Sequence[Cut], interpolation: Interpolation) -> bytes | None:
    """None for an image that readers decode. That follows from the file alone, as a GPU gives other pixels."""
    from raydata_feed.stages.images.jpeg import Jpeg

    fits = max(image.height, image.width) <= MOST_DEVICE_SIDE and image.height * image.width <= MOST_DEVICE_PIXELS
    if not (isinstance(image, Jpeg) and image.orientation == 1 and fits):
        return None
    windows = [cut.window(interpolation) for cut in cuts]
    if (part := image.cut_out(around(windows))) is None:
        return None
    file, box = part
    records = (
        _PACKED_GEOMETRY.pack(box.height, box.width, *down[:4], *across[:4], cut.flip)
        for (down, across), cut in zip((window.within(box) for window in windows), cuts, strict=True)
    )
    return b"".join([file, *records, bytes([JPEG])])
