"""Turns a lease's chunks into batches that are the trainer's own."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, starmap
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed import hashing
from raydata_feed.columns.buffers import is_bytes, unsliced, wrap
from raydata_feed.columns.joining import alike, join, runs_of
from raydata_feed.columns.origin import Rows, visible
from raydata_feed.columns.padding import is_flat
from raydata_feed.columns.sizes import total_size
from raydata_feed.columns.types import conform, with_json_of
from raydata_feed.errors import FeedError
from raydata_feed.loader.images import SetAside
from raydata_feed.loader.options import LoaderOptions
from raydata_feed.loader.outputs.deferred import deferred, has_text
from raydata_feed.loader.outputs.output import joined, map_leaves, output_of
from raydata_feed.loader.sending import Functions
from raydata_feed.plan.positions import bare
from raydata_feed.plan.steps import RankRows
from raydata_feed.plan.tuning import TUNING
from raydata_feed.protocol.messages import FeedSpec, Lease, Span
from raydata_feed.stages.order import VALID, Batch
from raydata_feed.stages.padding import Padding, padded, padded_arrays

VIEW_BYTES = 64 << 10  # of each column in a batch, from which wrapping that batch alone is quicker than copying it


class Batcher:
    """`deliver` runs ahead, on the fetcher's thread. `finish` runs on the trainer's, as it takes each batch."""

    def __init__(self, spec: FeedSpec, functions: Functions, options: LoaderOptions, rank: int):
        self._batch, self._steps, self._rank = spec.batching.batch, spec.steps, rank
        self._private, self._functions, self._provenance = spec.private, functions, spec.batching.provenance
        self._causal_lm, self._for_torch = spec.batching.causal_lm, options.format == "torch"
        self._schema: pa.Schema | None = None
        self._states: list[dict[str, object]] = [{} for _ in functions]
        self.seconds: dict[str, float] = {}  # by stage
        self._images = spec.batching.images
        device = options.device_for(self._images)
        self._output = output_of(
            options.format, options.ragged, device, options.sharding, () if functions else self._images
        )
        # What makes images of parcels. Ahead of functions it is an output of its own, since the fetcher runs it.
        self._image_output = self._output
        if functions and self._images:
            self._image_output = output_of(options.format, options.ragged, device, images=self._images)
        self.needs_finish = bool(functions) or self._output.receives
        # The ranks' batches are joined into one array, and JAX does not check that their shapes agree.
        self._one_shape = options.shards is not None and options.shards.shares > 1
        self._shapes: list[tuple[int, ...]] | None = None
        self._inputs = [output_of(stage.format, options.ragged) for stage, _ in functions]  # what each takes
        self._first = self._inputs[0] if functions else self._output
        self._sends_images = bool(self._images) and self._image_output.on_device
        if self._sends_images and not self._first.arrays:
            raise FeedError("images that are decoded on a device cannot be in an Arrow table. Use format='numpy'")

    def spans(self, lease: Lease) -> list[Span]:
        return lease.spans(least=self._steps.remainder == "pad")

    def deliver(self, lease: Lease, own: Sequence[Rows]) -> Iterator[tuple[Lease, list[Any]]]:
        """The lease's batches, in runs, each with its part of the lease. `own` are the rows of its spans."""
        lease = self.without_rows(lease)
        if (rank_rows := lease.rank_rows) is None:
            return iter([(lease, [])])
        if self._images:  # they are many times larger once finished
            size = rank_rows.size * sum(each.row_bytes for each in self._images)
            lease = lease._replace(at_once=min(lease.at_once, max(1, TUNING.delivery_bytes // max(size, 1))))
        portions = _portions(lease, rank_rows, deque(own))
        return chain.from_iterable(starmap(self._deliver, portions))

    def without_rows(self, lease: Lease) -> Lease:
        """What is kept of a lease: its steps and their positions. It takes note of the columns."""
        self._schema = self._schema or lease.schema
        return lease._replace(parts=[part._replace(ref=None) for part in lease.parts])

    def finish(self, batch: Any, epoch: int, lease: Lease, index: int) -> Any:
        """Completes the batch of a lease's step. The user's functions run here, to see the trainer's thread's state."""
        if self._functions:
            batch = self._image_output.receive(batch) if self._sends_images else batch
            [[batch]] = self._output.send(iter([[self._staged(batch, epoch, lease.position(index))]]))
        return self._output.receive(batch)

    def _deliver(self, lease: Lease, rank_rows: RankRows, own: list[Rows]) -> Iterator[tuple[Lease, list[Any]]]:
        if self._provenance:
            images = SetAside(self._images, own)
            return _with_leases(lease, iter([self._output.batches(images.finished(images.rows), rank_rows.count)]))
        slices = [self._typed(visible(rows)) for rows in own]
        if self._batch is None:
            return _with_leases(lease, self._output.send(iter([self._output.rows(pa.concat_batches(alike(slices)))])))
        return _with_leases(lease, self._runs(slices, rank_rows, self._batch))

    def _runs(self, slices: list[Rows], rank_rows: RankRows, batch: Batch) -> Iterator[list[Any]]:
        """The batches, as far as they can be made ahead of the trainer."""
        images = SetAside(self._images, slices) if self._images else None
        slices = [images.rows] if images else slices
        if batch.remainder == "pad":
            slices = self._filled(slices, rank_rows)
        if images and not self._sends_images:
            slices = [images.finished(rows) for rows in slices]
        if lm := self._causal_lm:
            batch = lm.padded(batch, slices[0].schema)
        sends = self._output.on_device or self._sends_images
        plain = batch.padding is None and self._first.arrays and not (sends or lm)
        defers = plain and rank_rows.size > 0 and has_text(slices[0].schema)
        split = partial(deferred, self._made) if defers else self._first.batches
        runs: Iterator[list[Any]]
        if batch.padding is not None:
            runs = self._padded(slices, rank_rows.count, batch.padding)
        elif (self._private or images) and rank_rows.size and _worth_viewing(slices, rank_rows):
            wholes = _whole(slices, rank_rows.size)
            runs = iter([joined([split(rows, rows.num_rows // rank_rows.size) for rows in wholes])])
        else:
            runs = iter([split(pa.concat_batches(alike(slices)), rank_rows.count)])
        if lm and self._first.arrays:
            runs = ([lm.completed(each, self._for_torch) for each in run] for run in runs)
        if images and self._sends_images:
            runs = map(images.attached, runs)
            runs = self._image_output.send_images(runs) if self._functions else runs
        return runs if self._functions or defers else self._output.send(runs)

    def _made(self, rows: Rows, count: int) -> list[Any]:
        batches = self._first.batches(rows, count)
        return batches if self._functions else next(self._output.send(iter([batches])))

    def _padded(self, slices: list[Rows], count: int, padding: Padding) -> Iterator[list[Any]]:
        """Padding can make a lease many times larger, so it comes in runs of about a delivery's size."""
        plan, batch_rows = padding.plan(slices[0].schema), sum(each.num_rows for each in slices) // count
        if self._one_shape and not self._functions:
            _check_fixed({name: sizes for name, (sizes, _) in plan.items() if None in sizes})
        run, size = [], 0
        for rows in _whole(slices, batch_rows) if batch_rows else slices[:1]:
            if batch_rows and self._first.arrays and all(is_flat(rows.column(name)) for name in plan):
                batches = padded_arrays(rows, batch_rows, plan)
            else:
                parts = runs_of([rows], batch_rows) if batch_rows else [rows]
                batches = (self._first.batches(padded(part, plan), 1)[0] for part in parts)
            for batch in batches:
                run.append(batch)
                if (size := size + sum(batch[name].nbytes for name in plan)) >= TUNING.delivery_bytes:
                    yield run
                    run, size = [], 0
        if run:
            yield run

    def _typed(self, rows: Rows) -> Rows:
        self._schema = self._schema or rows.schema
        if not rows.schema.equals(self._schema):
            unpadded = self._batch is None or self._batch.padding is None
            # Outside Arrow, text and JSON share a dtype.
            schema = with_json_of(self._schema, rows.schema) if self._first.arrays and unpadded else self._schema
            rows = conform(rows, schema)
            for field in schema:
                found = rows.schema.field(field.name).type
                # In numpy, text and None share a dtype.
                if found != field.type and not (is_bytes(found) and self._output.arrays):
                    raise FeedError(
                        f"column {field.name!r} holds {found} here, but had no value in the rows that its type was "
                        f"taken from. A column has one type in every batch: name it with .cast({field.name}=...)"
                    )
        return rows

    def _filled(self, slices: list[Rows], rank_rows: RankRows) -> list[Rows]:
        if VALID in slices[0].schema.names:
            raise FeedError(f"remainder='pad' adds the column {VALID!r}, which the data has already. Rename that one")
        if rank_rows.size == self._steps.batch:
            return [rows.append_column(VALID, wrap(np.ones(rows.num_rows, np.bool_))) for rows in slices]
        index, rows = np.arange(self._steps.batch), unsliced(join(slices))
        return [rows.take(wrap(index % rows.num_rows)).append_column(VALID, wrap(index < rank_rows.size))]

    def _staged(self, batch: Any, epoch: int, position: object) -> Any:
        """Runs the stages written after `batch`. Their last result may be anything."""
        for (stage, key), state, input in zip(self._functions, self._states, self._inputs, strict=True):
            batch = input.adopted(batch)
            began = time.perf_counter()
            if stage.random:
                rng = np.random.default_rng(hashing.key(key, epoch, str(bare(position)), self._rank))
                batch = stage.function(state)(batch, rng)
            else:
                batch = stage.function(state)(batch)
            label = f"{stage.label} after batch"
            self.seconds[label] = self.seconds.get(label, 0) + time.perf_counter() - began
            if batch is None:
                raise TypeError(f"{stage.label} returned None. End the function with `return batch`")
        batch = self._output.owned(self._output.adopted(batch))
        if self._one_shape:
            self._check_shapes(batch)
        return batch

    def _check_shapes(self, batch: Any) -> None:
        """Shapes that depend on the rows differ between ranks too."""
        shapes: list[tuple[int, ...]] = []
        map_leaves(batch, lambda leaf: shapes.append(tuple(leaf.shape[1:])) if hasattr(leaf, "shape") else None)
        if self._shapes not in (None, shapes):
            raise FeedError(
                f"the function after batch gave rows of the shapes {self._shapes} and then {shapes}, but the batches "
                "of several processes make one array only if they have one shape. Pad to a fixed length"
            )
        self._shapes = shapes


def _check_fixed(unfixed: dict[str, list[int | None]]) -> None:
    if unfixed:
        example = {name: [size or 128 for size in sizes] for name, sizes in unfixed.items()}
        raise FeedError(
            f"each process would pad {', '.join(map(repr, unfixed))} to its own longest row, but their batches make "
            f"one array only if they have one shape. Give fixed sizes, such as padded_shapes={example}"
        )


def _portions(lease: Lease, rank_rows: RankRows, own: deque[Rows]) -> Iterator[tuple[Lease, RankRows, list[Rows]]]:
    """The lease in runs of `at_once` steps, each with its rows. It lets go of rows as it gives them."""
    for first in range(0, rank_rows.count, lease.at_once):
        count = min(lease.at_once, rank_rows.count - first)
        portion = lease.steps(first, count)
        rows = count * rank_rows.size if first + count < rank_rows.count else sys.maxsize
        assert portion.rank_rows is not None
        yield portion, portion.rank_rows, list(_taken(own, rows))


def _taken(slices: deque[Rows], count: int) -> Iterator[Rows]:
    while slices and count:
        rows = slices.popleft()
        if rows.num_rows > count:
            slices.appendleft(rows.slice(count))
            rows = rows.slice(0, count)
        count -= rows.num_rows
        yield rows


def _worth_viewing(slices: list[Rows], rank_rows: RankRows) -> bool:
    """Whether batches are quicker made from each slice than from a copy of all. With several ranks, each is a slice."""
    if len(slices) < rank_rows.count:
        return True
    rows = slices[0]
    return bool(total_size(rows) * rank_rows.size > VIEW_BYTES * rows.num_columns * rows.num_rows)


def _whole(slices: list[Rows], size: int) -> Iterator[Rows]:
    """The rows in runs of whole batches. Only a batch that lies across slices is copied."""
    held: list[Rows] = []
    for rows in slices:
        if held:
            room = size - sum(each.num_rows for each in held)
            held.append(rows.slice(0, room))
            if rows.num_rows < room:
                continue
            yield join(held)
            rows = rows.slice(room)
        whole = rows.num_rows - rows.num_rows % size
        if whole:
            yield rows.slice(0, whole)
        held = [rows.slice(whole)] if whole < rows.num_rows else []


def _with_leases(lease: Lease, runs: Iterator[list[Any]]) -> Iterator[tuple[Lease, list[Any]]]:
    first = 0
    for run in runs:
        piece = lease.steps(first, len(run))
        # A run that is not all of the lease was cut short by its size.
        yield (piece if piece.rank_rows == lease.rank_rows else piece._replace(at_once=len(run))), run
        first += len(run)
