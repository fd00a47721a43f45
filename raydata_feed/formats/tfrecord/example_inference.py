"""The features of Examples, worked out from a sample of them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

from raydata_feed.formats.tfrecord.example import FOREIGN_MESSAGE, MALFORMED_MESSAGE, ExampleParser, RecordError
from raydata_feed.formats.tfrecord.example_encoding import message_class
from raydata_feed.formats.tfrecord.features import Feature, FixedLen, VarLen
from raydata_feed.ordering import RECORDS_FOR_A_SHAPE

_DTYPES = {"bytes_list": "bytes", "float_list": "float32", "int64_list": "int64"}

_Form: TypeAlias = tuple[str | None, int]  # a Feature's kind and its number of values
_Key: TypeAlias = tuple[bool, bytes]  # whether it is a feature list's, and its name


class Tally:
    """The kinds and lengths that each feature has had in some Examples."""

    def __init__(self) -> None:
        self.records = 0
        self._forms: defaultdict[_Key, Counter[_Form]] = defaultdict(Counter)
        self._holders: Counter[_Key] = Counter()  # the records that have each key

    def add(self, payload: bytes, index: int = 0) -> None:
        """Raises RecordError, with this `index`, for what is no Example."""
        features, feature_lists = _decode(index, payload)
        self.records += 1
        for key, feature in features.items():
            self._forms[False, key][_form(feature)] += 1
            self._holders[False, key] += 1
        for key, feature_list in feature_lists.items():
            self._forms[True, key].update(map(_form, feature_list.features))
            self._holders[True, key] += 1

    def parser(self) -> ExampleParser:
        """An exhaustive parser for such records, with features, and then feature lists, in the order of their names.

        A feature with one value wherever it is set is a scalar, nullable if it is not set everywhere. One with the same
        larger number of values everywhere has a fixed shape, given `RECORDS_FOR_A_SHAPE` records. Any other is a
        `VarLen`. Bytes are never taken for text. A feature that is never set has no known type, and becomes nullable
        bytes. One that has both bytes and numbers takes the commoner, and the parser reports the other records.
        """
        parts: tuple[dict[str, Feature], ...] = {}, {}
        for (listed, key), forms in sorted(self._forms.items()):
            parts[listed][key.decode()] = _choose(forms, self._holders[listed, key], self.records)
        return ExampleParser(*parts, exhaustive=True)


def tally_of(payloads: Sequence[bytes]) -> Tally:
    """Raises RecordError unless most records are Examples or SequenceExamples. A few others are left to the parser."""
    tally, errors = Tally(), []
    for index, payload in enumerate(payloads):
        try:
            tally.add(payload, index)
        except RecordError as error:
            errors.append(error)
    if errors and len(errors) >= tally.records:
        raise errors[0]
    return tally


def lenient(parser: ExampleParser) -> ExampleParser:
    """A parser with the same columns and types, in which a scalar may be missing and a float may be an integer."""

    def relaxed(feature: Feature) -> Feature:
        dtype = "number" if feature.dtype == "float32" else feature.dtype
        if isinstance(feature, VarLen):
            return VarLen(dtype)
        return FixedLen(dtype, feature.shape, nullable=not feature.shape)

    parts = (
        {name: relaxed(each) for name, each in part.items()} for part in (parser.features, parser.sequence_features)
    )
    return ExampleParser(*parts, exhaustive=True)


def _decode(index: int, payload: bytes) -> tuple[dict[bytes, Any], dict[bytes, Any]]:
    """A record's features and feature lists by key."""
    from google.protobuf.message import DecodeError

    try:
        message = message_class("SequenceExample").FromString(bytes(payload))
        parts = message.context.entries, message.feature_lists.entries
        features, lists = ({entry.key: entry.value for entry in entries} for entries in parts)
        names = b"\0".join([b"", *features, *lists]).decode()
    except (DecodeError, UnicodeDecodeError):
        raise RecordError(index, MALFORMED_MESSAGE) from None
    # A message that holds Examples parses as one, with keys that are messages themselves and have no value.
    if "\0\n" in names and any(e.key[:1] == b"\n" and not e.HasField("value") for part in parts for e in part):
        raise RecordError(index, FOREIGN_MESSAGE)
    if not features.keys() - {b""} and not lists.keys() - {b""}:
        message.DiscardUnknownFields()
        if message.ByteSize() < len(payload):
            raise RecordError(index, FOREIGN_MESSAGE)
    return features, lists


def _form(feature: Any) -> _Form:
    kind = feature.WhichOneof("kind")
    return kind, len(getattr(feature, kind).value) if kind else 0


def _choose(forms: Counter[_Form], records_with_key: int, records: int) -> Feature:
    kinds: Counter[str] = Counter()
    for (kind, _), count in forms.items():
        if kind:
            kinds[_DTYPES[kind]] += count
    if not kinds:
        return FixedLen("bytes", nullable=True)
    dtype = kinds.most_common(1)[0][0]
    read = {dtype} if dtype == "bytes" else kinds.keys() - {"bytes"}
    lengths = {length for kind, length in forms if kind and _DTYPES[kind] in read}
    dtype = "number" if len(read) > 1 else dtype
    everywhere = records_with_key == records and (None, 0) not in forms
    if lengths == {1}:
        return FixedLen(dtype, nullable=not everywhere)
    if everywhere and len(lengths) == 1 and 0 not in lengths and records >= RECORDS_FOR_A_SHAPE:
        return FixedLen(dtype, (*lengths,))
    return VarLen(dtype)
