"""One schema for all of a dataset's Parquet files, and how each file's columns become it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import is_list, number_dtype, wrap
from raydata_feed.columns.casts import Misfit, cast, common_type, settled
from raydata_feed.columns.infer import from_values
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.sizes import total_size
from raydata_feed.errors import DataError, Option, Placeholder
from raydata_feed.formats.declarations import with_default
from raydata_feed.formats.parquet.file import Footer

_PARTITION = re.compile(r"([^=]+)=(.*)", re.DOTALL)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class Choice(NamedTuple):
    """What to take from one file."""

    path: str
    leaves: list[int]
    constants: dict[str, pa.Array]  # the one value of each column that the file does not store


class Partitions:
    """The columns that `key=value` folders stand for.

    They are the folders below the one that holds all the files, and an unbroken run of them that ends with it.
    """

    def __init__(self, paths: Sequence[str], names: Sequence[str]):
        shared = paths[0][: len(paths[0]) - len(names[0])].split("/")[:-1]
        above = list(takewhile(_PARTITION.fullmatch, reversed(shared)))[::-1]
        self._folders: dict[str, dict[str, str]] = {}
        self._names = names
        self.types: dict[str, pa.DataType] = {}
        for folder in dict.fromkeys(name.rpartition("/")[0] for name in names):
            matches = filter(None, map(_PARTITION.fullmatch, [*above, *folder.split("/")]))
            self._folders[folder] = {unquote(match[1]): unquote(match[2]) for match in matches}
            for key, text in self._folders[folder].items():
                if text != _NO_VALUE and not _INTEGER.fullmatch(text):
                    self.types[key] = pa.large_string()
                self.types.setdefault(key, pa.int64())

    def of(self, shard: int) -> dict[str, int | str | None]:
        return {
            key: None if text == _NO_VALUE else int(text) if self.types[key] == pa.int64() else text
            for key, text in self._folders[self._names[shard].rpartition("/")[0]].items()
        }


class Columns:
    """The schema that some footers suggest. A file that does not fit it is a DataError, which is never skipped."""

    def __init__(
        self,
        footers: Iterable[tuple[str, Footer]],
        partitions: Partitions,
        chosen: Sequence[str] | None,
        defaults: Mapping[str, object],
    ):
        self._partitions, self._all = partitions, chosen is None
        types: dict[str, pa.DataType] = {}
        for path, footer in footers:
            for name, type in footer.types.items():
                try:
                    wanted = chosen is None or name in chosen
                    types[name] = common_type(types.get(name, type), type) if wanted else type
                except Misfit as misfit:
                    raise _mismatch(path, name, type, types[name], misfit) from None
        types |= {name: type for name, type in partitions.types.items() if name not in types}
        names = [name for name in types if not _PANDAS_INDEX.fullmatch(name)] if chosen is None else list(chosen)
        for name in names:
            if name not in types and defaults.get(name) is None:
                raise ValueError(
                    f"columns has {name!r}, but the files have {list(types)}; "
                    "check the spelling, or give it a default if only some files have it"
                )
        self._defaults: dict[str, pa.Array] = {}
        for name, value in defaults.items():
            if name not in names:
                raise ValueError(
                    f"defaults has {name!r}, but the columns are {names}; check the spelling, or name it in columns"
                )
            self._defaults[name] = _default(name, value, types.get(name, pa.null()))
            types[name] = self._defaults[name].type
        self.schema = pa.schema([(name, types[name]) for name in names])
        self._types = {name: types[name] for name in names}
        self.added = sum(total_size(pa.RecordBatch.from_arrays([one], ["_"])) for one in self._defaults.values())

    def choose(self, path: str, shard: int, footer: Footer) -> Choice:
        if len(footer.types) < len(footer.names):
            for name in self._types:
                if footer.names.count(name) > 1:
                    raise DataError(f"several columns are named {name!r}; rename them, or choose other columns", path)
        for name in footer.names if self._all else ():
            if name not in self._types and not _PANDAS_INDEX.fullmatch(name):
                raise DataError(
                    f"column {name!r} is not in the files that were sampled for the schema; "
                    "name the columns to read in "
                    + Option("columns")
                    + ", and give this one a default if it is among them",
                    path,
                )
        constants, folders = {}, self._partitions.of(shard)
        for name in self._types:
            if name in footer.types:
                continue
            if name in folders:
                constants[name] = self._fit(path, name, from_values([folders[name]]))
            elif name in self._defaults:
                constants[name] = self._defaults[name]
            else:
                cause = f"the file has no column {name!r}; pass " + Option("defaults", {name: Placeholder("value")})
                raise DataError(cause + ", with None for a missing value, or choose other columns", path)
        return Choice(path, [leaf for leaf, parts in enumerate(footer.paths) if parts[0] in self._types], constants)

    def conform(self, choice: Choice, count: int, stored: Rows | None) -> Rows:
        """`count` rows under the schema, from the columns that the file stores."""
        if stored is not None and not self._defaults and stored.schema.equals(self.schema, check_metadata=True):
            return stored
        columns = {name: one.take(wrap(np.zeros(count, np.int32))) for name, one in choice.constants.items()}
        if stored is not None:
            for name, column in zip(stored.schema.names, stored.columns, strict=True):
                columns[name] = self._fit(choice.path, name, column)
        return pa.RecordBatch.from_arrays([columns[name] for name in self._types], schema=self.schema)

    def _fit(self, path: str, name: str, column: pa.Array) -> pa.Array:
        try:
            column = cast(column, self._types[name])
        except Misfit as misfit:
            raise _mismatch(path, name, column.type, self._types[name], misfit) from None
        return with_default(column, self._defaults[name]) if name in self._defaults else column


def _default(name: str, value: object, type: pa.DataType) -> pa.Array:
    leaf = type
    while is_list(leaf):
        leaf = leaf.value_type
    try:
        if pa.types.is_floating(leaf) and np.asarray(value).dtype.kind == "f":
            with np.errstate(over="raise"):
                value = np.asarray(value).astype(number_dtype(leaf))  # 0.1 means the nearest that the column holds
        one = from_values([value], type)
        return cast(one, settled(type, one.type))
    except (ValueError, TypeError, FloatingPointError) as error:
        raise ValueError(f"the default for {name!r} is {value!r}, but the column is {type}: {error}") from None


def _mismatch(path: str, name: str, found: pa.DataType, expected: pa.DataType, misfit: Misfit) -> DataError:
    return DataError(
        f"column {name!r} is {found} here, but {expected} in other files ({misfit}); "
        "save the files with one type for it, or choose other columns",
        path,
    )
