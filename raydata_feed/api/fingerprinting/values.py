"""A digest of any value and of all that it refers to, which is the same in every process.

It walks values as pickle would. But a pickle names a function where it should hold its code, and its bytes depend on
the order of sets and on which strings are one object. Where in doubt, the digest differs: that costs time, not rows.
"""

from __future__ import annotations

import copyreg
import hashlib
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.api.fingerprinting import bytecode, packages
from raydata_feed.formats.source import Shards, Source
from raydata_feed.stages.images.inputs import ImageFiles
from raydata_feed.stages.load_files import LoadFiles
from raydata_feed.stages.order import Fingerprint
from raydata_feed.stages.stage import Stage
from raydata_feed.storage.base import Storage, stamp
from raydata_feed.storage.compression import Compressions

MANY = 64  # items; in a larger collection, such as a vocabulary, a string counts as a path only if it looks like one
_LIKE_A_PATH = re.compile(r"\w[./]\w")
_PLAIN = (type(None), bool, int, float, complex, type(...), type(NotImplemented))
_STATELESS = (type(threading.Lock()), type(threading.RLock()), threading.local, Compressions)
_WRAPPERS = {
    staticmethod: ["__func__"],
    classmethod: ["__func__"],
    property: ["fget"],
    cached_property: ["func"],
    MethodType: ["__func__", "__self__"],
}


