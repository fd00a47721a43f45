"""Reads the lanes of a window until they have given one part of it.

A lane whose rows decode to more than its share of the buffer comes in several pieces. The lanes give their pieces in
rounds.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from raydata_feed import hashing
from raydata_feed.coordinator.chunks import EpochRun
from raydata_feed.coordinator.nodes.proving import Scanner
from raydata_feed.coordinator.nodes.window import OpenLane, OpenWindow, PieceRows, merge_edges
from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.coordinator.waiting import all_of
from raydata_feed.ordering import Rules
from raydata_feed.plan.program import ReadNode
from raydata_feed.reader.tasks.read import Hold, Piece, Read


@dataclass(frozen=True)
class LaneRunner:
    """Makes the readers' calls for the lanes of one source. It runs in the coordinator."""

    node: ReadNode
    rules: Rules
    pool: Pool
    scanner: Scanner
    buffer: int  # the shuffle's bytes, or 0
    chained: bool  # whether each read's boundaries are matched with those of other reads
    counts_whole: bool  # whether a position counts from the window's start, and not the part's
    streams_go_on: bool  # from one window into the next
    may_end_early: Callable[[], bool]  # whether a part may end after a few lanes

    async def read_part(self, run: EpochRun, window: OpenWindow, pieces: list[PieceRows]) -> None:
        """Takes pieces until a round ends with enough for a part, or the part is too large to wait for that."""
        enough = self.buffer * self.rules.part_slack or 1
        most = (
            max(self.buffer * self.rules.piece_slack, self.rules.call_bytes) + 1 if self.rules.part_limit else math.inf
        )
        size, latest_round = 0, None
        by_lane: dict[tuple[bool, int], list[tuple[PieceRows, Piece]]] = {}
        while window.lanes and size < (most if window.lanes[0].share.piece == latest_round else enough):
            lane = window.lanes[0]
            if lane.ready is None:
                await self._read_round(run, window, most - size)
                continue
            (rows, piece), lane.ready, latest_round = lane.ready, None, lane.share.piece
            lane.share = lane.share._replace(piece=latest_round + 1)
            window.lanes.popleft()
            if piece.rows:
                by_lane.setdefault((lane.share.lane.streamed, lane.share.lane.number), []).append((rows, piece))
                size += piece.size
            if piece.more:
                window.lanes.append(lane)
        # In file order, so that the mix of data that fits one window does not depend on how it was cut or compressed.
        contents = []
        for name, taken in sorted(by_lane.items()):
            pieces += [rows for rows, _ in taken]
            contents.append(
                (name, sum(rows.rows for rows, _ in taken), sum(piece.digest for _, piece in taken) % 2**64)
            )
        if self.counts_whole:
            window.digest += sum(digest for _, _, digest in contents)
        else:
            window.digest = hashing.key(window.digest, window.number, str(contents))

    async def _read_round(self, run: EpochRun, window: OpenWindow, room: float) -> None:
        """Reads the first lane's piece, and those of the others in its round until `room` bytes are ready or due."""
        round_, lanes = window.lanes[0].share.piece, window.lanes
        calls = self._calls(window, [lane for lane in lanes if lane.share.piece == round_ and lane.ready is None])
        # Stages may make rows of any size, so only a few calls are made before their sizes are seen.
        at_once = asyncio.Semaphore(len(calls) if self.node.bare else window.tasks)

        async def read(call: list[OpenLane]) -> None:
            async with at_once:
                ready = sum(lane.ready[1].size for lane in lanes if lane.ready)
                if call is calls[0] or ready + window.reading * window.piece_bytes < room:
                    window.reading += 1
                    await self._read_pieces(run, window, call)
                    window.reading -= 1

        await all_of(map(read, calls))

    def is_bound(self, lane: OpenLane) -> bool:
        """Whether a lane has state on one reader."""
        return self.node.cached or bool(lane.share.piece) or (lane.share.lane.streamed and self.streams_go_on)

    def _calls(self, window: OpenWindow, lanes: list[OpenLane]) -> list[list[OpenLane]]:
        """The lanes of each of the window's tasks. The order does not change."""
        if self.may_end_early() or any(map(self.is_bound, lanes)):
            return [[lane] for lane in lanes]
        count = min(len(lanes), window.tasks)
        return [lanes[len(lanes) * call // count : len(lanes) * (call + 1) // count] for call in range(count)]

    async def _read_pieces(self, run: EpochRun, window: OpenWindow, lanes: list[OpenLane]) -> None:
        node, first = self.node, lanes[0]
        if first.after is not None:
            first.reader, first.after = await asyncio.shield(first.after), None
        if not first.share.piece and first.reader in self.pool.roster.reserved:
            first.reader = None  # it stays only to finish the lanes that it has begun
        holds = window.holder is not None and not first.share.piece
        shares = [lane.share for lane in lanes]
        proved = self.scanner.proved(share.lane for share in shares)
        where = node.source, node.chain, run.epoch, window.number
        read = Read(*where, shares, bool(node.shuffle), proved, self.chained, window.attempt)
        done = await self.pool.run(
            Hold(read) if holds else read,
            priority=window.priority,
            lane=first.share.lane.number if len(lanes) == 1 else None,
            pinned=node.cached or (first.share.lane.streamed and self.streams_go_on),
            reader=window.holder if holds else first.reader,
        )
        pieces, edges, loose, cpu_seconds = done.value
        merge_edges(window.edges, edges)
        window.outcomes.append(done.outcome)
        window.loose += loose
        window.seconds += sum(done.outcome.seconds.values())
        window.cpu_seconds += cpu_seconds
        if holds:
            window.holder = done.reader
        row = 0
        for lane, piece in zip(lanes, pieces, strict=False):
            lane.ready = PieceRows(read if holds else done.outputs[0], row, piece.rows, piece.size), piece
            lane.reader, window.piece_bytes = done.reader, piece.size
            if not piece.more and not lane.ended.done():
                lane.ended.set_result(done.reader)
            row += piece.rows
