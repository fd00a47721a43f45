"""The readers' options as flags. Each has its option's name, and takes a list or dict in Python's form too."""

from __future__ import annotations

import argparse
import ast
import csv
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from raydata_feed.api import arrays, sources
from raydata_feed.api.dataset import Dataset
from raydata_feed.formats.tfrecord.features import Feature, FixedLen, VarLen

READERS: dict[str, Callable[..., Dataset]] = {
    "tfrecord": sources.read_tfrecord,
    "csv": sources.read_csv,
    "jsonl": sources.read_jsonl,
    "text": sources.read_text,
    "parquet": sources.read_parquet,
    "webdataset": sources.read_webdataset,
    "fixed-length": sources.read_fixed_length,
    "images": sources.read_images,
    "tokens": arrays.read_tokens,
    "numpy": arrays.read_numpy,
    "arrow": arrays.read_arrow,
}


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def names(text: str) -> list[Any]:
    """`a,b,"c,d"`, or a Python list."""
    value = _literal(text) if text.startswith("[") else None
    return value if isinstance(value, list) else next(csv.reader([text], skipinitialspace=True)) or [""]


def _literal(text: str) -> Any:
    """The Python value that `text` spells, or else the text."""
    try:
        return float(text) if text in ("nan", "NaN", "inf", "-inf") else ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError):
        return text


def _character(text: str) -> str | None:
    return {"\\t": "\t", "tab": "\t", "none": None}.get(text.lower(), text)


