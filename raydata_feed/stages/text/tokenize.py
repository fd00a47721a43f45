"""Replaces a column of text with its token ids."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from raydata_feed import checks
from raydata_feed.columns.buffers import is_bytes, ragged, unsliced, wrap
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.to_numpy import to_rows
from raydata_feed.errors import OR_SKIP
from raydata_feed.formats.file_source import OnError
from raydata_feed.stages.column_stage import ColumnStage, column_name
from raydata_feed.stages.stage import Context
from raydata_feed.stages.text.encoders import BadText, HuggingFaceEncoder, TiktokenEncoder
from raydata_feed.stages.text.tokenizer import TiktokenTokenizer, resolve

T = TypeVar("T")


class Tokenizing(ColumnStage, Generic[T]):
    """What tokenize and tokenize_chat share: each row's input columns become lists of numbers.

    `T` does the work. It is built when first needed, once in each process, and reader threads share it.
    """

    _building: ClassVar[threading.Lock] = threading.Lock()
    _built: T | None = None

    def __init__(self, inputs: Sequence[str], outputs: dict[str, DTypeLike], on_error: OnError):
        checks.on_error(on_error)
        self.inputs, self.outputs, self.on_error = [column_name(name) for name in inputs], outputs, on_error

    @abstractmethod
    def build(self) -> T: ...

    @abstractmethod
    def encode(self, worker: T, row: dict[str, Any]) -> Sequence[NDArray[Any]]:
        """An array for each output. Raises BadText."""

    def read(self, schema: pa.Schema) -> list[str]:
        """The columns that the outputs replace."""
        return self.inputs

    def values(self, inputs: Rows) -> list[dict[str, Any]]:
        return to_rows(inputs)

    def columns_after(self, schema: pa.Schema) -> pa.Schema:
        self.check(schema)
        made = [pa.field(name, pa.large_list(pa.from_numpy_dtype(dtype))) for name, dtype in self.outputs.items()]
        replaced = dict.fromkeys(self.read(schema), ()) | {self.inputs[0]: tuple(made)}
        return pa.schema(each for field in schema for each in replaced.get(field.name, [field]))

    def check(self, schema: pa.Schema) -> None:
        for name in self.inputs:
            self._type_of(schema, name)
        for name in self.outputs:
            if name in schema.names and name not in self.inputs:
                raise ValueError(f"{self.kind} makes the column {name!r}, which the rows have already. Rename it")

    def transform(self, rows: Rows, context: Context) -> Rows:
        with self._building:
            worker = self._built = self._built or self.build()
        inputs, made, keep = self.read(rows.schema), [], np.ones(rows.num_rows, np.bool_)
        for index, row in enumerate(self.values(rows.select(inputs))):
            context.check_open()
            try:
                made.append(self.encode(worker, row))
            except (BadText, UnicodeError) as fault:
                cause = f"{self.kind} of column {self.inputs[0]!r}: {fault}"
                if self.on_error == "raise":
                    raise context.error(rows, index, cause + ". Mend or filter the row" + OR_SKIP) from None
                context.report.skip(context.error(rows, index, cause))
                keep[index] = False
        place = sum(name not in inputs for name in rows.schema.names[: rows.schema.names.index(inputs[0])])
        others = rows.drop_columns(inputs)
        others = others if keep.all() else unsliced(others).filter(wrap(keep))
        lengths = [len(arrays[0]) for arrays in made]
        for number, (name, dtype) in enumerate(self.outputs.items()):
            items = np.concatenate([np.empty(0, dtype), *(arrays[number] for arrays in made)])
            others = others.add_column(place + number, name, ragged(lengths, wrap(items)))
        return others

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_built"}


class Tokenize(Tokenizing[HuggingFaceEncoder | TiktokenEncoder]):
    kind = "tokenize"

    def __init__(
        self,
        column: str,
        tokenizer: Any,
        output: str,
        add_special_tokens: bool,
        split_special_tokens: bool,
        on_error: OnError,
    ):
        super().__init__([column], {column_name(output): np.int32}, on_error)
        self._add = flag("add_special_tokens", add_special_tokens)
        self._split = flag("split_special_tokens", split_special_tokens)
        self._tokenizer = resolve(tokenizer)
        self._digest = self._tokenizer.digest

    def arguments(self) -> dict[str, object]:
        options = {"add_special_tokens": self._add, "split_special_tokens": self._split}
        bound = {"column": self.inputs[0], "tokenizer": self._digest, "output": next(iter(self.outputs))}
        return {**bound, **{name: value for name, value in options.items() if not value}}

    def check(self, schema: pa.Schema) -> None:
        super().check(schema)
        type = schema.field(self.inputs[0]).type
        if not (is_bytes(type) or pa.types.is_null(type)):
            hint = ". For messages, use tokenize_chat" if type.num_fields else ""
            raise ValueError(f"column {self.inputs[0]!r} is {type}, but tokenize takes one text a row{hint}")

    def build(self) -> HuggingFaceEncoder | TiktokenEncoder:
        if isinstance(self._tokenizer, TiktokenTokenizer):
            return TiktokenEncoder(self._tokenizer, self._split)
        return HuggingFaceEncoder(self._tokenizer, self._add, self._split)

    def encode(self, worker: HuggingFaceEncoder | TiktokenEncoder, row: dict[str, Any]) -> Sequence[NDArray[Any]]:
        value = row[self.inputs[0]]
        if not isinstance(value, str | bytes):
            raise BadText("the text is missing" if value is None else f"the value is {value!r:.80}, which is not text")
        return [worker.encode(value if isinstance(value, str) else value.decode())]


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return value
