"""The fast way through many scattered blocks: one read into one buffer, and one call to frame them all."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydata_feed.formats.records.framing import Framing, Records, Spans, State
from raydata_feed.formats.source import BATCH_BYTES
from raydata_feed.storage.base import Bytes, Ints, Storage

GUESS = -1  # in place of a block's first boundary
_ARENA_BYTES = BATCH_BYTES * 3 // 2  # with room for the records that run past their blocks' ends

_local = threading.local()


class FramedBlocks(NamedTuple):
    records: Records  # valid until this thread's next call
    # One entry a block.
    counts: Ints
    first: Ints  # the offset of its first boundary, or GUESS if none was found
    next: Ints  # the offset at which framing stopped
    done: NDArray[np.bool_]  # whether that is the next block's first boundary


def frame_blocks(
    storage: Storage, framing: Framing, shards: Ints, starts: Ints, stops: Ints, firsts: Ints, record_bytes: int
) -> FramedBlocks:
    """Frames blocks of at most BATCH_BYTES in all, each from its first boundary or from a guess at it."""
    guess, sizes = firsts == GUESS, storage.sizes[shards]
    begins = np.where(guess, starts, firsts)
    # A little past the end usually saves a second read for the last record.
    share: Ints | int = 8
    if not storage.local:  # it is downloaded twice there, unless the next block is in this call too
        share = np.where(np.append((shards[1:] == shards[:-1]) & (starts[1:] == stops[:-1]), False), 3, 16)
    margins = np.minimum(3 * record_bytes, (stops - starts) // share) + framing.lookahead
    lows = np.maximum(begins - guess * framing.lookbehind, 0)
    highs = np.minimum(np.maximum(stops, begins) + margins, sizes)
    ends = np.cumsum(highs - lows)
    arena, bases = _arena(int(ends[-1])), highs - ends  # a position plus its block's base is an offset
    storage.read_ranges(shards, lows, highs, arena, lows - bases)
    frames = framing.frame(arena, Spans(begins - bases, stops - bases, ends, sizes - bases, guess * 1, begins))

    blocks, counts = np.arange(len(shards)), frames.counts.copy()
    first = np.where(frames.first < 0, GUESS, frames.first + bases)
    nexts, done = frames.next + bases, frames.state == State.DONE
    rounds = [(frames.starts, frames.stops, frames.damaged, frames.starts + np.repeat(bases, counts))]
    owners = [(blocks, frames.counts)]
    while (short := frames.state == State.SHORT).any():
        # What there is of each unfinished record moves to free room, and the rest is read in behind it.
        held, need = ends - frames.next, frames.need
        lengths = np.where(need > 0, need - frames.next, 2 * held + 256) + framing.lookahead
        lengths = np.minimum(lengths, sizes[blocks] - nexts[blocks]) * short
        ends = ends[-1] + np.cumsum(lengths)
        short &= (ends <= len(arena)) & (held <= framing.limit)
        if not short.any():
            break
        blocks, held, lengths, ends = blocks[short], held[short], lengths[short], ends[short]
        places, begins, view = ends - lengths, nexts[blocks], arena.data
        for source, place, size in zip(frames.next[short].tolist(), places.tolist(), held.tolist(), strict=True):
            view[place : place + size] = view[source : source + size]
        storage.read_ranges(shards[blocks], begins + held, begins + lengths, arena, places + held)
        bases = begins - places
        spans = Spans(places, stops[blocks] - bases, ends, sizes[blocks] - bases, np.zeros_like(blocks), begins)
        frames = framing.frame(arena, spans)
        counts[blocks] += frames.counts
        nexts[blocks], done[blocks] = frames.next + bases, frames.state == State.DONE
        rounds.append((frames.starts, frames.stops, frames.damaged, frames.starts + np.repeat(bases, frames.counts)))
        owners.append((blocks, frames.counts))

    positions, limits, damaged, offsets = rounds[0]
    if len(rounds) > 1:
        order = np.argsort(np.concatenate([np.repeat(*owner) for owner in owners]), kind="stable")
        positions, limits, damaged, offsets = (np.concatenate(column)[order] for column in zip(*rounds, strict=True))
    records = Records(arena, positions, limits, damaged, np.repeat(shards, counts), offsets)
    return FramedBlocks(records, counts, first, nexts, done)


def _arena(size: int) -> Bytes:
    """This thread's buffer. Fresh memory would cost a page fault every 4 KiB; what is never touched costs nothing."""
    if size > _ARENA_BYTES:
        return np.empty(size, np.uint8)
    if not hasattr(_local, "arena"):
        _local.arena = np.empty(_ARENA_BYTES, np.uint8)
    arena: Bytes = _local.arena
    return arena