def _pairs(text: str) -> dict[str, Any]:
    pairs = [item.rpartition("=") for item in names(text) if isinstance(item, str)]
    if not pairs or not all(equals for _, equals, _ in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is neither NAME=VALUE,... nor a Python dict")
    return {name: value for name, _, value in pairs}


def _defaults(text: str) -> dict[str, Any]:
    value = _literal(text)
    return value if isinstance(value, dict) else {name: _literal(each) for name, each in _pairs(text).items()}


def numbers(text: str) -> dict[str, float]:
    """`a=1,b=0.5`, or a dict as in Python or JSON."""
    given = _defaults(text)
    if not all(type(value) in (int, float) for value in given.values()):
        raise argparse.ArgumentTypeError(f"{text!r} is not like CPU=1,reader=0.5")
    return given


def _types(text: str) -> dict[str, Any]:
    value = _literal(text)
    given = value if isinstance(value, dict) else _pairs(text)
    return {name: each if isinstance(each, str) else _nested(each) for name, each in given.items()}


def _nested(given: object) -> pa.DataType:
    """A dict stands for a struct, and a list of one type for a list."""
    if isinstance(given, dict):
        return pa.struct({name: _nested(each) for name, each in given.items()})
    if isinstance(given, list) and len(given) == 1:
        return pa.list_(_nested(given[0]))
    try:
        return pa.type_for_alias(str(given))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{given!r} is no type; write 'int64', ['str'] or {{'x': 'bool'}}") from None


def _feature(text: str) -> dict[str, Feature]:
    """`NAME=DTYPE`, `NAME=FixedLen(...)` or `NAME=VarLen(...)`. Arguments are literals: nothing is run."""
    start, bracket, rest = text.partition("(")
    name, _, kind = start.rpartition("=")
    makers: dict[str, Callable[..., Feature]] = {"FixedLen": FixedLen, "VarLen": VarLen}
    try:
        if name and not bracket:
            return {name: FixedLen(kind)}
        call = ast.parse(f"f({rest}", mode="eval").body
        if name and kind in makers and isinstance(call, ast.Call):
            keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
            return {name: makers[kind](*map(ast.literal_eval, call.args), **keywords)}
    except SyntaxError:
        pass
    except (ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"in {text!r}, {error}") from None
    raise argparse.ArgumentTypeError(f"{text!r} is not like label=int64 or 'ids=VarLen(\"int64\")'")


class _Merge(argparse.Action):
    """Adds up the lists or dicts of a repeated flag."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if (earlier := getattr(namespace, self.dest, None)) is not None:
            values = earlier | values if isinstance(values, dict) else earlier + values
        setattr(namespace, self.dest, values)


def _many(parse: Callable[[str], object], metavar: str, help: str) -> dict[str, Any]:
    return {"type": parse, "action": _Merge, "metavar": metavar, "help": help}


def _one(parse: Callable[[str], object], metavar: str, help: str) -> dict[str, Any]:
    return {"type": parse, "metavar": metavar, "help": help}


def _either(help: str) -> dict[str, Any]:
    return {"action": argparse.BooleanOptionalAction, "help": help}


OPTIONS = {
    "on_error": {"choices": ("raise", "skip"), "help": "whether a bad record is an error (the default) or is left out"},
    "key_column": _one(str, "NAME", "add a column with each row's file and offset"),
    "columns": _many(names, "A,B", "csv, jsonl, parquet, webdataset, numpy, arrow: the columns to read"),
    "types": _many(_types, "A=TYPE,B=TYPE", "csv, jsonl, parquet: types such as str, int64 or float32"),
    "defaults": _many(_defaults, "A=VALUE,B=VALUE", "csv, jsonl, parquet: what stands in for a missing value"),
    "encoding": _one(str, "NAME", "csv, text: such as cp1252; the default is utf-8"),
    "names": _many(names, "A,B", "csv: the names of all columns, for files with no header"),
    "header": _either("csv: whether the files have a header"),
    "na_values": _many(names, "A,B", "csv: the spellings of a missing value"),
    "delimiter": _one(_character, "CHAR", "csv: what separates fields; 'tab' for a tab"),
    "quote": _one(_character, "CHAR", "csv: what quotes a field; 'none' if quotes are plain text"),
    "decimal": _one(str, "CHAR", "csv: the decimal mark"),
    "thousands": _one(str, "CHAR", "csv: what separates groups of digits"),
    "skip_rows": _one(whole, "N", "csv: the lines above the header"),
    "trim": _either("csv: whether spaces around a field are dropped"),
    "scan": _either(
        "csv, tfrecord, webdataset: whether large files are scanned for record boundaries before a shuffle"
    ),
    "skip_header_lines": _one(whole, "N", "text: the lines to pass over in each file"),
    "split_on_cr": _either("text: whether a lone CR ends a line"),
    "raw": {"action": "store_true", "help": "tfrecord, webdataset: leave the bytes unparsed"},
    "features": _many(_feature, "NAME=SPEC", "tfrecord: a dtype, FixedLen(...) or VarLen(...); repeat it for each"),
    "sequence_features": _many(_feature, "NAME=SPEC", "tfrecord: the same for a feature list"),
    "dtype": _one(
        _literal,
        "DTYPE",
        "fixed-length, tokens: a numpy dtype, such as u2 or \"[('label', 'u1'), ('image', 'u1', 3072)]\"",
    ),
    "header_bytes": _one(whole, "N", "fixed-length: the bytes before each file's records"),
    "footer_bytes": _one(whole, "N", "fixed-length: the bytes after them"),
    "length": _one(whole, "N", "tokens: the tokens in a window; without it, a row is a document"),
    "overlap": _one(whole, "N", "tokens: how many of them a window shares with the one before it"),
    "eos": _one(whole, "ID", "tokens: the token that ends each document"),
    "bos": _one(whole, "ID", "tokens: the token that starts each document"),
    "split": _one(str, "NAME", "arrow: the split of a saved DatasetDict"),
    "classes": _many(names, "A,B", "images: the folders' names, in label order"),
}


def add_source_arguments(parser: argparse.ArgumentParser, *, without: tuple[str, ...] = ()) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a file, folder or glob, or a URI such as s3:// or hf://"
    )
    group = parser.add_argument_group("reader options")
    group.add_argument("--format", choices=READERS, help="by default it is told by content and suffix")
    for option, settings in OPTIONS.items():
        if option not in without:
            group.add_argument(flag(option), default=argparse.SUPPRESS, **settings)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {option: getattr(arguments, option) for option in OPTIONS if option in arguments}
