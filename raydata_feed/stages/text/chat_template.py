"""Renders a chat template as transformers does. Importing transformers would load torch into every reader."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Any, NoReturn, TypeAlias

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from raydata_feed.stages.text.encoders import BadText

Message: TypeAlias = dict[str, Any]
Tools: TypeAlias = list[dict[str, Any]] | None


class ChatTemplate:
    """A compiled template. It comes from a model's makers, so it runs in Jinja's sandbox."""

    def __init__(self, source: str, variables: Mapping[str, Any], today: date):
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=today.strftime)
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise ValueError(f"the chat template is not valid Jinja at its line {error.lineno}: {error}") from None
        self.variables = {"documents": None, **variables}
        self.marks_turns = any(name.name == "_generation" for name in environment.parse(source).find_all(nodes.Name))

    def render(self, messages: Sequence[Message], tools: Tools, *, prompt: bool = False, mark: str = "") -> str:
        """`prompt` asks for the start of an assistant's turn. `mark` goes before and after each {% generation %}."""

        def generation(caller: Callable[[], str]) -> str:
            return mark + caller() + mark

        try:
            return self._template.render(
                self.variables, messages=messages, tools=tools, add_generation_prompt=prompt, _generation=generation
            )
        except Exception as error:  # a template's expressions can raise anything
            raise BadText(f"the chat template raised {type(error).__name__}: {error}") from None


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = nodes.Call(nodes.Name("_generation", "load"), [], [], None, None)
        return nodes.CallBlock(call, [], [], body).set_lineno(line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
