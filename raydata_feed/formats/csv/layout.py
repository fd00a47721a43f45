"""What a file's first lines mean: its delimiter, the titles to pass over, and the header.

Where two readings are likely and would give different rows, this raises `Unclear` rather than choose.
"""

from __future__ import annotations

import codecs
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

from raydata_feed.errors import DOTS, Option
from raydata_feed.formats.csv.encoding import Encoding
from raydata_feed.formats.csv.framing import Dialect, Head
from raydata_feed.formats.csv.likeness import like_its_column
from raydata_feed.formats.csv.spelling import is_placeholder

LINES = 100  # that are looked at
COLUMN_LIMIT = 250_000
_DELIMITERS = "\t;,|"  # in the order that settles a tie: commas also occur in numbers, and bars in text
_DECLARED = re.compile(rb'(?:\xef\xbb\xbf)?"?sep=([^\w\r\n"\x80-\xff])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_VALUE = re.compile(r"[-+]?[.,]?\d[\d.,:/'T -]*(?:[eE][-+]?\d+|Z)?|true|false", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,' ]*\d(?:[eE][-+]?\d+)?")
_ABSENT = re.compile(r"|[-?.]|#?n/?a|null|none|nan|[-+]?inf", re.IGNORECASE)
_HEADER, _NO_HEADER, _SKIP = Option("header", True), Option("header", False), Option("skip_rows")


class Unclear(Exception):
    """Its arguments are the cause and the offset."""


class Layout(NamedTuple):
    """How one file holds its columns."""

    names: tuple[str, ...]
    most: int  # fields in a record; those past `names` must be empty
    body: int  # the offset past the titles and the header
    header: bytes  # without its line end
    trim: bool


class _Line(NamedTuple):
    start: int
    stop: int
    fields: list[str]  # as they stand
    cells: list[str]  # stripped
    apart: bool  # whether an empty row comes before it

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def wordy(self) -> bool:
        return not any(map(_VALUE.fullmatch, self.cells))

    def unclear(self, cause: str) -> Unclear:
        return Unclear(f"this line ({repr(self.cells[:6])[1:-1][:120]}) " + cause, self.start)


