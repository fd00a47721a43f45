"""TFRecord files as a source: Examples, SequenceExamples or raw records. Both CRCs of every record are checked."""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa

from raydata_feed.checks import boolean
from raydata_feed.errors import Option
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.records.framing import Records, binary_column
from raydata_feed.formats.records.source import Decoded, RecordSource
from raydata_feed.formats.tfrecord.example import ExampleParser, RecordError
from raydata_feed.formats.tfrecord.example_inference import infer_parser
from raydata_feed.formats.tfrecord.features import Feature
from raydata_feed.formats.tfrecord.framing import HEADER, TRAILER, TFRecordFraming
from raydata_feed.storage.listing import Paths

_RAW = pa.schema([("record", pa.large_binary())])


class TFRecordSource(RecordSource):
    """Features are inferred from the first records of a few files unless given. `raw` gives the column `record`."""

    kind = "read_tfrecord"

    def __init__(
        self,
        paths: Paths,
        features: Mapping[str, Feature] | None = None,
        sequence_features: Mapping[str, Feature] | None = None,
        raw: bool = False,
        *,
        on_error: OnError = "raise",
        key_column: str | None = None,
        scan: bool = True,
    ):
        declared = features is not None or sequence_features is not None
        boolean("raw", raw)
        if raw and declared:
            raise ValueError(
                Option("raw", True) + " leaves records unparsed, so it takes no features; pass one or the other"
            )
        self.parser = ExampleParser(features, sequence_features) if declared else None
        if self.parser and not len(self.parser.schema):
            raise ValueError(
                "no feature is given; name at least one, or pass " + Option("features", None) + " to infer them"
            )
        super().__init__(paths, TFRecordFraming(), on_error=on_error, key_column=key_column, scan=scan)
        if not raw and not declared:
            self.parser = self._infer()
        self.set_columns(self.parser.schema if self.parser else _RAW)

    def decode(self, records: Records) -> Decoded:
        starts, stops = records.starts + HEADER, records.stops - TRAILER
        if self.parser is None:
            return Decoded(pa.RecordBatch.from_arrays([binary_column(records.data, starts, stops)], schema=_RAW))
        rows, errors = self.parser.parse(records.data, starts, stops, skip=True)
        return Decoded(rows, [(error.index, error.cause) for error in errors])

    def _infer(self) -> ExampleParser:
        records = self.first_records()
        bounds = zip(records.starts.tolist(), records.stops.tolist(), strict=True)
        try:
            return infer_parser([records.data[start + HEADER : stop - TRAILER].tobytes() for start, stop in bounds])
        except RecordError as error:
            raise self.error(int(records.shards[error.index]), int(records.offsets[error.index]), error.cause) from None
