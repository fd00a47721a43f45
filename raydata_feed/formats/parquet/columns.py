"""One schema for all of a dataset's Parquet files, and how each file's columns become it."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import is_list, number_dtype, wrap
from raydata_feed.columns.casts import Misfit, cast, common_type, normal_type, settled
from raydata_feed.columns.infer import from_values
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.sizes import total_size
from raydata_feed.errors import DataError, Option, Placeholder
from raydata_feed.formats.declarations import with_default
from raydata_feed.formats.parquet.file import Footer
from raydata_feed.formats.parquet.type_names import parse_type, spell_type
from raydata_feed.formats.tensors import reshaped

_PARTITION = re.compile(r"([^=]+)=(.*)", re.DOTALL)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class Choice(NamedTuple):
    """What to take from one file."""

    path: str
    leaves: list[int]
    constants: dict[str, pa.Array]  # the one value of each column that the file does not store
    tensors: dict[str, pa.DataType]  # the columns that a library stored as plain lists, with their own types


class Partitions:
    """The columns that `key=value` folders stand for.

    They are the folders below the one that holds all the files, and an unbroken run of them that ends with it. For a
    file of a Delta table, `logged` has the values instead, by path.
    """

    def __init__(self, paths: Sequence[str], names: Sequence[str], logged: Mapping[str, Mapping[str, object]]):
        shared = paths[0][: len(paths[0]) - len(names[0])].split("/")[:-1]
        above = list(takewhile(_PARTITION.fullmatch, reversed(shared)))[::-1]
        self._folders: dict[str, dict[str, str]] = {}
        self._names = names
        self._logged = {shard: logged[path] for shard, path in enumerate(paths) if path in logged}
        self.types: dict[str, pa.DataType] = {}
        for folder in dict.fromkeys(
            name.rpartition("/")[0] for shard, name in enumerate(names) if shard not in self._logged
        ):
            matches = filter(None, map(_PARTITION.fullmatch, [*above, *folder.split("/")]))
            self._folders[folder] = {unquote(match[1]): unquote(match[2]) for match in matches}
            for key, text in self._folders[folder].items():
                if text != _NO_VALUE and not _INTEGER.fullmatch(text):
                    self.types[key] = pa.large_string()
                self.types.setdefault(key, pa.int64())

    def of(self, shard: int) -> Mapping[str, object]:
        if shard in self._logged:
            return self._logged[shard]
        return {
            key: None if text == _NO_VALUE else int(text) if self.types[key] == pa.int64() else text
            for key, text in self._folders[self._names[shard].rpartition("/")[0]].items()
        }


class Columns:
    """The schema that some footers suggest. A file that does not fit it is a DataError, which is never skipped.

    `declared` has the user's types, and `logged` those that a Delta table's log gives.
    """

    def __init__(
        self,
        footers: Iterable[tuple[str, Footer]],
        partitions: Partitions,
        chosen: Sequence[str] | None,
        defaults: Mapping[str, object],
        declared: Mapping[str, object],
        logged: Mapping[str, pa.DataType],
    ):
        self._partitions, self._all = partitions, chosen is None
        self._declared = {name: parse_type(name, given) for name, given in declared.items()}
        self._usual: set[str] = set()  # the first file's columns
        types: dict[str, pa.DataType] = {}
        for path, footer in footers:
            self._usual = self._usual or set(footer.types)
            for name, type in footer.types.items():
                try:
                    wanted = (chosen is None or name in chosen) and name not in declared
                    types[name] = common_type(types.get(name, type), type) if wanted else type
                except Misfit as misfit:
                    raise _mismatch(path, name, type, types[name], misfit) from None
        types |= {name: type for name, type in partitions.types.items() if name not in types}
        for name, type in logged.items():
            with suppress(Misfit):  # Spark's INT96 timestamps have no zone in the files, and have one in the log
                types[name] = common_type(types.get(name, type), type)
        types |= self._declared
        names = [name for name in types if not _PANDAS_INDEX.fullmatch(name)] if chosen is None else list(chosen)
        for name in self._declared.keys() - set(names):
            raise ValueError(
                f"types has {name!r}, but the columns are {names}; check the spelling, or name it in columns"
            )
        for name in names:
            if name not in types and defaults.get(name) is None:
                raise ValueError(
                    f"columns has {name!r}, but the files have {list(types)}; "
                    "check the spelling, or give it a type or a default if only some files have it"
                )
        self._defaults: dict[str, pa.Array] = {}
        for name, value in defaults.items():
            if name not in names:
                raise ValueError(
                    f"defaults has {name!r}, but the columns are {names}; check the spelling, or name it in columns"
                )
            self._defaults[name] = _default(name, value, types.get(name, pa.null()))
            types[name] = self._defaults[name].type
        self._set_types({name: types[name] for name in names})

    def narrowed(self, schema: pa.Schema) -> Columns:
        columns = copy.copy(self)
        columns._all = False
        columns._set_types(dict(zip(schema.names, schema.types, strict=True)))
        return columns

    def _set_types(self, types: dict[str, pa.DataType]) -> None:
        self.schema, self._types = pa.schema(types.items()), types
        self._defaults = {name: one for name, one in self._defaults.items() if name in types}
        self.added = sum(total_size(pa.RecordBatch.from_arrays([one], ["_"])) for one in self._defaults.values())

    def choose(self, path: str, shard: int, footer: Footer) -> Choice:
        if len(footer.types) < len(footer.names):
            for name in self._types:
                if footer.names.count(name) > 1:
                    raise DataError(f"several columns are named {name!r}; rename them, or choose other columns", path)
        for name, cause in footer.tensors.items():
            if cause and name in self._types:
                raise DataError(f"column {name!r} " + cause + ", or leave it out of " + Option("columns"), path)
        unknown = (name for name in footer.names if name not in self._types and not _PANDAS_INDEX.fullmatch(name))
        if self._all and (new := {name: footer.types[name] for name in unknown}):
            cause = f"column {next(iter(new))!r} is not in the files that were sampled for the schema; pass "
            raise DataError(
                cause + self._types_option(new) + " to read it, or leave it out of " + Option("columns"), path
            )
        constants, folders = {}, self._partitions.of(shard)
        for name, type in self._types.items():
            if name in footer.types:
                continue
            if name in folders:
                constants[name] = self._fit(path, name, from_values([folders[name]]))
            elif name in self._defaults:
                constants[name] = self._defaults[name]
            elif self._usual.isdisjoint(footer.types):
                cause = f"the file has no column {name!r}, nor any other of the first file's, so it seems to be of "
                cause += "another table; leave it out, or pass " + Option("defaults", {name: Placeholder("value")})
                raise DataError(cause + ", with None for a missing value", path)
            else:
                constants[name] = pa.nulls(1, type)
        leaves = [leaf for leaf, parts in enumerate(footer.paths) if parts[0] in self._types]
        return Choice(path, leaves, constants, {name: footer.types[name] for name in footer.tensors})

    def conform(self, choice: Choice, count: int, stored: Rows | None) -> Rows:
        """`count` rows under the schema, from the columns that the file stores."""
        if stored is not None and not self._defaults and stored.schema.equals(self.schema, check_metadata=True):
            return stored
        columns = {name: one.take(wrap(np.zeros(count, np.int32))) for name, one in choice.constants.items()}
        if stored is not None:
            for name, column in zip(stored.schema.names, stored.columns, strict=True):
                columns[name] = self._fit(choice.path, name, column, choice.tensors.get(name))
        return pa.RecordBatch.from_arrays([columns[name] for name in self._types], schema=self.schema)

    def _fit(self, path: str, name: str, column: pa.Array, tensors: pa.DataType | None = None) -> pa.Array:
        expected = self._types[name]
        try:
            column = column if tensors is None else reshaped(column, tensors)
            column = cast(column, expected)
        except Misfit as misfit:
            found, wider = normal_type(column.type), expected
            with suppress(Misfit):
                wider = common_type(expected, found, any_shape=True)
            fix = None if wider == expected else "pass " + self._types_option({name: wider})
            raise _mismatch(path, name, found, expected, misfit, fix) from None
        return with_default(column, self._defaults[name]) if name in self._defaults else column

    def _types_option(self, more: Mapping[str, pa.DataType]) -> Option:
        return Option("types", {name: spell_type(type) for name, type in {**self._declared, **more}.items()})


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


def _mismatch(
    path: str, name: str, found: pa.DataType, expected: pa.DataType, misfit: Misfit, fix: str | None = None
) -> DataError:
    cause = f"column {name!r} is {found} here, but {expected} in other files ({misfit}); "
    return DataError(cause + (fix or "save the files with one type for it, or choose other columns"), path)