@dataclass(frozen=True)
class Rules:
    """What the caller has said about the files."""

    names: tuple[str, ...] | None
    header: bool | None
    skip_rows: int | None
    quote: int
    trim: bool | None
    encoding: Encoding
    markers: tuple[str, ...]

    @property
    def headed(self) -> bool:
        return self.names is None if self.header is None else self.header

    def delimiter(self, head: Head) -> int:
        """The one that the file declares, or else the one that cuts most of its lines alike."""
        if declared := _DECLARED.match(head.data):
            return declared[1][0]
        scores = {}
        for delimiter in map(ord, _DELIMITERS):
            lines = self._lines(head, Dialect(delimiter, self.quote))
            widths = [len(line.cells) for line in lines]
            titles = next((index for index, width in enumerate(widths) if width > 1), len(widths))
            width = self._width(lines)
            count = sum(
                found == width or (found > width and not any(line.cells[width:]))
                for found, line in zip(widths, lines, strict=True)
            )
            if width > 1 and titles <= 3 * count and (not titles or len(widths) - titles <= 2 * count):
                scores[delimiter] = count
        if scores:
            return max(scores, key=scores.__getitem__)
        lines = self._lines(head, Dialect(ord(" "), self.quote))
        rows = [[cell for cell in line.cells if cell] for line in lines]
        single = self.names is not None and len(self.names) == 1
        table = list(zip(*rows, strict=True)) if len(rows) > 1 and len(set(map(len, rows))) == 1 else []
        if not single and len(table) > 1 and any(all(map(_VALUE.fullmatch, column[1:])) for column in table):
            fix = Option("delimiter", " ") + " if they separate columns, or " + Option("delimiter", ",")
            cause = "the lines hold no comma, semicolon, tab or bar, but spaces; pass "
            raise Unclear(cause + fix + " if there is one column", lines[0].start)
        # One column. A delimiter that it lacks keeps its values whole, but only where the caller says that it is one.
        return next((ord(mark) for mark in _DELIMITERS if single and mark.encode() not in head.data), ord(","))

    def layout(self, head: Head, dialect: Dialect, model: Layout | None) -> Layout | None:
        """None for a file with no line. `model` is the first file's layout, unless this is that file."""
        lines = self._lines(head, dialect)
        if not lines:
            return None
        width = len(model.names) if model and not self.headed else self._width(lines)
        known = model.names if model and self.names is None and self.headed else self.names
        found = next((index for index, line in enumerate(lines) if known and _spells(line, known)), None)
        if self.headed:
            start = found if found is not None and self.skip_rows is None else self._titles(lines, width)
            self._check_titles(lines[:start], lines[start], lines[start + 1 :])
        else:
            start = self._leading_text(lines, width)
        first, rest = lines[start], lines[start + 1 :]
        if len(first.cells) > COLUMN_LIMIT:
            cause = f"this line has more fields than the limit of {COLUMN_LIMIT:,} columns"
            raise Unclear(f"{cause}; check that the file is CSV, and has line ends", first.start)
        # `names` may repeat a header that the files have, if in the same order.
        named = self.header is None and self.names is not None and _spells(first, self.names)
        headed = self.headed or named
        if self.header is None and not headed and first.filled == width and self._heads(first, rest):
            fix = _HEADER + " to replace it with " + Option("names") + ", or " + _NO_HEADER + " if it is a row"
            raise first.unclear("looks like a header; pass " + fix)
        if self.header is None and self.names is None and model is None:
            self._check_header(first, rest, width)
        rows = rest if headed else lines[start:]

        if self.names is not None and not named:
            names = self.names
        elif headed and self.names is None:
            names = self._names(first, rows, model)
        elif self.names is not None:
            spelled = {name.casefold(): name for name in self.names}
            names = tuple(spelled[cell.casefold()] for cell in first.cells if cell)
        else:
            names = tuple(f"column_{index + 1}" for index in range(width))
        # A delimiter may end every line, or every line but the header.
        usual = Counter(len(line.cells) for line in rows).most_common(1)
        spare = max(usual[0][0] if usual else 0, len(first.cells) * headed, len(names)) - len(names)
        if model:  # files that start alike must be read alike, since one is not looked into if it starts as the model
            spare = max(spare, model.most - len(model.names))
        trim = self.trim
        if trim is None:
            trim = (model.trim if model else _padded(rows)) or (headed and _padded([first]))
        header = head.data[first.start : first.stop].removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
        body = first.stop if headed else first.start
        return Layout(names, len(names) + spare, body, header if headed and len(names) > 1 else b"", trim)

    def _lines(self, head: Head, dialect: Dialect) -> list[_Line]:
        """The first lines that are not empty, after those that the caller or the file says to pass over."""
        starts, stops = head.frame(dialect)
        lines: list[_Line] = []
        apart = False
        skip = max(self.skip_rows or 0, bool(_DECLARED.match(head.data)))
        for start, stop in islice(zip(starts, stops, strict=True), skip, None):
            record = head.data[start:stop] if start else head.data[:stop].removeprefix(codecs.BOM_UTF8)
            if record.strip(b" \t\r\n" + bytes([dialect.delimiter])):
                split = dialect.split(record)[: COLUMN_LIMIT + 1]
                fields = [field.decode(self.encoding.parsed, "surrogateescape") for field in split]
                lines.append(_Line(int(start), int(stop), fields, [field.strip() for field in fields], apart))
                apart = False
            else:
                apart = True
            if len(lines) == LINES:
                break
        return lines

    def _width(self, lines: Sequence[_Line]) -> int:
        """The usual number of fields, leaving aside lines of one, which may be titles."""
        counts = Counter(len(line.cells) for line in lines if len(line.cells) > 1)
        if self.names is not None:
            return len(self.names) if max(counts, default=1) >= len(self.names) else 1
        return max(counts, key=lambda width: (counts[width], width), default=1)

    def _titles(self, lines: Sequence[_Line], width: int) -> int:
        """The number of lines above the header."""
        if self.skip_rows is not None:
            return 0
        # The header is sure where words stand above numbers.
        sure = next((at for at in range(min(len(lines), 30)) if self._heads(lines[at], lines[at + 1 :])), 0)
        # An empty row sets the header apart from titles, unless every line comes after one.
        apart = lines[sure].apart and not (len(lines) > sure + 2 and all(line.apart for line in lines[1:]))
        for index, (line, below) in enumerate(pairwise(lines)):
            if line.filled == width > 1 and any(_spells(later, line.cells) for later in lines[index + 1 : sure + 1]):
                return index  # exports pasted together, each with its header
            count, remark = len(line.cells), line.cells[0].startswith("#")
            lone = line.filled == 1 and bool(line.cells[0])
            if width > 1 and (count == 1 or (remark and count != width)):
                continue
            # With two columns, "name," may as well be a header with a blank name.
            if lone and (width > 2 or (width == 2 and below.apart)) and (below.wordy or index < sure):
                continue
            if index < sure and (count != width or 2 * line.filled <= width or remark or apart):
                continue
            if count < width and any(later.apart and later.wordy for later in lines[index + 1 : index + 8]):
                continue
            return index
        return len(lines) - 1

    def _check_titles(self, titles: Sequence[_Line], header: _Line, rows: Sequence[_Line]) -> None:
        """Refuses to pass over lines that are made like the rows below the header."""
        width = len(header.cells)
        rows = [row for row in rows[:20] if len(row.cells) >= width and row.cells != header.cells]
        if not titles or not rows:
            return
        columns = ({self._kind(row.cells[index]) for row in rows} - {"absent"} for index in range(width))
        kinds = {index: found for index, found in enumerate(columns) if found and "text" not in found}
        least = max(min(row.filled for row in rows), width // 2 + 1)
        alike = [
            line
            for line in titles
            if len(line.cells) >= width >= line.filled >= least
            and not line.cells[0].startswith("#")
            and all(self._kind(line.cells[index]) in {*found, "absent"} for index, found in kinds.items())
        ]
        # Above two columns, a single line such as "Year,2024" is a title.
        if len(alike) > (width <= 2 and 0 not in kinds):
            fix = _SKIP + " with the number of lines above the header if they are titles, or " + Option("skip_rows", 0)
            fix += " if the file's first line is its header; a header that differs needs a file of its own"
            raise alike[0].unclear(f"looks like a row, but lies above the header {header.cells[:6]}; pass " + fix)

    def _kind(self, cell: str) -> str:
        if self._absent(cell):
            return "absent"
        return "number" if _NUMBER.fullmatch(cell) else "date or flag" if _VALUE.fullmatch(cell) else "text"

    def _leading_text(self, lines: Sequence[_Line], width: int) -> int:
        """The number of titles in a file with no header, where only a line that cannot be a row is one."""
        if self.skip_rows is not None or width == 1:
            return 0
        for index, line in enumerate(lines):
            if len(line.cells) >= width or not (line.cells[0].startswith("#") or (len(line.cells) == 1 and line.wordy)):
                return index
        return 0

    def _heads(self, line: _Line, below: Sequence[_Line]) -> bool:
        """Whether a line of words stands above a column of numbers."""
        return line.wordy and not all(map(self._absent, self._over_numbers(line, below)))

    def _over_numbers(self, line: _Line, below: Sequence[_Line]) -> list[str]:
        """The cells that are no numbers, but stand above a column of them."""
        rows = [row.cells for row in below[:20] if len(row.cells) >= len(line.cells) and row.cells != line.cells]
        found = []
        for index, cell in enumerate(line.cells):
            if cell and not _VALUE.fullmatch(cell):
                values = [row[index] for row in rows if not self._absent(row[index])]
                if values and all(map(_VALUE.fullmatch, values)):
                    found.append(cell)
        return found

    def _absent(self, cell: str) -> bool:
        return cell in self.markers or bool(_ABSENT.fullmatch(cell))

    def _check_header(self, first: _Line, rest: Sequence[_Line], width: int) -> None:
        """Refuses a line that was taken for the header, but may as well be a row or a title."""
        over = self._over_numbers(first, rest)
        words = sum(not (self._absent(cell) or is_placeholder(cell)) for cell in over)
        # Words above numbers speak for a header, unless they only stand for a missing number, as "unknown" does.
        in_doubt = 2 * words <= len(first.cells)
        if (over and not words) or (in_doubt and _signs_of_a_row(first, rest, weak=not words) >= max(words, 1)):
            fix = Option("names", [DOTS]) + " or " + _NO_HEADER + " if the file has no header, " + _HEADER
            fix += " if this is it, or " + _SKIP + " or " + Option("delimiter") + " if it is a title or is cut wrongly"
            raise first.unclear("looks like a row, not a header; pass " + fix)
        if len(rest) > 2 and rest[0].cells != first.cells and self._heads(rest[0], rest[1:]):
            fix = _SKIP + " with the number of lines above the header, or " + Option("names") + " and " + _SKIP
            fix += " to pass over both, or " + _HEADER + " if it is a row"
            raise rest[0].unclear("looks like a second header; pass " + fix)
        if width == 2 and not first.cells[1] and rest and rest[0].filled == 2 and rest[0].wordy:
            fix = _SKIP + " if it is a title, or " + _HEADER + " if it is the header"
            raise first.unclear("names one column of two; pass " + fix)
        # "names", then "Smith, John", "Doe, Jane": a title and a header, or one column whose commas are not quoted.
        if first.start and not first.apart and not words and self.skip_rows is None and _padded([first]):
            fix = _SKIP + " if the lines above are titles, or " + Option("delimiter", "\t")
            raise first.unclear("has more fields than the first; pass " + fix + " if the file has one column")

    def _names(self, header: _Line, rows: Sequence[_Line], model: Layout | None) -> tuple[str, ...]:
        """A blank name is `column_N`, and a repeated one ends in `_2`. Empty columns at the end are left out."""
        cells, names = list(header.cells), dict[str, None]()
        for cell in cells:
            if re.search("[\udc80-\udcff]", cell):
                raise Unclear(self.encoding.refusal(cell.encode(errors="surrogateescape")), header.start)
        while len(cells) > 1 and not cells[-1]:
            last = len(cells) - 1
            if f"column_{last + 1}" in model.names if model else any(any(row.cells[last : last + 1]) for row in rows):
                break
            cells.pop()
        if model:  # a name in another letter case is the same column
            spelled = {name.casefold(): name for name in sorted(set(model.names) - set(cells))}
            known = set(model.names)
            cells = [cell if cell in known else spelled.get(cell.casefold(), cell) for cell in cells]
        given = set(cells)
        for index, cell in enumerate(cells):
            name = stem = cell or f"column_{index + 1}"
            number = 1
            while name in names or (name != cell and name in given):
                number += 1
                name = f"{stem}_{number}"
            names[name] = None
        return tuple(names)


def _signs_of_a_row(first: _Line, rest: Sequence[_Line], *, weak: bool) -> int:
    """The cells that are numbers or are made like their column.

    With `weak`, what headers may have too also counts: sentences, and cells that the rows repeat.
    """
    others = [row.cells for row in rest if row.cells != first.cells]
    alike = sum(
        bool(_VALUE.fullmatch(cell)) or like_its_column(cell, index, others, sentences=weak)
        for index, cell in enumerate(first.cells)
    )
    repeats = sum(any(cell and cell == value for cell, value in zip(first.cells, row, strict=False)) for row in others)
    return alike + (weak and repeats > 1)


def _spells(line: _Line, names: Sequence[str]) -> bool:
    """Whether a line holds just these names, in any order and letter case."""
    cells = [cell.casefold() for cell in line.cells[: len(names)]]
    return line.filled == len(names) and sorted(cells) == sorted(name.casefold() for name in names)


def _padded(lines: Sequence[_Line]) -> bool:
    """Whether nearly every delimiter has a space beside it, as in `a, b` and in aligned columns."""
    pairs = [(left, right) for line in lines for left, right in pairwise(line.fields) if right]
    spaced = sum(right.startswith(" ") or left.endswith(" ") for left, right in pairs)
    return spaced > 0.8 * len(pairs)
