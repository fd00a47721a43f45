"""What the way in which a column's values are written says about them: numbers with a few faults, lists, or text."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping


def _number(decimal: str, group: str) -> re.Pattern[str]:
    # A surrogate stands for a byte of a code page, such as its no-break space.
    whole = rf"\d{{1,3}}(?:[{group}'\u2019\u00a0\u202f \udca0\udc92]\d{{3}})+|\d+"
    digits = rf"(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"\s*[-+\u2212]?(?:(?:{digits})(?:e[-+]?\d+)?|nan|inf|infinity)\s*", re.IGNORECASE)


_VALUES = (_number(".", ","), _number(",", "."), re.compile(r"\s*(?:true|false)\s*", re.IGNORECASE))
# Placeholders, spreadsheet errors, totals and an accountant's negatives. Among numbers they are faults, however many.
_PLACEHOLDER = re.compile(
    r"\s*(?:[-?.*_\u2013\u2014]+|#[A-Z/0]+[!?]|#+|(?:(?:grand |sub)?totals?|sum):?|\([\d.,]+\)|[\d.,]+-"
    r"|#?n[./]?a\.?|null|none|nil|unknown|missing|undefined|error|tbd|not available)\s*",
    re.IGNORECASE,
)
_ALSO_A_NAME = re.compile(r"#|.*total.*|sum:?|missing|error", re.IGNORECASE)
_LONG_LIST = re.compile(r"\s*\d+(?:, ?\d+){2,}\s*")
_PAIR = re.compile(r"([0-9]{1,18}),(0|[1-9][0-9]{0,17})")
_TRIPLES = re.compile(r"[1-9]\d\d(?:,[1-9]\d\d)*")


def is_value(text: str) -> bool:
    """Whether it is a number in any spelling, or a boolean."""
    return any(pattern.fullmatch(text) for pattern in _VALUES)


def is_placeholder(text: str) -> bool:
    """Whether it stands for the lack of a number, and is no usual name for a column."""
    return bool(_PLACEHOLDER.fullmatch(text) and not _ALSO_A_NAME.fullmatch(text))


def strays(counts: Mapping[str, int]) -> set[str]:
    """The odd values in a column of numbers or booleans, given how often each value comes. None in a column of text."""
    odd: set[str] = set(counts)
    for pattern in _VALUES:
        others = {text for text in counts if not pattern.fullmatch(text)}
        odd = min(odd, others, key=lambda texts: sum(counts[text] for text in texts))
        if not odd:
            return odd
    if len(odd) == len(counts) or any(map(_LONG_LIST.fullmatch, odd)):
        return set()
    words = {text for text in odd if not _PLACEHOLDER.fullmatch(text)}
    faults, usual = sum(counts[text] for text in words), sum(counts.values()) - sum(counts[text] for text in odd)
    rare = (faults == 1 and usual >= 3) or 100 * faults <= usual
    # A word or two among many different numbers stand for the lack of one. Among a few, they are more categories.
    markers = len(words) <= 3 and faults < usual and len(counts) - len(odd) >= 12 * len(words)
    return odd if rare or markers else set()


def shows_decimals(values: Collection[str]) -> bool:
    """Whether numbers with decimal commas are written as no list of ids would be."""
    marked = [_PAIR.fullmatch(value) for value in values if "," in value]
    pairs = [match.groups() for match in marked if match]
    if len(pairs) < len(marked) or any(value.startswith(("-", "\u2212")) for value in values):
        return True  # a sign, an exponent, a thousands mark, or a zero after the comma as in 3,05
    places = {len(fraction) for _, fraction in pairs}
    fixed = len(places) == 1 and places != {1} and not any(map(str.isdigit, values))  # as prices are
    wholes, fractions = (max(map(int, parts)) for parts in zip(*pairs, ("1", "1"), strict=True))
    unlike = len(pairs) >= 10 and not fractions / 5 < wholes < fractions * 5  # the ids of a list share one range
    return fixed or unlike or any(whole == fraction for whole, fraction in pairs)


def may_be_pairs(values: Collection[str], delimiter: str, shown: bool) -> bool:
    """Whether values such as 3,10 may be lists. `shown`: some column of the file has decimal commas for sure."""
    if shows_decimals(values):
        return False
    fractions = [value.partition(",")[2] for value in values if "," in value]
    # No format for numbers writes both 3,10 and 3,1.
    uneven = len(set(map(len, fractions))) > 1 and any(len(each) > 1 and each[-1] == "0" for each in fractions)
    single = any(map(str.isdigit, values))
    if delimiter == ";":  # which is chosen because of decimal commas
        return uneven and single
    return uneven or (not shown and (single or delimiter == ","))


def may_be_triples(values: Collection[str]) -> bool:
    """Whether values such as 101,202 may be lists of ids of three digits, rather than numbers with thousands marks."""
    return all(_TRIPLES.fullmatch(value) for value in values if value[-1:].isdigit())
