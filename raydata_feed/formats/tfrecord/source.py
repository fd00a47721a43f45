"""TFRecord files as a source: Examples, SequenceExamples or raw records. Both CRCs of every record are checked."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa

from raydata_feed.checks import boolean
from raydata_feed.columns.types import same_sizes
from raydata_feed.errors import OR_SKIP, Option
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.records.framing import Records, binary_column
from raydata_feed.formats.records.small_data import SmallData
from raydata_feed.formats.records.source import Decoded, RecordSource
from raydata_feed.formats.source import Source
from raydata_feed.formats.tfrecord.example import ExampleParser, RecordError
from raydata_feed.formats.tfrecord.example_inference import Tally, lenient, tally_of
from raydata_feed.formats.tfrecord.features import Feature
from raydata_feed.formats.tfrecord.framing import HEADER, TRAILER, TFRecordFraming
from raydata_feed.storage.listing import Paths

_KEPT_FIXES = 1024
_RAW = pa.schema([("record", pa.large_binary())])


class TFRecordSource(RecordSource):
    """Unless they are given, features are inferred: from all of small data, or the first records of a few files.

    `raw` gives the column `record`.
    """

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
            self._tally = self._sample_tally()
            self.parser = sampled = self._tally.parser()
            if small := SmallData.of(self):
                self.parser = self._widened(sampled, small)
            widened = self.parser is not sampled
            if widened and (on_error == "skip" or not same_sizes(sampled.schema, self.parser.schema)):
                self.changed_since_version_1 = "its features now fit all its records, and not only the first"
            self._lenient = lenient(self.parser)
            self._fixes: dict[str, str] = {}  # by cause
        self.set_columns(self.parser.schema if self.parser else _RAW)

    def skipping_as_version_1(self) -> Source:
        if self.on_error != "skip" or self.parser is None:
            return self
        source = copy.copy(self)
        source._lenient = self.parser
        return source

    def decode(self, records: Records) -> Decoded:
        starts, stops = records.starts + HEADER, records.stops - TRAILER
        if self.parser is None:
            return Decoded(pa.RecordBatch.from_arrays([binary_column(records.data, starts, stops)], schema=_RAW))
        rows, errors = self.parser.parse(records.data, starts, stops, skip=True)
        if not errors or not self.parser.exhaustive:
            return Decoded(rows, [(error.index, error.cause) for error in errors])
        # Not from the start, since columns that may have gaps cost time and memory.
        rows, errors = self._lenient.parse(records.data, starts, stops, skip=True)
        return Decoded(rows, [(error.index, self._with_fix(error, records)) for error in errors])

    def _with_fix(self, error: RecordError, records: Records) -> str:
        """The cause of a record that differs from the inferred features, and the features that would read it."""
        if (known := self._fixes.get(error.cause)) is not None:
            return known
        tally, payload = copy.deepcopy(self._tally), _payload(records, error.index)
        try:
            tally.add(payload)
        except RecordError:
            return error.cause
        wider = tally.parser()
        if wider.misfits(payload, np.array([0]), np.array([len(payload)])):
            fix = "; no one dtype holds both, so leave the feature out of " + Option("features") + OR_SKIP
        else:
            fix = "; pass " + Option("features", wider.features)
            if wider.sequence_features:
                fix += " and " + Option("sequence_features", wider.sequence_features)
        if len(self._fixes) < _KEPT_FIXES:
            self._fixes[error.cause] = error.cause + fix
        return error.cause + fix

    def _widened(self, parser: ExampleParser, small: SmallData) -> ExampleParser:
        """Tallies the records that the sample's features do not fit, until the features change no more."""
        for records in small:
            while misfits := parser.misfits(records.data, records.starts + HEADER, records.stops - TRAILER):
                for index in misfits:
                    with suppress(RecordError):  # it is reported when it is read
                        self._tally.add(_payload(records, index))
                wider = self._tally.parser()
                if (wider.features, wider.sequence_features) == (parser.features, parser.sequence_features):
                    break
                parser = wider
        return parser

    def _sample_tally(self) -> Tally:
        records = self.first_records()
        try:
            return tally_of([_payload(records, index) for index in range(len(records.starts))])
        except RecordError as error:
            raise self.error(int(records.shards[error.index]), int(records.offsets[error.index]), error.cause) from None


def _payload(records: Records, index: int) -> bytes:
    return records.data[records.starts[index] + HEADER : records.stops[index] - TRAILER].tobytes()
