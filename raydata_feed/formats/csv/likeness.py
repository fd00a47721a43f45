"""Whether a first line of text is made like the lines below it, and so may be a row rather than a header."""

from __future__ import annotations

import re
from collections.abc import Sequence

_SUFFIX = re.compile(r"\S\.([A-Za-z][A-Za-z0-9]{1,4})$")
_FORMS = {
    "address": re.compile(r"[a-z][a-z0-9]*://.+"),
    "email": re.compile(r"\S+@\S+\.\S+"),
    "path": re.compile(r"\S*[/\\]\S*[/\\]\S*|\S+/\S*\d\S*"),
    "digest": re.compile(r"(?=.*\d)(?:[0-9a-fA-F-]{8,}|[\w-]{20,})"),
    "json": re.compile(r"\[.*\]|\{.*\}"),
    "sentence": re.compile(r"(?:\S+ .*|[^\W\d]{2,})[.!\u3002]", re.DOTALL),
    "question": re.compile(r".+[?\uff1f]", re.DOTALL),
    "prose": re.compile(r"(?:\S+\s+){6}.*", re.DOTALL),
}
_SENTENCES = {"sentence", "question", "prose"}
_LOOKED_AT = 200  # characters of a cell


def like_its_column(cell: str, index: int, rows: Sequence[Sequence[str]], *, sentences: bool) -> bool:
    """Whether a first line's cell has a form that names do not have, and shares it with most of its column.

    Without `sentences`, those do not count, since a survey's header holds its questions.
    """
    for form in _forms(cell) - (set() if sentences else _SENTENCES):
        column = [row[index] for row in rows[:30] if len(row) > index and row[index]]
        if 2 * sum(form in _forms(value) for value in column) > len(column):
            return True
    return False


def _forms(cell: str) -> set[str]:
    if len(cell) > _LOOKED_AT:
        cell = cell[: _LOOKED_AT // 2] + cell[-_LOOKED_AT // 2 :]
    forms = {name for name, pattern in _FORMS.items() if pattern.fullmatch(cell)}
    if suffix := _SUFFIX.search(cell):
        forms.add("." + suffix[1].lower())
    if (numbered := re.sub(r"\d+", "0", cell)) != cell or "0" in cell:  # scan_017 is like scan_204, but not like col1
        forms.add(numbered)
    return forms
