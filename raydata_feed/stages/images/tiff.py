"""TIFF, through libtiff. Of several pages, the first."""

from __future__ import annotations

import struct

import imagecodecs
import numpy as np

from raydata_feed.stages.images.header import BadImage, Encoded, Pixels, check_size, looked_up
from raydata_feed.stages.images.jpeg_scans import proved_whole

_TAGS = {
    256: "width",
    257: "height",
    258: "depth",
    259: "compression",
    262: "colours",
    273: "offsets",  # of strips
    274: "orientation",
    277: "samples",
    279: "sizes",
    284: "planar",
    320: "palette",
    322: "tile_width",
    323: "tile_height",
    324: "offsets",  # of tiles
    325: "sizes",
    338: "extra_samples",
    339: "sample_format",
    347: "jpeg_tables",
    32997: "slices",
}
_INTEGERS = {1: "B", 3: "H", 4: "I", 6: "B", 7: "B", 8: "H", 9: "I", 16: "Q"}  # struct's codes, by TIFF's
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_COLOUR_SAMPLES = {_WHITE_IS_ZERO: 1, _GREY: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3}
_CONVERTED = (_CMYK, _YCBCR)  # libtiff gives these as RGB
_PLAIN, _JPEG = 1, 7
_PREMULTIPLIED, _ALPHA = 1, 2
_FILLER = bytes(8)  # no compressed strip ends so


