"""Finds where `take` and `skip` before a shuffle cut the files, by reading them in order up to there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from raydata_feed.columns.origin import Rows
from raydata_feed.control.blocks import Blocks
from raydata_feed.control.plan import Mark, Plan
from raydata_feed.control.program import ReadNode, reads
from raydata_feed.control.reader import Reader, Task
from raydata_feed.control.shuffler import Epoch
from raydata_feed.control.survey import Cuts, Survey
from raydata_feed.stages.slices import Slice, Take


@dataclass(frozen=True)
class FindMarks(Task):
    """Completes a survey's cuts."""

    outputs = 0
    survey: Survey

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], Cuts]:
        reader.survey = self.survey
        layouts = list(self.survey.cuts.layouts)
        for node in reads(reader.work.root):
            layouts[node.source] = layouts[node.source]._replace(marks=_marks(reader, node))
        reader.forget()
        reader.report.clear()  # damage is counted when it is read for an epoch
        return [], self.survey.cuts._replace(layouts=tuple(layouts))


def _marks(reader: Reader, node: ReadNode) -> tuple[Mark, ...]:
    shards = reader.work.sources[node.source].shards
    slices = [stage for stage in reader.work.chains[node.chain].stages if isinstance(stage, Slice)]
    marks = [Mark(int(isinstance(stage, Take)), len(shards.sizes), 0, 0) for stage in slices]  # past the end
    left = [stage.count for stage in slices]
    if not slices:
        return ()
    plan = Plan(shards.sizes, shards.streamed, reader.survey.cuts.layouts[node.source])
    for streamed, block in plan.every_block():
        reader.check_open()
        before = list(left)
        for _ in Blocks(reader, node.source, node.chain, Epoch(0), streamed).rows([block], left):
            pass
        for index, mark in enumerate(marks):
            if mark.shard == len(shards.sizes) and not left[index]:
                marks[index] = Mark(mark.ends, block.shard, block.start, before[index])
        if not any(left) or any(mark.ends and not rest for mark, rest in zip(marks, left, strict=True)):
            break
    return tuple(marks)