class Fingerprinter:
    def __init__(self, follows_code: bool):
        """Unless it `follows_code`, the user's functions and objects count by their names alone."""
        self._follows_code = follows_code
        self._state = hashlib.sha256()
        # By id and `_reads_files`: a number, and the value so that its id stays its own.
        self._seen: dict[tuple[int, bool], tuple[int, object]] = {}
        self._modules: dict[str, ModuleType] = {}  # the user's
        self._names: set[str] = set()  # that the user's code has for globals and attributes
        self._any_attribute = False  # whether it also computes such names
        self._strings: set[str] = set()
        self._sites: set[str] = set()
        self._homes: set[str] = set()  # the folders of the code that uses `__file__`
        self._added: set[str] = set()  # attributes of modules
        self._among_many = False
        self._reads_files = True  # whether strings may be the paths of files, or the names of environment variables

    def add(self, value: Any) -> None:
        """Raises if some part of the value cannot be pickled, and so cannot be looked into."""
        self._add(value)
        # Which of a module's attributes count is known only from the code that has been met so far.
        while fresh := [pair for pair in self._attributes() if pair[0] not in self._added]:
            for name, attribute in fresh:
                self._added.add(name)
                self._add((name.encode(), attribute))

    def finished(self) -> Fingerprint:
        paths: list[str] = []
        if self._follows_code:
            if not self._names.isdisjoint({"environ", "getenv"}):
                self._add([(name, os.environ[name]) for name in sorted(self._strings.intersection(os.environ))])
            paths = sorted(text for text in self._strings if "\0" not in text and text.strip("./~ "))
            paths += [os.path.join(home, path) for home in sorted(self._homes) for path in paths]
            self._add(packages.installed_packages(self._sites))
        return Fingerprint(self._state.hexdigest(), tuple(paths))

    def _write(self, tag: str, data: Any = b"") -> None:
        self._state.update(f"{tag}:{len(data)}:".encode())
        self._state.update(data)

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self._write(hex(value) if kind is int else repr(value))
        elif kind is str:
            self._write("str", value.encode(errors="surrogatepass"))
            if self._reads_files and len(value) < 4096 and (not self._among_many or _LIKE_A_PATH.search(value)):
                self._strings.add(value)
        elif kind in (bytes, bytearray):
            self._write(kind.__name__, value)
        elif kind is tuple:
            self._items("tuple", value)
        elif kind in (set, frozenset):
            plain = all(type(item) in (str, bytes, *_PLAIN) for item in value)
            self._items("set", sorted(value, key=repr if plain else self._alone))
        elif kind is ImageFiles and self._follows_code:  # it refuses to read a file for such a cache
            self._write(value.column)
        elif isinstance(value, LoadFiles) and self._follows_code:
            raise ValueError("the files that load_files reads are known only from the rows")
        else:
            # Stages and sources lie within others, as in `concat`, and only those that run a user's code read files.
            before = self._reads_files
            self._reads_files = value.user_code if isinstance(value, Stage | Source) else before
            if (key := (id(value), self._reads_files)) in self._seen:
                self._write(f"again {self._seen[key][0]}")
            else:
                self._seen[key] = len(self._seen), value
                self._object(value)
            self._reads_files = before

    def _items(self, tag: str, items: Sequence[Any]) -> None:
        self._write(f"{tag} {len(items)}")
        before, self._among_many = self._among_many, self._among_many or len(items) > MANY
        for item in items:
            self._add(item)
        self._among_many = before

    def _alone(self, value: Any) -> bytes:
        other = Fingerprinter(follows_code=False)
        other._add(value)
        return other._state.digest() + repr(value).encode()

    def _object(self, value: Any) -> None:
        kind = type(value)
        if kind is list:
            self._items("list", value)
        elif kind in (dict, MappingProxyType):
            self._items("dict", list(value.items()))
        elif kind is CodeType:
            self._add((bytecode.meaning(value), len(value.co_consts)))
            before, self._among_many = self._among_many, False
            for constant in value.co_consts:
                self._add(constant)
            self._among_many = before
        elif kind is FunctionType:
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, ModuleType):
            self._module(value)
        elif kind in _WRAPPERS:
            self._items(kind.__name__, [getattr(value, name) for name in _WRAPPERS[kind]])
        elif isinstance(value, _STATELESS) or value is os.environ:
            self._write(kind.__name__)
        elif isinstance(value, Storage):
            self._write("files", ascii((list(value.paths), value.sizes.tolist(), value.versions())).encode())
        elif isinstance(value, Shards):  # its names are not paths
            self._write("shards", ascii((list(value.names), value.sizes.tolist(), value.streamed.tolist())).encode())
        elif isinstance(value, pa.RecordBatch):
            self._write(str(value.schema), value.serialize())
        elif isinstance(value, np.ndarray) and kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            self._write(f"{value.dtype} {value.shape}", np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):  # its pickle holds an address
            data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            self._write(f"{value.dtype} {value.shape}", data)
        elif isinstance(value, os.PathLike) and kind.__module__.startswith("pathlib"):
            self._items("path", [os.fspath(value)])
        elif self._follows_code or self._is_installed(kind.__module__):
            self._reduced(value)
        else:
            self._write(kind.__qualname__)

    def _reduced(self, value: Any) -> None:
        kind = type(value)
        reduce = copyreg.dispatch_table.get(kind)
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(parts, str):  # a global's name, as for a function in C or under functools.cache
            module = getattr(value, "__module__", None)
            self._items("global", [parts.encode(), sys.modules.get(module or ""), getattr(value, "__wrapped__", None)])
            return
        make, arguments, state, items, pairs = (*parts, None, None, None)[:5]
        if packages.is_own(kind.__module__) and isinstance(state, dict):
            # What is worked out on first use would make a dataset differ from itself once it had been read.
            lazy = {"_made_with", *(name for name in state if isinstance(getattr(kind, name, None), cached_property))}
            state = [(name.encode(), item) for name, item in state.items() if name not in lazy]
        self._items("object", [kind, make, arguments, state, list(items or ()), list(pairs or ())])

    def _function(self, function: FunctionType) -> None:
        home = function.__globals__.get("__name__")
        installed = self._is_installed(home, function.__globals__.get("__file__"))
        if installed and _is_importable(function, home):
            self._write(f"{home}.{function.__qualname__}")
            return
        if not (installed or self._follows_code):
            self._write(function.__qualname__)
            return
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                cells.append(cell.cell_contents)
        self._items("function", [function.__code__, function.__defaults__, function.__kwdefaults__, cells])
        self._add(vars(function))
        if installed:
            return
        uses, known = bytecode.uses(function.__code__), function.__globals__
        self._names.update(uses.names)
        if "__file__" in uses.globals and known.get("__file__"):
            self._homes.add(os.path.dirname(os.path.abspath(known["__file__"])))
        self._any_attribute |= uses.any_attribute
        for name in [name for name in known if not _is_special(name)] if uses.any_global else uses.globals:
            if name in known:
                self._add((name.encode(), known[name]))
        for name, wanted, level in uses.imports:
            with suppress(ImportError):
                spec = None if level else importlib.util.find_spec(name.partition(".")[0])
                if spec is None or not self._is_installed(spec.name, spec.origin):
                    self._module(__import__(name, known, None, wanted, level))

    def _class(self, kind: type) -> None:
        self._write(kind.__qualname__)
        if self._is_installed(kind.__module__):
            self._write(kind.__module__)
        elif self._follows_code:
            # Of the special attributes only methods count: Python adds others as a class is used.
            own = [(name.encode(), item) for name, item in vars(kind).items() if _counts(name, item)]
            self._add((kind.__bases__, sys.modules.get(kind.__module__) if _is_compiled(kind) else None))
            for pair in own:
                self._add(pair)

    def _module(self, module: ModuleType) -> None:
        self._write(module.__name__)
        file = getattr(module, "__file__", None)
        if self._follows_code and not self._is_installed(module.__name__, file):
            self._modules[module.__name__] = module
            if file and not file.endswith(".py"):  # compiled, so that only its file tells of a change
                self._add(stamp(file))

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        """Those of the user's modules that the code may use."""
        for title, module in self._modules.items():
            for name, item in sorted(vars(module).items()):
                if name in self._names or (self._any_attribute and not _is_special(name)):
                    yield f"{title}:{name}", item

    def _is_installed(self, module: str | None, file: str | None = None) -> bool:
        if packages.is_own(module) or file in ("built-in", "frozen"):
            return True
        # A class of a compiled module may name one that is not imported, or that has no file.
        for name in (module or "", (module or "").partition(".")[0]):
            file = file or getattr(sys.modules.get(name), "__file__", None)
        if (folder := packages.installed_in(file)) is None or module == "__main__":
            return module in sys.builtin_module_names
        self._sites.add(folder)
        return True


def _is_importable(function: FunctionType, module: str | None) -> bool:
    found: Any = sys.modules.get(module or "")
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is function


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_compiled(kind: type) -> bool:
    return not (getattr(sys.modules.get(kind.__module__), "__file__", None) or ".py").endswith(".py")


def _counts(name: str, item: object) -> bool:
    if name == "_abc_impl" or type(item).__name__.endswith("descriptor"):
        return False
    return not _is_special(name) or isinstance(item, FunctionType | staticmethod | classmethod)
