"""Finds a pipeline's outermost mixture below the stages that follow it, and its place within their positions."""

from __future__ import annotations

from typing import Any

from raydata_feed.plan.positions import Position, digest_in, with_digest, without_digest
from raydata_feed.plan.program import ChainNode, LiveNode, MixNode, Node, ReadNode, SliceNode
from raydata_feed.plan.shares import Course


def bottom(node: Node) -> ReadNode | LiveNode | MixNode:
    """The node that gives a pipeline's rows to its stages."""
    while isinstance(node, ChainNode | SliceNode):
        node = node.input
    return node


def outer_mixture(root: Node) -> MixNode | None:
    return node if isinstance(node := bottom(root), MixNode) else None


def below(node: ChainNode | SliceNode, position: Position) -> Position:
    """The same place in the node's input, if the node gives one row for each."""
    if isinstance(node, SliceNode) and not node.take:
        return position
    restart, skip = position
    inner = restart[0] if isinstance(node, SliceNode) else restart
    return [inner[0], inner[1] + skip]


def mixture_row(node: Node, position: Position) -> int:
    """The rows that the mixture has given in the epoch; to within a call, if a later stage changes their number."""
    while isinstance(node, ChainNode | SliceNode):
        position, node = below(node, position), node.input
    return int(sum(_counts(position[0])) + position[1])


def course_in(node: Node, position: Position) -> Course | None:
    """None unless the position is within a mixture. One of version 1 has none either."""
    if position is None or outer_mixture(node) is None:
        return None
    while isinstance(node, ChainNode | SliceNode):
        position, node = below(node, position), node.input
    assert isinstance(node, MixNode)
    saved = without_digest(position[0])[len(node.inputs) :]
    return Course.loaded(saved[0], _counts(position[0])) if saved else None


def with_course(node: Node, position: Position, course: Course, row: int, ends_epoch: bool) -> Position:
    """The position, with `course` cut where the mixture has given `row` rows in the epoch."""
    (restart, skip), digest = position, digest_in(position[0])
    restart = without_digest(restart)
    match node:
        case MixNode():
            counts = _counts(restart)
            restart = [*restart[:-1], course.cut(row - sum(counts), ends_epoch).saved(counts)]
        case SliceNode(take=False):
            return with_course(node.input, position, course, row, ends_epoch)
        case SliceNode():
            restart = [with_course(node.input, restart[0], course, row, ends_epoch), restart[1]]
        case ChainNode():
            restart = with_course(node.input, restart, course, row, ends_epoch)
    return [with_digest(restart, digest), skip]


def _counts(restart: list[Any]) -> list[int]:
    """The rows of each input. A course or a digest may follow those, and the mixture may have other inputs now."""
    return [each[2] for each in restart if len(each) == 3 and isinstance(each[2], int)]
