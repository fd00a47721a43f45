"""What the planner knows of the sources that `concat` and `zip` make."""

from __future__ import annotations

from collections.abc import Sequence

from raydata_feed.plan.pipeline import Pipeline


class Combined:
    """A source that keeps the pipelines that it was made of."""

    pipelines: tuple[Pipeline, ...]
    names: Sequence[str | None] = ()  # that the user gave them

    def combining(self, pipelines: Sequence[Pipeline]) -> Pipeline:
        """What the same call makes of these instead."""
        raise NotImplementedError
