"""Parses a column of serialized Examples or SequenceExamples."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from raydata_feed import checks
from raydata_feed.columns.buffers import offsets_of, unsliced, validity, wrap
from raydata_feed.columns.origin import Rows
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.tfrecord.example import ExampleParser
from raydata_feed.formats.tfrecord.features import Feature
from raydata_feed.stages.column_stage import ColumnStage, column_name
from raydata_feed.stages.stage import Context

_READER_ADVICE = "; pass raw=True to read the records as bytes"  # these records were read that way already


class ParseExample(ColumnStage):
    """Replaces a column of records with one column a feature, and keeps the other columns."""

    kind = "parse_example"
    typed_by_schema = True

    def __init__(
        self,
        column: str,
        features: Mapping[str, Feature] | None,
        sequence_features: Mapping[str, Feature] | None = None,
        on_error: OnError = "raise",
    ):
        checks.on_error(on_error)
        self.column, self.on_error = column_name(column), on_error
        self.parser = ExampleParser(features, sequence_features)
        if not len(self.parser.schema):
            raise ValueError('no feature is given; name at least one, such as {"label": FixedLen("int64")}')

    def check(self, schema: pa.Schema) -> None:
        self._check_bytes(schema, self.column)
        if shared := sorted(set(schema.names).intersection(self.parser.schema.names) - {self.column}):
            raise ValueError(
                f"the feature {shared[0]!r} has the name of a column that the rows have already; "
                "rename that column first, or leave the feature out"
            )

    def transform(self, rows: Rows, context: Context) -> Rows:
        place = rows.schema.get_field_index(self.column)
        records = rows.column(place).cast(pa.large_binary())
        offsets, valid = offsets_of(records), validity(records)
        keep = np.ones(len(records), np.bool_) if valid is None else valid
        present = np.flatnonzero(keep)
        data = records.buffers()[2] or b""
        parsed, errors = self.parser.parse(data, offsets[present], offsets[present + 1], skip=True)
        faults = [(int(present[error.index]), error.cause.removesuffix(_READER_ADVICE)) for error in errors]
        faults += [(index, "the record is missing") for index in np.flatnonzero(~keep).tolist()]
        for index, cause in sorted(faults):
            error = context.error(rows, index, f"parse_example of column {self.column!r}: {cause}")
            if self.on_error == "raise":
                raise error
            context.report.skip(error)
            keep[index] = False
        others = rows.remove_column(place)
        others = unsliced(others).filter(wrap(keep)) if faults else others
        columns, names = others.columns, others.schema.names
        columns[place:place], names[place:place] = parsed.columns, parsed.schema.names
        return pa.RecordBatch.from_arrays(columns, names=names)