class Tiff(Encoded):
    def __init__(self, data: memoryview):
        self._data = data
        try:
            self._tags, places = _tags(data)
        except (struct.error, OverflowError):
            raise BadImage("the TIFF's header is damaged or cut short") from None
        self.height, self.width = self._tag("height", 0), self._tag("width", 0)
        check_size(self.height, self.width)
        check_size(self._tag("tile_height", 1), self._tag("tile_width", 1), "the image's tiles have")
        self.orientation = value if 1 <= (value := self._tag("orientation", 1)) <= 8 else 1
        if self.orientation != 1:
            # libtiff would apply a part of it, to some kinds of image.
            at = data.tobytes().index(self.orientation, places["orientation"])
            self._data = memoryview(bytearray(data))
            self._data[at] = 1
        self._colours, self._depth = self._tag("colours", _GREY), self._tag("depth", 1)
        self._samples = self._tag("samples", 1)
        if self._colours not in _COLOUR_SAMPLES or self._tag("slices", 1) != 1:
            raise BadImage("the TIFF is not a flat picture in grey, RGB, CMYK, YCbCr or a palette's colours")
        if self._samples - _COLOUR_SAMPLES[self._colours] not in (0, 1):
            raise BadImage(f"the TIFF has {self._samples} channels, which are not its colours and an alpha channel")
        if self._tag("compression", _PLAIN) == _JPEG and self._samples > _COLOUR_SAMPLES[self._colours]:
            raise BadImage("the TIFF has JPEG compression and an alpha channel, which libtiff blends into its colours")
        self._check_strips()

    def decode(self, shrink: float) -> Pixels:
        if self._depth > 16 or self._tag("sample_format", 1) != 1:
            raise BadImage(f"the TIFF has signed, float or wide numbers ({self._depth} bits), with no set range")
        samples = self._decoded()
        if self._colours in _CONVERTED:
            return np.ascontiguousarray(samples[..., :3])
        if self._depth not in (8, 16) and self._colours != _PALETTE:
            top = np.iinfo(samples.dtype).max
            samples = (samples.astype(np.uint32) * top // ((1 << self._depth) - 1)).astype(samples.dtype)
        count = _COLOUR_SAMPLES[self._colours]
        pixels, alpha = samples[..., :count], samples[..., count : self._samples]
        if self._colours == _PALETTE:
            pixels = looked_up(pixels[..., 0], self._palette(), "TIFF")
        elif self._colours == _WHITE_IS_ZERO:
            pixels = ~pixels
        return self._with_alpha(pixels, alpha)

    def stored(self) -> Pixels:
        return self._decoded()[..., 0] if _COLOUR_SAMPLES[self._colours] == 1 else self.decode(1)

    def _tag(self, name: str, default: int) -> int:
        return (self._tags.get(name) or (default,))[0]

    def _check_strips(self) -> None:
        """libtiff makes pixels of zeros, and only warns of a JPEG strip that is damaged."""
        compression, tables = self._tag("compression", _PLAIN), self._tags.get("jpeg_tables", ())
        for offset, size in zip(self._tags.get("offsets", ()), self._tags.get("sizes", ()), strict=False):
            strip = self._data[offset : offset + size]
            if len(strip) < size or (size and not offset):
                raise BadImage("the TIFF is cut short")
            if compression == _JPEG:
                start = bytes(each % 256 for each in tables[:-2]) or b"\xff\xd8"
                proved_whole(memoryview(start + strip[2:]))
            elif compression != _PLAIN and strip[-len(_FILLER) :] == _FILLER:
                raise BadImage("the TIFF is damaged or cut short (a strip ends in filler)")

    def _decoded(self) -> Pixels:
        """The numbers, as (height, width, samples)."""
        try:
            samples: Pixels = imagecodecs.tiff_decode(
                self._data,  # type: ignore[arg-type]  # it takes any buffer
                index=0,
                asrgb=self._colours in _CONVERTED,
            )
        except (RuntimeError, ValueError, IndexError) as error:
            raise BadImage(f"the TIFF is damaged or cut short ({error})") from None
        if samples.shape == (self._samples, self.height, self.width) and self._tag("planar", 1) == 2:
            samples = np.moveaxis(samples, 0, 2)
        if samples.shape[:2] != (self.height, self.width):
            raise BadImage("the TIFF's header is damaged")
        return np.atleast_3d(samples.astype(np.uint8) if samples.dtype == np.bool_ else samples)

    def _palette(self) -> Pixels:
        values = np.array(self._tags.get("palette", ()), np.uint64)
        return (values[: len(values) // 3 * 3].reshape(3, -1).T >> 8).astype(np.uint8)

    def _with_alpha(self, pixels: Pixels, alpha: Pixels) -> Pixels:
        meaning = self._tag("extra_samples", _ALPHA)
        if not alpha.size or meaning not in (_PREMULTIPLIED, _ALPHA):
            return np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if meaning == _PREMULTIPLIED:
            top = np.iinfo(pixels.dtype).max
            pixels = np.minimum(pixels.astype(np.uint32) * top // np.maximum(alpha, 1), top).astype(pixels.dtype)
        return np.dstack([np.broadcast_to(pixels, (self.height, self.width, 3)), alpha])


def _tags(data: memoryview) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
    """The values of the first page's tags, of those in `_TAGS`, and the bytes at which the values start."""
    order = "<" if bytes(data[:2]) == b"II" else ">"
    big = struct.unpack_from(order + "H", data, 2)[0] == 43
    pointer, counter = (struct.Struct(order + code) for code in ("QQ" if big else "IH"))
    entry = struct.Struct(order + ("HHQQ" if big else "HHII"))
    (start,) = pointer.unpack_from(data, pointer.size)
    (entries,) = counter.unpack_from(data, start)
    tags: dict[str, tuple[int, ...]] = {}
    places: dict[str, int] = {}
    for index in range(entries):
        at = start + counter.size + index * entry.size
        tag, type, count, place = entry.unpack_from(data, at)
        if tag == type == 0:
            raise BadImage("the TIFF's header is damaged or cut short")
        if (name := _TAGS.get(tag)) and type in _INTEGERS:
            if name in tags:
                raise BadImage("the TIFF's header is damaged")
            values = struct.Struct(f"{order}{count}{_INTEGERS[type]}")
            places[name] = at + entry.size - pointer.size if values.size <= pointer.size else place
            tags[name] = values.unpack_from(data, places[name])
    return tags, places
