"""The loader's part in decoding images: it finishes the parcels that readers leave, or passes them on to a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import tensor, wrap
from raydata_feed.columns.joining import alike
from raydata_feed.columns.origin import Rows
from raydata_feed.loader.outputs.output import Run
from raydata_feed.stages.images.inputs import byte_views
from raydata_feed.stages.images.parcels import LateImages


@dataclass(frozen=True)
class Parcels:
    """Stands in a batch for the images that its device will make."""

    column: str
    values: list[memoryview]


class SetAside:
    """Takes the parcels out of some rows, and leaves their numbers in their place. So no parcel is copied."""

    def __init__(self, images: Sequence[LateImages], slices: Sequence[Rows]):
        self._images = images
        self._parcels = {
            each.column: [parcel for rows in slices for parcel in byte_views(rows.column(each.column))]
            for each in images
        }
        rows = pa.concat_batches(alike([self._with(rows, pa.nulls(rows.num_rows)) for rows in slices]))
        self.rows = self._with(rows, wrap(np.arange(rows.num_rows)))  # in memory of their own

    def finished(self, rows: Rows) -> Rows:
        """Some of the rows, with their images made here."""
        for each in self._images:
            values = each.finished(self._of(each.column, rows.column(each.column).to_pylist()))
            column = tensor(wrap(values.reshape(-1)), values.shape)
            rows = rows.set_column(rows.schema.names.index(each.column), each.column, column)
        return rows

    def attached(self, run: list[Any]) -> list[Any]:
        """Batches of the rows, with their parcels."""
        for name in self._parcels:
            for batch in run:
                batch[name] = Parcels(name, self._of(name, batch[name].tolist()))
            if isinstance(run, Run):
                run.blocks.pop(name, None)
        return run

    def _of(self, column: str, numbers: list[int]) -> list[memoryview]:
        return [self._parcels[column][number] for number in numbers]

    def _with(self, rows: Rows, column: pa.Array) -> Rows:
        for name in self._parcels:
            rows = rows.set_column(rows.schema.names.index(name), name, column)
        return rows
