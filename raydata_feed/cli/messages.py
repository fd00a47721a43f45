"""The library's errors, reworded so that the fix they name can be typed at the command line."""

from __future__ import annotations

import ast
import logging
import re
import shlex

from raydata_feed.cli.flags import OPTIONS, flag
from raydata_feed.cli.terminal import remark
from raydata_feed.errors import DataError, FeedError

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NAMES = "|".join([*OPTIONS, "overwrite", "sequence_columns"])
# Quoted text comes from the user's files. It is matched first, so that it stays as it is.
_OPTION = re.compile(
    rf"(?<!\w)b?(?:{_STRING})|(?<![^ (])(?P<name>{_NAMES})="
    rf"(?:(?P<word>True|False|None|\d+)|(?P<text>{_STRING})|\{{(?P<key>{_STRING}): (?P<value>[^{{}}]*)\}}"
    rf"|(?P<list>\[(?:{_STRING}|[^]'\"])*\]))?"
)


class Remarks(logging.Handler):
    """Shows what the library logs."""

    def emit(self, record: logging.LogRecord) -> None:
        remark(_reworded(record.getMessage()))


def describe(error: Exception) -> str:
    if isinstance(error, DataError):
        return str(DataError(_reworded(error.cause), error.path, error.offset, error.line))
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    text = _reworded(str(error).partition("\n\nTraceback")[0])
    expected = isinstance(error, FeedError | ValueError | TypeError | OSError | ImportError)
    return text if expected else f"{type(error).__name__}: {text}"


def _reworded(text: str) -> str:
    return _OPTION.sub(_as_flag, text)


def _as_flag(match: re.Match[str]) -> str:
    name, word = match["name"], match["word"]
    if name is None:
        return match[0]
    if word in ("True", "False"):
        return flag(name if word == "True" else f"no_{name}")
    if word:
        value = word.lower()
    elif match["text"]:
        value = match["text"][1:-1].replace("\\'", "'")
    elif match["key"]:
        key = str(ast.literal_eval(match["key"]))
        plain = re.fullmatch(r"\w[\w /.-]*", key)
        value = key + "=" + match["value"].strip("'") if plain else match[0].partition("=")[2]
    elif match["list"]:
        value = "A,B,..." if match["list"] == "[...]" else match["list"]
    else:
        return flag(name)
    return f"{flag(name)} {shlex.quote(value)}"
