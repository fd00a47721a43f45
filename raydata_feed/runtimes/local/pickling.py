"""How a pipeline reaches reader processes: pickled once, into a file in memory whose arrays they all share."""

from __future__ import annotations

import io
import mmap
import pickle
from typing import Any, BinaryIO

import cloudpickle

from raydata_feed.plan.program import Work
from raydata_feed.runtimes.local.shared_memory import unnamed_file

OBJECT_GROWTH = 4  # about how much larger Python objects are than their pickle
MEMORY_SHARE = 0.25  # of the free memory, that the readers' copies may take


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "is_cuda") and value.is_cuda:
            raise pickle.PicklingError("it holds a tensor on a GPU, which every reader would copy")
        return super().reducer_override(value)


def save(work: Work, readers: int) -> BinaryIO:
    """Raises whatever pickling does, or MemoryError if the readers' copies would be too large."""
    import psutil

    objects, arrays = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(objects, 5, buffer_callback=arrays.append).dump(work)
    needed = sum(array.raw().nbytes for array in arrays) + OBJECT_GROWTH * objects.tell() * readers
    if needed > MEMORY_SHARE * psutil.virtual_memory().available:
        raise MemoryError(f"copies of it for {readers} reader(s) would take {needed >> 20} MiB")
    file, places = unnamed_file(), []
    with open(file.fileno(), "wb", closefd=False) as writer:
        for array in arrays:
            places.append((writer.seek(-writer.tell() % 64, io.SEEK_CUR), writer.write(array.raw())))
        start = writer.tell()
        pickle.dump((objects.getvalue(), places), writer)
        writer.write(start.to_bytes(8))
    return file


def load(file: int) -> Work:
    """The arrays are mapped copy-on-write, so a function that changes one changes only its own."""
    memory = memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_COPY))
    objects, places = pickle.loads(memory[int.from_bytes(memory[-8:]) :])
    work: Work = pickle.loads(objects, buffers=[memory[start : start + size] for start, size in places])
    return work
