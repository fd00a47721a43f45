"""The task that finds which rows a stage kept, for a feed that reads a queue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from raydata_feed.columns.origin import Rows, origin
from raydata_feed.reader.reader import Reader, Task


@dataclass(frozen=True)
class MatchRows(Task[list[int] | None]):
    """For each row of the last input, finds the place of the row with the same origin among those of the others.

    The answer is None if a stage made new rows.
    """

    outputs = 0
    spans: list[tuple[int, int]]  # for each input, the first row and the rows

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], list[int] | None]:
        origins = (origin(rows.slice(*span)) for rows, span in zip(inputs, self.spans, strict=True))
        *given, made = (zip(shards.tolist(), offsets.tolist(), strict=True) for shards, offsets in origins)
        places = {row: place for place, row in enumerate(chain(*given))}
        try:
            return [], [places[row] for row in made]
        except KeyError:
            return [], None
