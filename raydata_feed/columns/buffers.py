"""Arrow arrays taken apart into numpy, and put together from it.

pa.array() and Array.to_numpy() import pandas where it is installed, which takes longer than a first batch, so these
work on buffers. All of them honour a slice's offset. A `valid` mask of None means that nothing is missing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

Mask: TypeAlias = NDArray[np.bool_] | None
T = TypeVar("T")

JSON = pa.json_(pa.large_string())  # values that need no common type, each as its JSON


def number_dtype(type: pa.DataType) -> np.dtype[Any] | None:
    """The dtype of a boolean, integer or floating-point type; None for any other."""
    return _NUMBERS.get(type.id)


NUMBER_DTYPES = [np.dtype(name) for name in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")]
_NUMBERS = {pa.from_numpy_dtype(dtype).id: dtype for dtype in NUMBER_DTYPES}


def is_list(type: pa.DataType) -> bool:
    """Whether a normal type is a tensor's or a ragged column's."""
    return bool(pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type))


def is_bytes(type: pa.DataType) -> bool:
    """Whether a normal type holds bytes or text of any length, as JSON does too."""
    return bool(pa.types.is_large_binary(type) or pa.types.is_large_string(type) or is_json(type))


def is_json(type: pa.DataType) -> bool:
    return isinstance(type, pa.JsonType)


def validity(array: pa.Array) -> Mask:
    if not array.null_count:
        return None
    if array.null_count == len(array):
        return np.zeros(len(array), np.bool_)
    return _unpack(array.buffers()[0], array.offset, len(array))


def values_of(array: pa.Array, dtype: DTypeLike) -> NDArray[Any]:
    """A fixed-width array's values: a view, except for booleans. What lies under a null is arbitrary."""
    dtype = np.dtype(dtype)
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _unpack(array.buffers()[1], array.offset, len(array))
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def offsets_of(array: pa.Array) -> NDArray[np.int64]:
    """Where each value of a list, map, binary or string array starts in its storage, and where the last ends."""
    type, count = array.type, len(array)
    if not count:
        return np.zeros(1, np.int64)
    if pa.types.is_fixed_size_list(type):
        return np.arange(array.offset, array.offset + count + 1, dtype=np.int64) * int(type.list_size)
    width = 8 if pa.types.is_large_list(type) or is_bytes(type) else 4
    return np.frombuffer(array.buffers()[1], f"i{width}", count + 1, array.offset * width).astype(np.int64, copy=False)


