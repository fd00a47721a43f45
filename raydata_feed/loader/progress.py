"""How far an epoch has come after `taken` steps, of which `delivery` holds the latest."""

from __future__ import annotations

from raydata_feed.loader.client import Delivery
from raydata_feed.plan.checkpoint import EPOCH_END, Checkpoint


def is_complete(taken: int, delivery: Delivery | None) -> bool:
    """Whether the epoch has had its last step."""
    return delivery is not None and delivery.lease.last and taken == delivery.end


def checkpoint_after(start: Checkpoint, taken: int, delivery: Delivery | None) -> Checkpoint:
    """The place after those steps, in the epoch that began at `start`."""
    if delivery is None:
        return start
    position = EPOCH_END if is_complete(taken, delivery) else delivery.lease.position(taken - delivery.point.step - 1)
    return Checkpoint(
        start.epoch, start.step + taken, position, start.plan_sizes, start.rows + rows_delivered(taken, delivery)
    )


def rows_delivered(taken: int, delivery: Delivery | None) -> int:
    """To all ranks, in an epoch's first `taken` steps. After its last, a remainder that was dropped counts too."""
    if delivery is None:
        return 0
    if delivery.lease.rank_rows is None or is_complete(taken, delivery):
        return delivery.lease.total
    return rows_in_steps(taken, delivery)


def rows_in_steps(taken: int, delivery: Delivery | None) -> int:
    """The rows of all ranks in those steps, with no dropped remainder."""
    if delivery is None or (rows := delivery.lease.rank_rows) is None:
        return 0
    return rows.end + (taken - delivery.point.step - 1) * rows.stride
