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


def infer_parser(payloads: Sequence[bytes]) -> ExampleParser:
    """An exhaustive parser for records like these, with features, and then feature lists, in the order of their names.

    A feature with one value wherever it is set is a scalar, nullable if it is not set everywhere. One with the same
    larger number of values everywhere has a fixed shape, given `RECORDS_FOR_A_SHAPE` records. Any other is a `VarLen`.
    Bytes are never taken for text. A feature that is never set has no known type, and becomes nullable bytes.

    Raises RecordError unless most records are Examples or SequenceExamples. A few that are not, or that give a feature
    another type than most do, are left for the parser to report or skip.
    """
    context: defaultdict[bytes, list[_Form]] = defaultdict(list)
    lists: defaultdict[bytes, list[list[_Form]]] = defaultdict(list)
    errors = []
    for index, payload in enumerate(payloads):
        try:
            features, feature_lists = _decode(index, payload)
        except RecordError as error:
            errors.append(error)
            continue
        for key, feature in features.items():
            context[key].append(_form(feature))
        for key, feature_list in feature_lists.items():
            lists[key].append([_form(feature) for feature in feature_list.features])
    records = len(payloads) - len(errors)
    if errors and len(errors) >= records:
        raise errors[0]
    return ExampleParser(
        {key.decode(): _choose(forms, len(forms), records) for key, forms in sorted(context.items())},
        {
            key.decode(): _choose([form for forms in rows for form in forms], len(rows), records)
            for key, rows in sorted(lists.items())
        },
        exhaustive=True,
    )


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


def _choose(forms: list[_Form], records_with_key: int, records: int) -> Feature:
    counts = Counter(forms)
    kinds = Counter(kind for kind, _ in forms if kind)
    if not kinds:
        return FixedLen("bytes", nullable=True)
    kind = kinds.most_common(1)[0][0]
    dtype, lengths = _DTYPES[kind], {length for found, length in counts if found == kind}
    everywhere = records_with_key == records and (None, 0) not in counts
    if lengths == {1}:
        return FixedLen(dtype, nullable=not everywhere)
    if everywhere and len(lengths) == 1 and 0 not in lengths and records >= RECORDS_FOR_A_SHAPE:
        return FixedLen(dtype, (*lengths,))
    return VarLen(dtype)
