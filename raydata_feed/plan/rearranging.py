"""Carries a checkpoint over to the graph that its pipeline has once a stage has been given on_error="skip".

`take` and `skip` run ahead of stages that give one row for each, and a stage that may skip rows is no longer one. So
those stages move from after the cut to before it. Until the checkpoint they had skipped nothing, so each of their rows
stands where its input stood, and a position carries over by its shape alone.
"""

from __future__ import annotations

from raydata_feed.plan.positions import Position, digest_in, with_digest, without_digest
from raydata_feed.plan.program import ChainNode, LiveNode, MixNode, Node, ReadNode, SliceNode
from raydata_feed.plan.sizes import PlanSizes


def rearranged(old: Node, new: Node, position: Position, plan_sizes: PlanSizes) -> tuple[Position, PlanSizes]:
    """A position and cuts of the graph `old`, as those of `new`. A chain that `old` lacks gets 0 rows in a call."""
    chains: dict[int, int | None] = {}
    moved = _moved(old, new, position, chains)
    rows = tuple(0 if earlier is None else plan_sizes.chain_rows[earlier] for _, earlier in sorted(chains.items()))
    return moved, plan_sizes._replace(chain_rows=rows)


def _moved(old: Node, new: Node, position: Position, chains: dict[int, int | None]) -> Position:
    """Notes in `chains` which old chain each new one is."""
    restart, skip = position or (None, 0)
    if isinstance(old, ReadNode) and isinstance(new, ReadNode):
        chains[new.chain] = old.chain
        return position
    digest, restart = digest_in(restart), without_digest(restart)
    match old, new:
        case ChainNode(), ChainNode() if old.grouped == new.grouped:
            chains[new.chain] = old.chain
            inner = _moved(old.input, new.input, restart, chains)
            restart = inner and with_digest(inner, digest)
        case ChainNode(grouped=False), _:  # all its stages have moved before the cut
            return _moved(old.input, new, position and [restart[0], restart[1] + skip], chains)
        case _, ChainNode(grouped=False):  # and make a chain of their own there
            chains[new.chain] = None
            restart, skip = _moved(old, new.input, position, chains), 0
        case SliceNode(take=True), SliceNode():
            inner = _moved(old.input, new.input, restart and restart[0], chains)
            restart = restart and [inner, restart[1]]
        case SliceNode(), SliceNode():
            return _moved(old.input, new.input, position, chains)
        case MixNode(), MixNode():  # its digest is made of its inputs' digests, which may differ now
            chains[new.chain] = old.chain
            restart = restart or [[0, None, 0]] * len(old.inputs)
            inputs, course = zip(old.inputs, new.inputs, restart, strict=False), restart[len(old.inputs) :]
            restart = [[turn, _moved(one, other, inner, chains), rows] for one, other, (turn, inner, rows) in inputs]
            restart += course
        case _:
            assert isinstance(old, LiveNode)
    return position and [restart, skip]
