"""What a WebDataset member's bytes become, by its extension."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import wrap
from raydata_feed.columns.infer import from_values
from raydata_feed.columns.origin import Rows
from raydata_feed.errors import Option
from raydata_feed.formats.webdataset.tar import SAMPLE_LIMIT
from raydata_feed.ordering import UNZIPPED_BATCH_BYTES

KEY = "__key__"
_TYPES = {"cls": pa.int64(), "txt": pa.large_string(), "text": pa.large_string(), "json": pa.large_string()}
_UNMEASURED_BYTES = 64 << 20
_FIX = "mend it, or pass " + Option("raw", True) + " to get its bytes"


class Values:
    """Converts the columns of rows whose members are still bytes. Other columns pass through."""

    def __init__(self, names: list[str], raw: bool):
        types = {name: None if raw else _TYPES.get(name.removesuffix(".gz").rpartition(".")[2]) for name in names}
        types |= {KEY: pa.large_string()} if KEY in names else {}
        self.schema = pa.schema([(name, type or pa.large_binary()) for name, type in types.items()])
        self._zipped = [] if raw else [name for name in names if name.rpartition(".")[2] == "gz"]

    def convert(self, rows: Rows) -> Iterator[tuple[Rows, list[tuple[int, str]]]]:
        """Batches of bounded size, each with the index in `rows` and the cause of every row that is left out."""
        start = 0
        while start < rows.num_rows:
            errors: dict[int, str] = {}
            part = self._inflate(rows.slice(start), errors) if self._zipped else rows
            count = part.num_rows
            for index, field in enumerate(self.schema):
                if field.type != pa.large_binary():
                    part = part.set_column(index, field, _typed(part.column(index), field, errors))
            if errors:
                part = part.take(wrap(np.delete(np.arange(count), list(errors))))
            yield part, [(start + index, cause) for index, cause in sorted(errors.items())]
            start += count

    def _inflate(self, rows: Rows, errors: dict[int, str]) -> Rows:
        """As many of the first rows as fit a batch."""
        columns = {name: rows.column(name) for name in self._zipped}
        values: dict[str, list[bytes | None]] = {name: [] for name in columns}
        count = size = 0
        while count < rows.num_rows and size < UNZIPPED_BATCH_BYTES:
            for name, column in columns.items():
                value = column[count].as_py()
                try:
                    value = value and _gunzip(value)
                except (OSError, EOFError, zlib.error) as error:
                    value, errors[count] = None, f"member {name!r} cannot be unzipped ({error}); " + _FIX
                values[name].append(value)
                size += len(value or b"")
            count += 1
        rows = rows.slice(0, count)
        for name, inflated in values.items():
            rows = rows.set_column(rows.schema.get_field_index(name), name, from_values(inflated, pa.large_binary()))
        return rows


def _gunzip(data: bytes) -> bytes:
    """A large member is measured before it is kept, so that one over the limit takes no memory."""
    parts, size = [], 0
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while part := file.read(64 << 10):
            if (size := size + len(part)) > SAMPLE_LIMIT:
                raise OSError(f"it holds more than the limit of {SAMPLE_LIMIT:,} bytes")
            if size <= _UNMEASURED_BYTES:
                parts.append(part)
        if size <= _UNMEASURED_BYTES:
            return b"".join(parts)
        file.seek(0)
        return file.read(size)


def _typed(column: pa.Array, field: pa.Field, errors: dict[int, str], first: int = 0) -> pa.Array:
    """Halves the column until the values at fault stand alone, and gives nulls for those."""
    import pyarrow.compute as pc

    try:
        text = column.cast(pa.large_string())
        if pc.any(pc.starts_with(text, "\ufeff")).as_py():
            text = pc.replace_substring_regex(text, "^\ufeff", "")
        return text if field.type == text.type else pc.ascii_trim_whitespace(text).cast(field.type)
    except pa.ArrowInvalid:
        if half := len(column) // 2:
            halves = _typed(column[:half], field, errors, first), _typed(column[half:], field, errors, first + half)
            return pa.concat_arrays(halves)
    value, wanted = column[0].as_py()[:40], "an integer" if field.type == pa.int64() else "UTF-8 text"
    if field.name == KEY:
        errors[first] = f"the key {value!r} is not UTF-8; rename the members, or leave {KEY!r} out of columns"
    else:
        errors.setdefault(first, f"member {field.name!r} holds {value!r}, which is not {wanted}; " + _FIX)
    return pa.nulls(1, field.type)
