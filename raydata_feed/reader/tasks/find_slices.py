"""Finds where `take` and `skip` before a shuffle cut the files, by reading them in order up to there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from raydata_feed.columns.origin import Rows
from raydata_feed.formats.source import Edge
from raydata_feed.plan.program import ReadNode, reads
from raydata_feed.plan.shuffler import Epoch
from raydata_feed.plan.sizes import PlanSizes, Survey
from raydata_feed.plan.windows import Plan, SliceMark
from raydata_feed.reader.blocks import Blocks
from raydata_feed.reader.reader import Reader, Task
from raydata_feed.stages.slices import Slice


@dataclass(frozen=True)
class FindSlices(Task[PlanSizes]):
    """Completes a survey's cuts."""

    outputs = 0
    survey: Survey

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], PlanSizes]:
        reader.survey = self.survey
        layouts = list(self.survey.plan_sizes.layouts)
        for node in reads(reader.work.root):
            layouts[node.source] = layouts[node.source]._replace(marks=_marks(reader, node))
        reader.forget()
        return [], self.survey.plan_sizes._replace(layouts=tuple(layouts))


def _marks(reader: Reader, node: ReadNode) -> tuple[SliceMark, ...]:
    shards = reader.work.sources[node.source].shards
    stages = reader.work.chains[node.chain].stages
    slices = [stage for stage in stages if isinstance(stage, Slice)]
    marks = [SliceMark(int(not stage.drops_first), len(shards.sizes), 0, 0) for stage in slices]  # past the end
    left = [stage.count for stage in slices]
    if not slices:
        return ()
    plan = Plan(shards.sizes, shards.streamed, reader.survey.plan_sizes.layouts[node.source], reader.work.rules.lanes)
    stop = 1 + max(index for index, stage in enumerate(stages) if stage.slices)  # later ones move no mark
    proved: dict[tuple[int, int], int] = {}
    for streamed, block in plan.every_block():
        reader.check_open()
        before = list(left)
        for _ in Blocks(reader, node.source, node.chain, Epoch(0), streamed, proved).rows([block], left, stop):
            pass
        # Each block starts where the one before it ended, so none is guessed.
        edges = reader.report.all_edges()
        ends = edges[edges[:, 3] == Edge.END, 2].tolist() or [proved.get(block[:2], 0)]
        proved = {(block.shard, block.stop): ends[-1]}
        reader.report.clear()  # damage is counted when it is read for an epoch
        for index, mark in enumerate(marks):
            if mark.shard == len(shards.sizes) and not left[index]:
                marks[index] = SliceMark(mark.ends, block.shard, block.start, before[index])
        if not any(left) or any(mark.ends and not rest for mark, rest in zip(marks, left, strict=True)):
            break
    return tuple(marks)
