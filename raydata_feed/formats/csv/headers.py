"""How a file's header may differ from the first file's: it may lack columns or add some, but not both."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from raydata_feed.errors import Option
from raydata_feed.formats.csv.columns import Column


def mismatch(
    names: Sequence[str], first: Sequence[str], selected: Sequence[Column], chosen: Sequence[str] | None
) -> str | None:
    """Why a file with these `names` cannot be read beside the first, if so. `chosen` is the caller's `columns`."""
    own, usual = set(names), set(first)
    headers = f"its header is {list(names)}, but the first file's is {list(first)}; "
    if own.isdisjoint(usual):
        fix = "leave it out, or save all files with the same delimiter and header"
        return f"the file has none of the columns: {headers}{fix}"
    lacking = [c.name for c in selected if c.name in usual and c.name not in own and c.default is None]
    known = usual.union(() if chosen is None else chosen)
    new = [name for name in names if name not in known]
    if not lacking or not new:
        return None
    every = Option("columns", [*dict.fromkeys([*(column.name for column in selected), *new])])
    renamed = Option("names", list(first)) + " and " + Option("header", True)
    cause = f"the file lacks the columns {lacking} and has the new columns {new}: {headers}pass "
    return cause + every + " if they are different columns, or " + renamed + " if they were renamed"


def too_late(types: Mapping[str, str], selected: Sequence[Column]) -> str:
    """The cause for a file that adds columns, of these `types`, after the columns were settled."""
    read = [column.name for column in selected]
    cause = f"the file has the new columns {list(types)}, and the files are too many to look into all at the start; "
    wider = Option("columns", [*read, *types]) + " and " + Option("types", dict(types))
    return cause + "pass " + wider + " to read them, or " + Option("columns", read) + " to leave them out"
