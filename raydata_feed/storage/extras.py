"""What to tell a user who lacks one of the package's extras."""

from __future__ import annotations


def needs_extra(what: str, extra: str) -> str:
    """The package is not on PyPI, so the command names a folder or a wheel, and never the package."""
    return (
        f"{what} needs the extra {extra!r}. Run pip install '.[{extra}]' in raydata_feed's source folder, "
        "or put the path of its wheel in place of the dot"
    )
