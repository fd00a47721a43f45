"""Rows to serialized tf.train.Example and SequenceExample messages, through the protobuf library."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydata_feed.formats.tfrecord.features import FLOAT32_OVERFLOW

_FLOAT32_UNDERFLOW = 2.0**-150  # the greatest magnitude that rounds to zero
_LISTS = (list, tuple)
_LIST_FOR_DTYPE = {"b": "int64_list", "i": "int64_list", "u": "int64_list", "f": "float_list"}
_LIST_FOR_DTYPE |= {"S": "bytes_list", "U": "bytes_list", "T": "bytes_list"}


def encode_example(context: Mapping[str, object], feature_lists: Mapping[str, object] | None = None) -> bytes:
    """Serializes a row. Equal rows give equal bytes, whatever the order of their keys.

    Integers and booleans are stored as int64, floats as float32, and text as UTF-8 bytes. A value may also be an array
    or a rectangular list of these, which is flattened. None leaves the feature out. An empty list has no type to store
    and reads as an absent feature; an empty array keeps its type. Any other value, or a number that does not fit,
    raises TypeError or ValueError with the column's name.

    A feature list is a list or array with one feature an element, all of one type; None leaves it out. A
    SequenceExample with no lists is an Example, byte for byte.
    """
    feature_lists = feature_lists or {}
    message = message_class("SequenceExample")()
    message.context.SetInParent()
    add = message.context.entries.add
    for name, key in _sorted_keys(context):
        value = context[name]
        if not _is_missing(value):
            _store(add(key=key).value, name, value)
    for name, key in _sorted_keys(feature_lists):
        elements = feature_lists[name]
        if elements is None:
            continue
        if not (isinstance(elements, list | tuple) or (isinstance(elements, np.ndarray) and elements.ndim)):
            raise TypeError(
                f"column {name!r} is of type {type(elements).__name__}, but a feature list is a list or array"
            )
        stored = message.feature_lists.entries.add(key=key).value
        stored.SetInParent()
        for element in elements:
            feature = stored.features.add()
            if not _is_missing(element):
                _store(feature, name, element)
        _settle_kind(name, stored.features, elements)
    return bytes(message.SerializeToString())


def encode_feature(name: str, value: object) -> bytes:
    """Serializes one value as a Feature message."""
    feature = message_class("Feature")()
    _store(feature, name, value)
    return bytes(feature.SerializeToString())


@functools.cache
def message_class(name: str) -> Any:
    """A message with TensorFlow's wire format. Its maps are ordered lists of entries, with bytes for keys."""
    from google.protobuf import message_factory

    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"raydata_feed.{name}"))


@functools.cache
def _pool() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool

    layout = {
        "BytesList": ["repeated bytes value"],
        "FloatList": ["packed float value"],
        "Int64List": ["packed int64 value"],
        "Feature": ["oneof BytesList bytes_list", "oneof FloatList float_list", "oneof Int64List int64_list"],
        "FeatureEntry": ["optional bytes key", "optional Feature value"],
        "Features": ["repeated FeatureEntry entries"],
        "FeatureList": ["repeated Feature features"],
        "FeatureListEntry": ["optional bytes key", "optional FeatureList value"],
        "FeatureLists": ["repeated FeatureListEntry entries"],
        "SequenceExample": ["optional Features context", "optional FeatureLists feature_lists"],
        "SerializedParts": ["optional bytes context", "optional bytes feature_lists"],  # the same on the wire
    }
    file = descriptor_pb2.FileDescriptorProto(name="raydata_feed/example.proto", package="raydata_feed")
    for name, declarations in layout.items():
        message = file.message_type.add(name=name)
        for number, declaration in enumerate(declarations, 1):
            label, type_name, field_name = declaration.split()
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if label in ("repeated", "packed") else field.LABEL_OPTIONAL
            if type_name in layout:
                field.type, field.type_name = field.TYPE_MESSAGE, f".raydata_feed.{type_name}"
            else:
                field.type = getattr(field, f"TYPE_{type_name.upper()}")
            if label == "packed":
                field.options.packed = True
            elif label == "oneof":
                field.oneof_index = 0
        if name == "Feature":
            message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()  # private, so that TensorFlow's own descriptors never meet these
    pool.AddSerializedFile(file.SerializeToString())
    return pool


def _sorted_keys(row: Mapping[str, object]) -> list[tuple[str, bytes]]:
    if not isinstance(row, Mapping):
        raise TypeError(f"a row is a dict of column names and values, but this is of type {type(row).__name__}")
    for name in row:
        if not isinstance(name, str):
            raise TypeError(f"column name {name!r} is of type {type(name).__name__}, but must be a str")
    return [(name, name.encode()) for name in sorted(row)]


def _settle_kind(name: str, features: Any, elements: Iterable[object]) -> None:
    """Gives a feature list's empty elements the type of the others, and refuses a mix of types."""
    kinds = {feature.WhichOneof("kind") for feature in features} - {None}
    if len(kinds) > 1:
        raise TypeError(f"column {name!r} mixes {' and '.join(sorted(kinds))}, but a feature list has one type")
    for kind in kinds:
        for feature, element in zip(features, elements, strict=True):
            if not _is_missing(element):
                getattr(feature, kind).SetInParent()


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, np.ndarray) and not value.ndim and np.ma.is_masked(value))


