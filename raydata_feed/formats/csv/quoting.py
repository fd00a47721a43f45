"""Whether a file's quotes enclose values. Many files, most of them TSV, are written with no quoting at all."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from raydata_feed.formats.csv.columns import BYTES, Column
from raydata_feed.formats.csv.decoding import Decoder, Outcome
from raydata_feed.formats.csv.encoding import Encoding
from raydata_feed.formats.csv.framing import QUOTES_OR_TEXT, Dialect
from raydata_feed.formats.csv.layout import Layout, Unclear
from raydata_feed.formats.records.framing import Records
from raydata_feed.storage.base import Ints

_FEW = 10
# Fields of a TSV file: one with a doubled quote inside quotes, one with a quote in bare text, and one all in quotes.
_DOUBLED = re.compile(rb'(?<![^\t\r\n])"[^"\t\r\n]*""')
_BARE = re.compile(rb'(?<![^\t\r\n])(?!\xef\xbb\xbf) *[^"\t\r\n ][^"\t\r\n]*"')
_ENCLOSED = re.compile(rb'(?<![^\t\r\n])"[^"\t\r\n]+"(?![^\t\r\n])')


def doubts_quotes(
    dialect: Dialect, names: Sequence[str], encoding: Encoding, sample: Records, layouts: Sequence[Layout], which: Ints
) -> bool:
    """Whether a quoted value that looks like several rows is to be refused.

    It is not where the sample shows a writer that quotes, except with tabs, which text does not hold by chance.
    Raises `Unclear`, with the index of a record, for a TSV file that has quotes both as text and around a value.
    """
    in_headers = sum(layouts[index].header.count(dialect.quote) for index in which[sample.offsets == 0].tolist())
    if np.count_nonzero(sample.data == dialect.quote) == in_headers:
        return True
    data, tabs = sample.data.tobytes(), dialect.delimiter == ord("\t")
    raw = Decoder(dialect, [Column(name, BYTES, encoding) for name in names], doubts_quotes=True)
    parsed = raw.parse(sample, layouts, which)
    values = b"".join(array.buffers()[2] for array in raw.arrays(parsed, sample.data))
    needed = any(mark in values for mark in (dialect.delimiter, *b"\r\n"))
    if tabs and not needed and not _DOUBLED.search(data) and _BARE.search(data) and (found := _ENCLOSED.search(data)):
        value = found[0][:60].decode(encoding.parsed, "replace")
        cause = f"the file has quotes within bare text, so it is unclear whether those in {value!r} enclose a value; "
        raise Unclear(cause + QUOTES_OR_TEXT, int(np.searchsorted(sample.stops, found.start(), "right")))
    habitual = (parsed.outcomes == Outcome.HOLDS_ROWS).sum() > parsed.rows + _FEW  # stray quotes are the exception
    return tabs or not (needed or habitual)
