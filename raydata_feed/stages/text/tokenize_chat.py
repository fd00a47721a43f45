"""Replaces a column of chats with their token ids and a loss mask."""

from __future__ import annotations

import datetime
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.columns.buffers import is_bytes, is_json, is_list
from raydata_feed.columns.origin import Rows
from raydata_feed.formats.file_source import OnError
from raydata_feed.stages.text.encoders import BadText, HuggingFaceEncoder
from raydata_feed.stages.text.tokenize import Tokenizing, flag
from raydata_feed.stages.text.tokenizer import HuggingFaceTokenizer, digest, library, resolve

if TYPE_CHECKING:
    from raydata_feed.stages.text.chat_turns import TurnFinder

GivenTools = str | Sequence[Mapping[str, Any] | Callable[..., Any]] | None

DEFAULT_DATE = datetime.date(2026, 1, 1)  # not today, or the rows would change at midnight, and no run could resume
_REASONING = ("reasoning_content", "thinking", "reasoning")
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}


class _Worker(NamedTuple):
    encoder: HuggingFaceEncoder
    finders: dict[str, TurnFinder]  # by template


class TokenizeChat(Tokenizing[_Worker]):
    kind = "tokenize_chat"
    slow = True

    def __init__(
        self,
        column: str,
        tokenizer: Any,
        tools: GivenTools,
        chat_template: str | None,
        template_args: Mapping[str, Any] | None,
        date: datetime.date | str | None,
        split_special_tokens: bool,
        on_error: OnError,
    ):
        inputs = [column, tools] if isinstance(tools, str) else [column]
        super().__init__(inputs, {"tokens": np.int32, "loss_mask": np.bool_}, on_error)
        self._split = flag("split_special_tokens", split_special_tokens)
        self._tools = None if tools is None or isinstance(tools, str) else _schemas(tools)
        self._date = _date(date)
        resolved = resolve(tokenizer)
        if not isinstance(resolved, HuggingFaceTokenizer):
            raise TypeError("tokenizer is a tiktoken encoding, which has no chat template. Give the Hugging Face one")
        self._tokenizer = resolved
        self._tools_column = tools if isinstance(tools, str) else "tools" if tools is None else None
        cases = [False, True] if self._tools_column else [True]
        self._sources = {has_tools: _template(resolved, chat_template, has_tools) for has_tools in cases}
        self._dated = any("strftime_now" in source for source in self._sources.values())
        self._variables = _variables(resolved, template_args, "".join(self._sources.values()))
        settings = [self._sources, self._variables, self._tools, self._tools_column, self._split]
        self._digests = resolved.digest, digest(settings)
        self._built = self.build()
        try:  # so that a wrong template is refused where it was written
            self._finder(self._built, self._tools)
        except BadText as error:
            raise ValueError(str(error)) from None

    def arguments(self) -> dict[str, object]:
        bound = {"column": self.inputs[0], "tokenizer": self._digests[0], "template": self._digests[1]}
        return {**bound, **({"date": repr(self._date.isoformat())} if self._dated else {})}

    def read(self, schema: pa.Schema) -> list[str]:
        return [self.inputs[0], *(name for name in schema.names if name == self._tools_column)]

    def check(self, schema: pa.Schema) -> None:
        super().check(schema)
        for name in self.read(schema):
            type = schema.field(name).type
            if not (is_list(type) or is_bytes(type) or pa.types.is_null(type)):
                raise ValueError(f"column {name!r} is {type}, but tokenize_chat takes a list of dicts in each row")

    def build(self) -> _Worker:
        return _Worker(HuggingFaceEncoder(self._tokenizer, False, self._split), {})

    def values(self, inputs: Rows) -> list[dict[str, Any]]:
        if all(is_bytes(type) for type in inputs.schema.types):
            return super().values(inputs)
        columns = zip(inputs.schema, inputs.columns, strict=True)
        values = [[_as_written(value, field.type) for value in column.to_pylist()] for field, column in columns]
        return [dict(zip(inputs.schema.names, row, strict=True)) for row in zip(*values, strict=True)]

    def encode(self, worker: _Worker, row: dict[str, Any]) -> Sequence[NDArray[Any]]:
        escape = worker.encoder.special.escape
        messages = [_normal(each) for each in _escaped(_dicts("chat", row[self.inputs[0]]), escape)]
        if all(message["role"] != "assistant" for message in messages):
            roles = sorted({message["role"] for message in messages})
            raise BadText(f"the chat has the roles {roles} and no 'assistant', so there is nothing to learn from it")
        tools = self._tools
        if self._tools_column and row.get(self._tools_column) not in (None, "", b"", "null"):
            tools = _dicts("list of tools", row[self._tools_column])
        parts = self._finder(worker, tools).split(messages, _escaped(tools, escape))
        _check_calls(messages, "".join(parts[1::2]))
        ids, mask = worker.encoder.encode_chat(parts)
        if not mask.any():
            raise BadText("the chat template writes nothing for the assistant's turns")
        return ids, mask

    def _finder(self, worker: _Worker, tools: list[dict[str, Any]] | None) -> TurnFinder:
        source = self._sources[tools is not None]
        if source not in worker.finders:
            library("jinja2")
            from raydata_feed.stages.text.chat_template import ChatTemplate
            from raydata_feed.stages.text.chat_turns import TurnFinder

            template = ChatTemplate(source, self._variables, self._date)
            needed = None if source == self._sources.get(False) else tools
            try:
                worker.finders[source] = TurnFinder(template, worker.encoder.special.pattern, needed)
            except BadText as error:
                raise BadText(f"for a plain chat of four messages, {error}") from None
        return worker.finders[source]