def _store(feature: Any, name: str, value: object) -> None:
    # Single Python values are most of what is written, and need none of the work below.
    if type(value) is int and -(2**63) <= value < 2**63:
        feature.int64_list.value.append(value)
    elif type(value) is float and (not value or _FLOAT32_UNDERFLOW < abs(value) < FLOAT32_OVERFLOW):
        feature.float_list.value.append(value)
    elif type(value) is bytes:
        feature.bytes_list.value.append(value)
    elif type(value) is np.ndarray and value.dtype.kind in "iuf" and value.itemsize <= 8:
        stored = getattr(feature, checked_kind(name, value))
        stored.SetInParent()
        stored.value.extend(value.ravel().tolist())
    else:
        kind, values = _flatten(name, value)
        feature.SetInParent()
        if kind:
            stored = getattr(feature, kind)
            stored.SetInParent()
            stored.value.extend(_checked_values(name, kind, values))


def _flatten(name: str, value: object) -> tuple[str | None, list[Any]]:
    """The Feature field that holds `value`, and its values in row-major order."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O" and not isinstance(value, bytes | str):
        if value.dtype.kind not in _LIST_FOR_DTYPE:
            raise _unsupported(name, str(value.dtype))
        if np.ma.is_masked(value):
            raise ValueError(f"column {name!r} has a masked value in an array, which a feature cannot hold; fill it")
        return _LIST_FOR_DTYPE[value.dtype.kind], np.ravel(value).tolist()
    values: list[Any] = [value]
    while values and all(_is_nested(item) for item in values):
        if len({len(item) for item in values}) > 1:
            raise ValueError(
                f"column {name!r} holds lists of different lengths, which one feature cannot keep apart; "
                "pad them, or write a SequenceExample"
            )
        values = [inner for item in values for inner in item]
    kinds = {_list_for_type(name, found) for found in set(map(type, values))}
    if "bytes_list" in kinds and len(kinds) > 1:
        raise TypeError(f"column {name!r} mixes numbers with text or bytes, but a feature has one type")
    return "float_list" if "float_list" in kinds else next(iter(kinds), None), values


def holds_lists(value: object) -> bool:
    """Whether `value` is a list or object array with lists or arrays in it. A tensor is not."""
    if isinstance(value, _LISTS) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1):
        return _is_nested(next((item for item in value if item is not None), None))
    return False


def _is_nested(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _list_for_type(name: str, found: type) -> str:
    if issubclass(found, int | np.integer | np.bool_) and not issubclass(found, np.timedelta64):
        return "int64_list"
    if issubclass(found, float | np.floating):
        return "float_list"
    if issubclass(found, str | bytes | bytearray | memoryview):
        return "bytes_list"
    raise _unsupported(name, found.__name__)


def checked_kind(name: str, numbers: NDArray[Any]) -> str:
    """The Feature field for an array of numbers. Raises ValueError for one that it cannot hold."""
    kind = _LIST_FOR_DTYPE[numbers.dtype.kind]
    if numbers.dtype.kind in "uf" and numbers.itemsize == 8:
        at_risk = numbers[np.isfinite(numbers) & (numbers != 0)]
        if len(at_risk):
            _checked_values(name, kind, at_risk[[np.abs(at_risk).argmin(), np.abs(at_risk).argmax()]].tolist())
    return kind


def _checked_values(name: str, kind: str, values: list[Any]) -> Iterable[object]:
    """The values as the Feature field `kind` takes them. Raises ValueError for one that it cannot hold."""
    if kind == "bytes_list":
        try:
            return [value.encode() if isinstance(value, str) else bytes(value) for value in values]
        except UnicodeEncodeError as error:
            raise ValueError(f"column {name!r} holds text that UTF-8 cannot encode ({error}); pass bytes") from None
    if kind == "int64_list":
        integers = list(map(int, values))
        for extreme in (min(integers, default=0), max(integers, default=0)):
            if not -(2**63) <= extreme < 2**63:
                raise ValueError(f"column {name!r} holds {extreme}, which does not fit in int64; store it as a str")
        return integers
    numbers = [value if isinstance(value, int) else float(value) for value in values]
    for number in numbers:
        if FLOAT32_OVERFLOW <= abs(number) < math.inf:
            raise ValueError(f"column {name!r} holds {number}, which does not fit in float32; scale it, or store bytes")
        if 0 < abs(number) <= _FLOAT32_UNDERFLOW:
            raise ValueError(
                f"column {name!r} holds {number}, which float32 would store as 0; scale it, or cast it to float32 first"
            )
    return map(float, numbers)


def _unsupported(name: str, found: str) -> TypeError:
    return TypeError(
        f"column {name!r} holds a value of type {found}, but a feature holds integers, floats, booleans, str or bytes, "
        "or a list or array of one of them; convert it first"
    )
