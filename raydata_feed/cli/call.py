"""The reader call that a command's arguments stand for."""

from __future__ import annotations

import argparse
import inspect
import math
import os
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raydata_feed.api.dataset import Dataset
from raydata_feed.cli.array_formats import array_format
from raydata_feed.cli.detection import detect
from raydata_feed.cli.flags import READERS, flag, given_options
from raydata_feed.cli.terminal import remark
from raydata_feed.errors import DataError, Option
from raydata_feed.formats.tfrecord.features import FixedLen, VarLen
from raydata_feed.storage.listing import find_files
from raydata_feed.storage.remote.address import public


@dataclass
class Call:
    format: str
    paths: list[str]
    options: dict[str, Any]

    @classmethod
    def of(cls, arguments: argparse.Namespace, *, lenient: bool = False) -> Call:
        """`lenient` is as for `detect`."""
        format, paths, options = arguments.format, arguments.paths, given_options(arguments)
        format = format or array_format(paths, options)
        if format is None or (format == "fixed-length" and "dtype" not in options):
            told = detect(find_files(paths), options, lenient=lenient)
            format, options = format or told.format, dict(told.options) | options
            if told.guessed and not arguments.format:
                remark(f"reading this as {format}, by the look of its lines; --format names another format")
        if format == "fixed-length" and "dtype" not in options:
            raise ValueError("fixed-length records need --dtype, such as u1 or \"[('label', 'u1'), ('x', 'f4', 8)]\"")
        if format == "images" and (len(paths) > 1 or os.path.isfile(paths[0])):
            raise ValueError("images are read as a folder with a folder for each class; give that one folder as PATH")
        taken = inspect.signature(READERS[format]).parameters
        for option in options:
            if option not in taken:
                raise ValueError(f"{flag(option)} does not apply to {format}; leave it out, or name another --format")
        return cls(format, paths, options)

    @property
    def skips(self) -> bool:
        return self.options.get("on_error") == "skip"

    @property
    def infers_features(self) -> bool:
        return self.format == "tfrecord" and self.options.keys().isdisjoint({"raw", "features", "sequence_features"})

    def open(self, **overrides: Any) -> Dataset:
        """Makes the call. If TFRecords turn out not to be Examples, it becomes a call for raw records."""
        try:
            return READERS[self.format](self._where, **self.options | overrides)
        except DataError as error:
            if not self.infers_features or Option("raw", True) not in error.fixes:
                raise
        remark("the records are not Examples, so they are read as bytes, as with --raw")
        self.options["raw"] = True
        return self.open(**overrides)

    def python(self) -> list[str]:
        """The lines of a program that makes this call."""
        where = list(map(public, self.paths))
        arguments = [
            _python(where[0] if len(where) == 1 else where),
            *(f"{name}={_python(value)}" for name, value in self.options.items()),
        ]
        arrow = any(isinstance(type, pa.DataType) for type in self.options.get("types", {}).values())
        call = f"data = rf.{READERS[self.format].__name__}({', '.join(arguments)})"
        return ["import pyarrow as pa"] * arrow + ["import raydata_feed as rf", call]

    @property
    def _where(self) -> str | list[str]:
        return self.paths[0] if len(self.paths) == 1 else self.paths


def _python(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_python(each)}" for key, each in value.items()) + "}"
    if isinstance(value, FixedLen | VarLen):
        return f"rf.{value!r}"
    if isinstance(value, pa.StructType):
        return f"pa.struct({_python({field.name: field.type for field in value})})"
    if isinstance(value, pa.ListType):
        return f"pa.list_({_python(value.value_type)})"
    if isinstance(value, pa.DataType):
        return f"pa.type_for_alias({str(value)!r})"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
