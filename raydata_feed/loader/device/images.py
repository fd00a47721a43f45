"""Makes a batch's parcels into images on the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from raydata_feed.loader.device.resizing import Resize
from raydata_feed.loader.device.streams import Stream
from raydata_feed.loader.device.transfer import Cargo
from raydata_feed.stages.images.parcels import GEOMETRY, JPEG, LateImages
from raydata_feed.storage.extras import needs_extra

GROUP_PIXELS = 1 << 25  # that are decoded and resized at once, as if all images were as large as the largest


class ImageMaker:
    """What the batches of one column share."""

    def __init__(self, images: LateImages, stream: Stream):
        self.images, self.device = images, stream.device
        self.dtype = getattr(torch, images.finish.dtype.name)
        terms = (torch.tensor(each, device=stream.device) for each in images.finish.terms(255))
        self._divisor, self._shift = (each[:, None, None] for each in terms)
        if images.device:
            if not (find_spec("nvidia") and find_spec("nvidia.nvimgcodec")):
                extra = f"cuda{(torch.version.cuda or '12').partition('.')[0]}"
                raise ImportError(needs_extra("Decoding images on a GPU", extra))
            from raydata_feed.loader.device.decoder import Decoder

            self.decoder = Decoder(stream)

    def finished(self, pixels: torch.Tensor) -> torch.Tensor:
        """As `Finish.write`, for uint8 of (rows, views, channels, height, width)."""
        finish = self.images.finish
        result = pixels.new_empty((*pixels.shape[:2], *finish.shape(*self.images.size)), dtype=self.dtype)
        out = result if finish.layout == "chw" else result.movedim(4, 2)
        if self.dtype.is_floating_point:
            torch.sub(pixels / self._divisor, self._shift, out=out)
        else:
            out.copy_(pixels)
        return result.view(len(result), *self.images.shape)


class _Rows(NamedTuple):
    places: Cargo  # in the batch
    values: Cargo


class _Group(NamedTuple):
    places: Cargo
    files: list[memoryview]
    resizes: list[Resize]  # one for each view


class ImageJob:
    """One batch of one column. It is planned before the transfer, which must carry its cargo."""

    def __init__(self, maker: ImageMaker, parcels: Sequence[memoryview]):
        self._maker, self._count = maker, len(parcels)
        images, kinds = maker.images, np.array([parcel[-1] for parcel in parcels])
        jpegs, narrow, wide = (np.flatnonzero(kinds == kind) for kind in (JPEG, 1, 2))
        self._pixels = self._done = None
        if len(narrow):
            self._pixels = _Rows(Cargo([narrow]), Cargo([images.pixels(parcels[row])[None] for row in narrow.tolist()]))
        if len(wide):  # 16-bit images are few, and torch does little with their dtype
            self._done = _Rows(Cargo([wide]), Cargo([images.finished([parcels[row] for row in wide.tolist()])]))
        self._groups = list(_groups(jpegs, parcels, images))
        self.cargo = [*(self._pixels or ()), *(self._done or ())]
        for group in self._groups:
            self.cargo += [group.places, *(cargo for resize in group.resizes for cargo in resize.cargo)]

    def finished(self) -> torch.Tensor:
        result = self._maker.finished(self._gathered())
        if self._done:
            result.index_copy_(0, self._done.places.tensor, self._done.values.tensor)
        return result

    def _gathered(self) -> torch.Tensor:
        if self._pixels and len(self._pixels.places.tensor) == self._count:
            return self._pixels.values.tensor.movedim(4, 2)
        views, height, width, channels = self._maker.images.pixel_shape
        pixels = torch.empty(
            (self._count, views, channels, height, width), dtype=torch.uint8, device=self._maker.device
        )
        if self._pixels:
            pixels.index_copy_(0, self._pixels.places.tensor, self._pixels.values.tensor.movedim(4, 2))
        for places, files, resizes in self._groups:
            joined = self._maker.decoder.decode(files, max(resize.spare for resize in resizes))
            for view, resize in enumerate(resizes):
                pixels[:, view].index_copy_(0, places.tensor, resize.apply(joined))
        return pixels


def _groups(rows: NDArray[Any], parcels: Sequence[memoryview], images: LateImages) -> Iterator[_Group]:
    """The JPEGs, with those of about one size together."""
    if not len(rows):
        return
    files, records = zip(*(images.jpeg(parcels[row]) for row in rows), strict=True)
    geometry = np.frombuffer(b"".join(records), GEOMETRY).reshape(len(rows), -1)
    sizes = np.maximum(geometry["size"][:, 0], images.size)
    left = np.argsort(sizes.max(axis=1), kind="stable")
    while len(left):
        pixels = np.maximum.accumulate(sizes[left]).prod(axis=1) * np.arange(1, len(left) + 1)
        taken, left = np.split(left, [max(1, int(np.searchsorted(pixels, GROUP_PIXELS, "right")))])
        resizes = [Resize(view, images) for view in geometry[taken].T]
        yield _Group(Cargo([rows[taken]]), [files[index] for index in taken], resizes)
