"""The stage that decodes a column of images, a column of masks, or one of each."""

from __future__ import annotations

import copy
import math
import re
from importlib.util import find_spec
from typing import Any, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from raydata_feed import checks, hashing
from raydata_feed.columns.buffers import allocate, binary, ragged, tensor, unsliced, wrap
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.sizes import total_size
from raydata_feed.stages.column_stage import ColumnStage, column_name
from raydata_feed.stages.images.crops import DRAWS, Cropping, Cut, Interpolation
from raydata_feed.stages.images.finishing import Finish, checked_dtype
from raydata_feed.stages.images.header import BadImage, Encoded, Pixels
from raydata_feed.stages.images.inputs import ImageFiles, encoded, may_hold_dicts
from raydata_feed.stages.images.masks import render_masks
from raydata_feed.stages.images.parcels import LateImages, jpeg_parcel, pixel_parcel
from raydata_feed.stages.stage import Context
from raydata_feed.storage.extras import needs_extra

MASK_DTYPES = ("uint8", "uint16", "int16", "int32", "int64")
MOST_VIEWS = 1024
_LIBRARIES = ("cv2", "simplejpeg", "PIL", "imagecodecs", "cykooz_resizer")


class DecodeImage(ColumnStage):
    """Replaces each encoded image with an array of its pixels, and each mask with (height, width)."""

    kind = "decode_image"
    slow = True
    _leaves_parcels = False
    _counted_bytes = 0

    def __init__(
        self,
        column: str | None,
        mask: str | None,
        mask_dtype: DTypeLike,
        cropping: Cropping,
        views: int | None,
        interpolation: Interpolation,
        finish: Finish,
        device: Any,
        seed: int | None,
        on_error: str,
    ):
        checks.on_error(on_error)
        if not all(map(find_spec, _LIBRARIES)):
            raise ImportError(needs_extra("decode_image", "images"))
        if not isinstance(mask, str | None):
            raise TypeError(f"mask is {mask!r}; it must name the column of masks, as in decode_image(mask='label')")
        if column == mask:
            raise ValueError("decode_image takes a column of images, a column of masks as mask=, or one of each")
        if column is None and cropping.random:
            raise ValueError(
                f"a mask that is cropped or flipped at random would not match its image; decode both in one call, "
                f"as in decode_image('image', mask={mask!r})"
            )
        if column is None and not finish.is_plain:
            raise ValueError("layout, mean and std are for images, and this call decodes only masks. Leave them out")
        if interpolation not in get_args(Interpolation):
            raise ValueError(f"interpolation is {interpolation!r}; it must be 'bilinear', 'bicubic' or 'draft'")
        self.column, self.mask = None if column is None else column_name(column), mask
        self.mask_dtype = checked_dtype("mask_dtype", mask_dtype, MASK_DTYPES)
        self.cropping, self.interpolation, self.finish, self.on_error = cropping, interpolation, finish, on_error
        self.views = None if views is None else self._checked_views(views)
        self.device = None if device is None or str(device) == "cpu" else self._checked_device(device)
        self.seed = None if seed is None else checks.whole("seed", seed)
        self._files = {name: ImageFiles(name) for name in (column, mask) if name is not None}

    def arguments(self) -> dict[str, object]:
        """Those that change only the pixels' values or layout are left out, so that a run may change them."""
        masks = {} if self.mask is None else {"mask": self.mask, "mask_dtype": self.mask_dtype.name}
        return masks | {
            "column": self.column,
            "size": self.cropping.size,
            "crop": self.cropping.crop,
            "resize_shorter": self.cropping.shorter,
            "flip": self.cropping.flip,
            "channels": self.finish.channels,
            "dtype": self.finish.dtype.name,
            "seed": self.seed,
            **({"views": self.views} if self.views else {}),
        }

    def shown_arguments(self) -> dict[str, object]:
        finish = self.finish
        others = {"interpolation": self.interpolation, "layout": finish.layout, "mean": finish.mean, "std": finish.std}
        unusual = {name: value for name, value in others.items() if value not in ("bilinear", "hwc")}
        return {"column": self.column, "device": self.device} | self.arguments() | unusual

    @property
    def random(self) -> bool:
        return self.cropping.random

    @property
    def own_seed(self) -> int | None:
        return self.seed

    @property
    def late_images(self) -> LateImages | None:
        """The work that it would leave to the loader, if that gains anything."""
        enlarges = self.finish.dtype.kind == "f" and not self.finish.is_plain
        if self.column is None or self.cropping.size is None or not (self.device or enlarges):
            return None
        return LateImages(self.column, self.cropping.size, self.views, self.finish, self.interpolation, self.device)

    def leaving_parcels(self, counted_bytes: int) -> DecodeImage:
        """The readers' part of it. With `counted_bytes`, its calls are cut as if each parcel had that many."""
        stage = copy.copy(self)
        stage._leaves_parcels, stage._counted_bytes = True, counted_bytes
        return stage

    def bytes_to_come(self, rows: Rows) -> int:
        return self._counted_bytes and rows.num_rows * self._counted_bytes - total_size(rows.select([self.column]))

    def passes_on(self, column: str) -> bool:
        return column not in self._files

    def check(self, schema: pa.Schema) -> None:
        for name in self._files:
            if pa.types.is_large_string(type := self._type_of(schema, name)):
                raise ValueError(f"column {name!r} is text, not image bytes. If it holds paths, use load_files first")
            if not may_hold_dicts(type):
                self._check_bytes(schema, name)

    def transform(self, rows: Rows, context: Context) -> Rows:
        from raydata_feed.stages.images.pixels import opened

        data = {name: encoded(rows, files, context) for name, files in self._files.items()}
        context.meter.expect(rows.num_rows * self._counted_bytes)
        whole = self._room(rows.num_rows, context)
        kept = np.ones(rows.num_rows, np.bool_)
        images: list[Any] = []
        masks: list[Pixels] = []
        for index, draws in enumerate(self._draws(rows, context)):
            context.check_open()
            image = mask = None
            try:
                if (name := self.column) is not None:
                    file = opened(data[name][index])
                    cuts = [self.cropping.cut(*file.upright_size, each) for each in draws]
                    image = self._image(file, cuts, context, None if whole is None else whole[len(images)])
                if (name := self.mask) is not None:
                    mask_file = opened(data[name][index])
                    if self.column is not None:
                        _check_same_size(file, mask_file)
                    cuts = [self.cropping.cut(*mask_file.upright_size, each) for each in draws]
                    mask = render_masks(mask_file, cuts, self.mask_dtype)
            except BadImage as fault:
                kept[index] = False
                self._refuse(rows, index, f"column {name!r}: {fault}", context)
                continue
            images += [] if image is None else [image]
            masks += [] if mask is None else [mask]
            context.meter.add((self._counted_bytes or _size(image)) + _size(mask))
        rows = rows if kept.all() else unsliced(rows).filter(wrap(kept))
        if self.column is not None:
            rows = rows.set_column(rows.schema.names.index(self.column), self.column, self._images(images, whole))
        if self.mask is not None:
            rows = rows.set_column(rows.schema.names.index(self.mask), self.mask, self._masks(masks))
        return rows

    def _room(self, count: int, context: Context) -> Pixels | None:
        """For finished images of one size, as (rows, views, ...)."""
        if self.column is None or self.cropping.size is None or self._leaves_parcels:
            return None
        shape = (count, self.views or 1, *self.finish.shape(*self.cropping.size))
        context.meter.expect(math.prod(shape) * self.finish.dtype.itemsize)
        return allocate(shape, self.finish.dtype)

    def _image(self, file: Encoded, cuts: list[Cut], context: Context, out: Pixels | None) -> bytes | Pixels:
        """One row's parcel, or its finished views."""
        from raydata_feed.stages.images import pixels

        if self._leaves_parcels and self.device and (parcel := jpeg_parcel(file, cuts, self.interpolation)):
            return parcel
        drafts = self.interpolation == "bilinear" and not (context.rules.antialiases or self.device)
        views = pixels.render(file, cuts, self.finish.channels, "draft" if drafts else self.interpolation)
        if self.skips and not (context.rules.reads_more or file.read_by_version_1):
            raise BadImage("the release that began this run skipped such an image; a new run decodes it")
        if self._leaves_parcels:
            return pixel_parcel(views)
        if out is None:
            out = np.empty((1, *self.finish.shape(*views[0].shape[:2])), self.finish.dtype)
        for index, view in enumerate(views):
            self.finish.write(view, out[index])
        return out

    def _images(self, images: list[Any], whole: Pixels | None) -> pa.Array:
        if self._leaves_parcels:
            return binary(images)
        if whole is not None:
            return self._tensor(whole[: len(images)])
        fixed = self.finish.channels if self.finish.layout == "hwc" else None
        return _ragged([views[0] for views in images], self.finish.dtype, 2 if fixed else 3, fixed)

    def _masks(self, masks: list[Pixels]) -> pa.Array:
        if (size := self.cropping.size) is None:
            return _ragged([views[0] for views in masks], self.mask_dtype, 2)
        return self._tensor(np.array(masks, self.mask_dtype).reshape(-1, self.views or 1, *size))

    def _tensor(self, values: Pixels) -> pa.Array:
        """Of (rows, views, ...). It has an axis for the views only if they were asked for."""
        return tensor(wrap(values.reshape(-1)), values.shape if self.views else (len(values), *values.shape[2:]))

    def _refuse(self, rows: Rows, index: int, cause: str, context: Context) -> None:
        if not self.skips:
            fix = "Replace the image, or pass on_error='skip' to decode_image"
            raise context.error(rows, index, f"{cause}. {fix}") from None
        context.report.skip(context.error(rows, index, cause))
        context.meter.add(0)

    def _draws(self, rows: Rows, context: Context) -> list[list[list[float]]]:
        """For each view of each row, the numbers in [0, 1) that its cut takes."""
        if not self.random:
            return [[[]]] * rows.num_rows
        count = (self.views or 1) * DRAWS
        keys = np.repeat(context.row_keys(rows), count)
        words = hashing.scramble(0, keys, np.arange(len(keys)) % count)
        draws: list[list[list[float]]] = ((words >> np.uint64(32)) / 2.0**32).reshape(rows.num_rows, -1, DRAWS).tolist()
        return draws

    def _checked_views(self, views: int) -> int:
        if checks.whole("views", views, 1) > MOST_VIEWS:
            raise ValueError(f"views is {views}, and the limit is {MOST_VIEWS}")
        if self.cropping.size is None or not self.random:
            raise ValueError("views are random crops of one size. Add size= and crop='random'")
        return int(views)

    def _checked_device(self, device: object) -> str:
        if not re.fullmatch(r"cuda(:\d+)?", str(device)):
            raise ValueError(f"device is {device!r}; it must be 'cuda', or None to have the readers decode")
        needs = {
            "a column of images": self.column is not None,
            "size=": self.cropping.size is not None,
            "channels=3": self.finish.channels == 3,
            "interpolation='bilinear' or 'bicubic'": self.interpolation != "draft",
            "a dtype other than uint16": self.finish.dtype != np.uint16,
        }
        if lacking := [need for need, met in needs.items() if not met]:
            raise ValueError(f"decode_image(device={str(device)!r}) needs {' and '.join(lacking)}")
        return str(device)


def _size(made: bytes | Pixels | None) -> int:
    return made.nbytes if isinstance(made, np.ndarray) else len(made or b"")


def _check_same_size(image: Encoded, mask: Encoded) -> None:
    if image.upright_size != mask.upright_size:
        mask_size, image_size = ("{1}x{0}".format(*each.upright_size) for each in (mask, image))
        raise BadImage(f"the mask has {mask_size} pixels, but its image has {image_size} when upright")


def _ragged(arrays: list[Pixels], dtype: np.dtype[Any], axes: int, fixed: int | None = None) -> pa.Array:
    """A column whose first `axes` differ from row to row. One more may follow, of the `fixed` size."""
    values = np.concatenate([np.empty(0, dtype), *(array.reshape(-1) for array in arrays)])
    column = tensor(wrap(values), (len(values) // fixed, fixed)) if fixed else wrap(values)
    shapes = np.array([array.shape[:axes] for array in arrays], np.int64).reshape(-1, axes)
    for axis in reversed(range(axes)):
        column = ragged(np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)), column)
    return column