def _check_calls(messages: list[dict[str, Any]], turns: str) -> None:
    """A template that knows no tools passes over the calls, and the model would learn to answer with nothing."""
    for message in messages:
        calls = message.get("tool_calls")
        if isinstance(calls, list) and calls and isinstance(calls[0], dict):
            function = calls[0].get("function", calls[0])
            name = function.get("name") if isinstance(function, dict) else None
            if isinstance(name, str) and name not in turns and json.dumps(name) not in turns:
                raise BadText(f"the chat template leaves out the call of {name!r}. Pass a chat_template that has tools")


def _template(tokenizer: HuggingFaceTokenizer, given: str | None, has_tools: bool) -> str:
    """The one that transformers would choose."""
    if given is not None and not isinstance(given, str):
        raise TypeError(f"chat_template is {given!r}; it must be a template's text, or the name of the tokenizer's")
    name = given or ("tool_use" if has_tools and "tool_use" in tokenizer.templates else "default")
    if name in tokenizer.templates or "{" in name:
        return tokenizer.templates.get(name, name)
    others = f" named {name!r}, only {sorted(tokenizer.templates)}" if tokenizer.templates else ""
    raise ValueError(
        f"the tokenizer has no chat template{others}. Give an instruction-tuned model's name or folder, "
        "or pass a template's text as chat_template"
    )


def _variables(tokenizer: HuggingFaceTokenizer, given: Mapping[str, Any] | None, source: str) -> dict[str, Any]:
    if given is not None and (not isinstance(given, Mapping) or _OWN_VARIABLES & set(given)):
        raise ValueError(f"template_args is {given!r}; it must be a dict, with none of {sorted(_OWN_VARIABLES)}")
    # Those that the template does not use are left out, so that setting a pad_token does not refuse a resume.
    named = {name: token for name, token in sorted((tokenizer.named_tokens or {}).items()) if name in source}
    variables: dict[str, Any] = named | _plain("template_args", dict(sorted((given or {}).items())))
    for name in ("bos_token", "eos_token"):
        if tokenizer.named_tokens is None and name in source and name not in variables:
            raise ValueError(
                f"the chat template uses {name}, which a bare tokenizer does not name. "
                f"Give the model's folder, or pass template_args={{{name!r}: ...}}"
            )
    return variables


def _date(given: datetime.date | str | None) -> datetime.date:
    try:
        return datetime.date.fromisoformat(str(given or DEFAULT_DATE)[:10])
    except ValueError:
        raise ValueError(f"date is {given!r}; it must be a datetime.date, or text such as '2026-01-31'") from None


def _schemas(tools: Any) -> list[dict[str, Any]]:
    if not isinstance(tools, list | tuple) or not all(isinstance(each, Mapping) or callable(each) for each in tools):
        raise TypeError(f"tools is {tools!r:.200}; it must be a column's name, or a list of JSON schemas or functions")
    found = [library("transformers.utils").get_json_schema(each) if callable(each) else dict(each) for each in tools]
    return list(_plain("tools", found))


def _plain(name: str, value: object) -> Any:
    """A copy in JSON's types, which give a template nothing to call."""
    try:
        return json.loads(json.dumps(value))
    except TypeError as error:
        raise TypeError(f"{name} must hold only what JSON can: {error}") from None


def _as_written(value: Any, type: pa.DataType) -> Any:
    """A struct has every key that any row has, and a template would write the None of each that this row lacks."""
    if value is None:
        return None
    if is_json(type):
        return json.loads(value)
    if is_list(type):
        return [_as_written(item, type.value_type) for item in value]
    if pa.types.is_map(type):
        return {key: _as_written(item, type.item_type) for key, item in value}
    if pa.types.is_struct(type):
        return {key: _as_written(item, type.field(key).type) for key, item in value.items() if item is not None}
    return value


def _dicts(what: str, value: Any) -> list[dict[str, Any]]:
    """Datasets often hold such a list, or each of its items, as JSON text."""
    try:
        items = json.loads(value) if isinstance(value, str | bytes) else value
        if isinstance(items, list):
            items = [json.loads(item) if isinstance(item, str) else item for item in items]
            if all(isinstance(item, dict) for item in items):
                return items
    except ValueError:
        pass
    raise BadText(f"the {what} is {value!r:.80}, but it must be a list of dicts")


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, str | bytes):
        return escape(value if isinstance(value, str) else value.decode())
    if isinstance(value, dict):
        return {_escaped(key, escape): _escaped(item, escape) for key, item in value.items()}
    return [_escaped(item, escape) for item in value] if isinstance(value, list) else value


def _normal(given: dict[str, Any]) -> dict[str, Any]:
    """A message as transformers passes it to a template: with no None, and its reasoning under each usual name."""
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise BadText(f"a message has the keys {list(message)}, but it needs a 'role'. Rename its keys in map")
    for key in _REASONING:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message
