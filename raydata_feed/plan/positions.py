"""Positions: places in an epoch from which reading can start again.

A position is JSON. `[restart, skip]` says "start this node at its restart point, and pass over `skip` rows". What a
restart point holds is each node's own affair; it may hold positions of the node's inputs. None is an epoch's start.

Passing over rows is right only if the node gives the same rows as before, and a user may have edited a function since.
So where an edit could change them, the restart point ends in a digest of which rows they were, for a resume to compare.
"""

from __future__ import annotations

import base64
import re
from typing import Any, TypeAlias

Position: TypeAlias = Any

_DIGEST_LETTERS = 6
DIGESTS = 64**_DIGEST_LETTERS  # a digest is kept modulo this, so the digest of rows is the sum of those of their parts


def with_digest(restart: list[Any], digest: int | None) -> list[Any]:
    if digest is None:
        return restart
    return [*restart, base64.b64encode((digest % DIGESTS).to_bytes(6, "big"))[-_DIGEST_LETTERS:].decode()]


def is_digest(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(f"[A-Za-z0-9+/]{{{_DIGEST_LETTERS}}}", value))


def digest_in(restart: Any) -> int | None:
    """A restart point's own digest, if it has one."""
    if isinstance(restart, list) and restart and is_digest(restart[-1]):
        return int.from_bytes(base64.b64decode("AA" + restart[-1]), "big")
    return None


def without_digest(restart: Any) -> Any:
    return restart if digest_in(restart) is None else restart[:-1]


def digests_within(value: Any) -> set[str]:
    if isinstance(value, list):
        return set().union(*map(digests_within, value))
    return {value} if is_digest(value) else set()


def bare(position: Position) -> Position:
    """A position without any of its digests."""
    return [bare(each) for each in position if not is_digest(each)] if isinstance(position, list) else position
