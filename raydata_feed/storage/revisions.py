"""Which commit of a repository is read. A dataset takes the newest when it is made, unless a checkpoint pins it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Self

_commits: ContextVar[Mapping[str, str]] = ContextVar("commits")


class Revision(NamedTuple):
    key: str  # a digest of the repository and the branch that were asked for
    commit: str
    contents: str  # a digest of the files that are read, which a commit to other files leaves as it is


class Versioned:
    """A source or stage that may read from repositories."""

    revisions: tuple[Revision, ...] = ()

    def remade(self) -> Self:
        """The same, made again, and so at the commits that are `pinned`."""
        raise NotImplementedError


@contextmanager
def pinned(revisions: Iterable[Revision]) -> Iterator[None]:
    """A repository that this thread first opens within the block is read at its commit among these."""
    token = _commits.set({revision.key: revision.commit for revision in revisions})
    try:
        yield
    finally:
        _commits.reset(token)


def pinned_commit(key: str) -> str | None:
    return _commits.get({}).get(key)


def short_digest(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=4).hexdigest()