def items_of(array: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """A list or map array's offsets, from zero, and the items they index. A null may span arbitrary items."""
    offsets = offsets_of(array)
    first = int(offsets[0])
    return offsets - first, array.values.slice(first, int(offsets[-1]) - first)


def present_items(array: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """The length of each list or map, zero for a null, and the items of those that are not null."""
    offsets, items = items_of(array)
    lengths, valid = np.diff(offsets), validity(array)
    if valid is None or not lengths[~valid].any():
        return lengths, items
    return lengths * valid, unsliced(items).filter(wrap(np.repeat(valid, lengths)))


def tensor_items(array: pa.Array, shape: list[int] | None = None) -> tuple[pa.Array, Mask]:
    """The items of a tensor column in C order, and which are present. Each dimension's size is added to `shape`."""
    valid = validity(array)
    while pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        array = array.values.slice(array.offset * size, len(array) * size)
        own = validity(array)
        valid = own if valid is None else valid.repeat(size) & (True if own is None else own)
        if shape is not None:
            shape.append(size)
    return array, valid


def running_total(lengths: NDArray[Any] | Sequence[int]) -> NDArray[np.int64]:
    """The offsets of runs with these lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(np.asarray(lengths, np.int64), out=offsets[1:])
    return offsets


def allocate(shape: Sequence[int], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """As np.empty. Arrow's pool keeps freed memory, where numpy's would cost a page fault every 4 KiB each time."""
    return np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * np.dtype(dtype).itemsize))


def bitmap(flags: Mask) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def wrap(values: NDArray[Any], valid: Mask = None, type: pa.DataType | None = None) -> pa.Array:
    """An array over one-dimensional, native-endian numbers. It shares their memory where it can."""
    data = bitmap(values) if values.dtype.kind == "b" else pa.py_buffer(np.ascontiguousarray(values))
    type = pa.from_numpy_dtype(values.dtype) if type is None else type
    return pa.Array.from_buffers(type, len(values), [bitmap(valid), data])


def binary(values: Sequence[bytes]) -> pa.Array:
    buffers = [None, pa.py_buffer(running_total(list(map(len, values)))), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)


def strings(values: Sequence[str]) -> pa.Array:
    """A text array. What UTF-8 cannot hold, such as a file name's stray byte, is written with a backslash."""
    return binary([value.encode(errors="backslashreplace") for value in values]).view(pa.large_string())


def ragged(lengths: NDArray[Any] | Sequence[int], items: pa.Array, valid: Mask = None) -> pa.Array:
    buffers = [bitmap(valid), pa.py_buffer(running_total(lengths))]
    return pa.Array.from_buffers(pa.large_list(items.type), len(lengths), buffers, children=[items])


def tensor(items: pa.Array, shape: Sequence[int]) -> pa.Array:
    """Nests `items`, which are in C order, as `shape[0]` tensors of shape `shape[1:]`."""
    for axis in range(len(shape) - 1, 0, -1):
        count = math.prod(shape[:axis])
        items = pa.Array.from_buffers(pa.list_(items.type, shape[axis]), count, [None], children=[items])
    return items


def struct(fields: dict[str, pa.Array], count: int, valid: Mask = None) -> pa.Array:
    type = pa.struct([(name, field.type) for name, field in fields.items()])
    return pa.Array.from_buffers(type, count, [bitmap(valid)], children=list(fields.values()))


def mapping(lengths: NDArray[Any] | Sequence[int], keys: pa.Array, items: pa.Array, valid: Mask = None) -> pa.Array:
    if keys.null_count:
        raise ValueError("a map has a missing key; every key needs a value")
    type = pa.map_(keys.type, items.type)
    entries = pa.Array.from_buffers(type.field(0).type, len(keys), [None], children=[keys, items])
    buffers = [bitmap(valid), pa.py_buffer(running_total(lengths).astype(np.int32))]
    return pa.Array.from_buffers(type, len(lengths), buffers, children=[entries])


def spread(present: pa.Array, valid: Mask) -> pa.Array:
    """Puts `present` at the places where `valid` is true, and nulls between."""
    return present if valid is None else unsliced(present).take(wrap(np.maximum(np.cumsum(valid) - 1, 0), valid))


def unsliced(values: Any) -> Any:
    """An array or batch on which `take` and `filter` are safe.

    On a slice of nested fixed-size lists, pyarrow 27 gives other rows than those asked for, and no error.
    """
    if not nests_tensors(values):
        return values
    return pa.concat_batches([values]) if isinstance(values, pa.RecordBatch) else pa.concat_arrays([values])


def nests_tensors(values: Any) -> bool:
    """Whether an array or batch has one fixed-size list within another."""
    types = values.schema.types if isinstance(values, pa.RecordBatch) else [values.type]
    return any(type.num_fields and str(type).count("fixed_size_list") > 1 for type in types)


def empty(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


class PerSchema(Generic[T]):
    """Remembers what `work` gave for the last few schemas. Comparing schemas is far quicker than hashing one."""

    def __init__(self, work: Callable[[pa.Schema], T]):
        self._work = work
        self._known: tuple[tuple[pa.Schema, T], ...] = ()

    def __call__(self, schema: pa.Schema) -> T:
        for known, result in self._known:
            if known.equals(schema):
                return result
        result = self._work(schema)
        # Replaced whole, so that threads need no lock.
        self._known = ((schema, result), *self._known[:31])
        return result


def _unpack(buffer: pa.Buffer, offset: int, count: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(buffer, np.uint8)[offset // 8 : (offset + count + 7) // 8]
    return np.unpackbits(packed, bitorder="little")[offset % 8 : offset % 8 + count].view(np.bool_)
