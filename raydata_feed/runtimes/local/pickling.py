"""How a pipeline reaches reader processes: pickled once, into a file in memory whose arrays they all share."""

from __future__ import annotations

import io
import mmap
import pickle
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any, BinaryIO

import cloudpickle
import numpy as np

from raydata_feed.plan.program import Work
from raydata_feed.runtimes.local.mapped_arrays import by_file_name
from raydata_feed.runtimes.local.shared_memory import unnamed_file

OBJECT_GROWTH = 4  # about how much larger Python objects are than their pickle
MEMORY_SHARE = 0.25  # of the free memory, that the readers' copies may take
_registering = threading.Lock()  # cloudpickle has one list of modules for the whole process


def modules_being_imported() -> list[ModuleType]:
    """Those whose top level is making the feed. Like the script, they travel by value, and no reader may run them.

    Pickling a name from one would also wait for its import to end, which may wait for the feed.
    """
    found = []
    for thread in {threading.current_thread(), threading.main_thread()}:
        # A variable that held this frame would keep every caller's loader open until the next garbage collection.
        for frame, _ in traceback.walk_stack(sys._current_frames().get(thread.ident or 0)):
            name, code = frame.f_globals.get("__name__", "__main__"), frame.f_code
            is_top_level = code.co_name == "<module>" and code.co_filename == frame.f_globals.get("__file__")
            if is_top_level and name != "__main__" and name in sys.modules:
                found.append(sys.modules[name])
    return found


class _Pickle(io.BytesIO):
    """It gives up as soon as it is too large, since merely pickling a large dataset could fill the memory."""

    def __init__(self, readers: int):
        import psutil

        self.arrays: list[pickle.PickleBuffer] = []
        self._readers, self._needed, self._room = readers, 0, MEMORY_SHARE * psutil.virtual_memory().available

    def write(self, data: Any) -> int:
        self._take(OBJECT_GROWTH * memoryview(data).nbytes * self._readers)
        return super().write(data)

    def add_array(self, array: pickle.PickleBuffer) -> None:
        self._take(array.raw().nbytes)
        self.arrays.append(array)

    def check_room(self, size: int) -> None:
        if (needed := self._needed + size) > self._room:
            raise MemoryError(f"copies of it for {self._readers} reader(s) would take {needed >> 20} MiB or more")

    def _take(self, size: int) -> None:
        self.check_room(size)
        self._needed += size


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, output: _Pickle, unimportable: list[str]):
        super().__init__(output, 5, buffer_callback=output.add_array)
        self._output, self._unimportable = output, unimportable

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "is_cuda") and value.is_cuda:
            raise pickle.PicklingError("it holds a tensor on a GPU, which every reader would copy")
        if hasattr(type(value), "_open_loan"):
            raise pickle.PicklingError("a function refers to a queue, which other processes reach only through Ray")
        if isinstance(value, np.ndarray) and (reduced := by_file_name(value)):
            return reduced
        self._output.check_room(_array_bytes(value))  # some kinds of array copy themselves to be pickled
        if self._is_only_a_name(value):
            raise pickle.PicklingError(f"{value!r} is in {value.__module__}, whose import makes the feed")
        return super().reducer_override(value)

    def _is_only_a_name(self, value: Any) -> bool:
        """As a function under functools.cache is, which cloudpickle cannot send by value."""
        kind: Any = type(value)
        if isinstance(value, type) or not callable(value) or kind.__reduce__ is object.__reduce__:
            return False
        return getattr(value, "__module__", None) in self._unimportable and isinstance(value.__reduce__(), str)


def _array_bytes(value: Any) -> int:
    if hasattr(type(value), "nbytes"):
        with suppress(Exception):  # a sparse tensor has no such size
            return int(value.nbytes)
    return 0


@contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    with _registering, ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def save(work: Work, readers: int, importing: list[ModuleType]) -> BinaryIO:
    """Raises whatever pickling does, or MemoryError if the readers' copies would be too large."""
    objects, unimportable = _Pickle(readers), [module.__name__ for module in importing]
    with _by_value(importing):
        _Pickler(objects, unimportable).dump(work)
    # Another category would make every reader import its library.
    filters = [each for each in warnings.filters if each[2].__module__ == "builtins"]
    file, places = unnamed_file(), []
    with open(file.fileno(), "wb", closefd=False) as writer:
        for array in objects.arrays:
            places.append((writer.seek(-writer.tell() % 64, io.SEEK_CUR), writer.write(array.raw())))
        start = writer.tell()
        pickle.dump((objects.getvalue(), places, unimportable, filters), writer)
        writer.write(start.to_bytes(8))
    return file


def load(file: int) -> Work:
    """The arrays are mapped copy-on-write, so a function that changes one changes only its own."""
    memory = memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_COPY))
    objects, places, unimportable, filters = pickle.loads(memory[int.from_bytes(memory[-8:]) :])
    sys.modules.update(dict.fromkeys(unimportable))  # None makes an import fail
    work: Work = pickle.loads(objects, buffers=[memory[start : start + size] for start, size in places])
    warnings.filters[:0] = filters  # type: ignore[index]
    return work
