"""What a function's bytecode does, and what it refers to."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple


class Uses(NamedTuple):
    globals: list[str]
    names: list[str]  # of globals, attributes and imports
    imports: list[tuple[str, tuple[str, ...], int]]  # the arguments of `__import__`: a name, what from it, and a level

    @property
    def any_global(self) -> bool:
        """Whether it may look one up by a name that it computes."""
        return bool({"globals", "eval", "exec"}.intersection(self.globals))

    @property
    def any_attribute(self) -> bool:
        return self.any_global or bool({"getattr", "vars", "__dict__"}.intersection(self.names))


def meaning(code: CodeType) -> tuple[object, ...]:
    """All that decides what it does, besides its constants. Its name, file and line numbers do not."""
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = "\0".join([*code.co_names, "", *code.co_varnames]).encode()
    return code.co_code, code.co_exceptiontable, names, arguments


def uses(code: CodeType) -> Uses:
    """Those of the functions and classes that are defined within it too."""
    found = Uses([], [], [])
    for each in _nested(code):
        found.names.extend(each.co_names)
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                found.globals.append(step.argval)
            elif step.opname == "IMPORT_NAME":
                found.imports.append((step.argval, steps[index - 1].argval or (), steps[index - 2].argval))
    return found


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
