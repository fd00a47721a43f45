import os
import random

import numpy as np
import pyarrow as pa
import pytest

from raydata_feed.runtimes.local.shared_memory import PAGE, Arena, unnamed_file
from raydata_feed.runtimes.local.stored import Stored, owning_view, pack


def small_arena(pages):
    file = unnamed_file()
    file.truncate(pages * PAGE)
    return Arena(file)


def test_allocations_never_overlap_and_freed_pages_are_used_again():
    arena, draw, live = small_arena(400), random.Random(0), {}
    for number in range(2000):
        if len(live) > 20:
            extent, value = live.pop(draw.choice(list(live)))
            assert (arena.bytes[extent.start :][: extent.size] == value).all()
            arena.free([extent])
        extent = arena.allocate(draw.randrange(1, 5 * PAGE))
        arena.bytes[extent.start :][: extent.size] = number % 256
        live[number] = extent, number % 256


def test_a_full_arena_is_an_error_and_a_dead_process_leaves_only_what_it_handed_over():
    arena = small_arena(12)
    kept, lost = arena.allocate(5 * PAGE), arena.allocate(6 * PAGE)
    arena.take_over([kept])
    with pytest.raises(MemoryError, match="filled this machine's memory"):
        arena.allocate(1)
    arena.free_left_by(os.getpid())
    assert arena.allocate(6 * PAGE) == lost


def test_rows_come_back_whole_and_hold_their_memory_until_the_last_array_goes():
    arena = small_arena(100)
    rows = pa.record_batch({"id": np.arange(9000), "text": ["é" * (n % 5) or None for n in range(9000)]})
    view = owning_view(arena, pack(arena, [rows.slice(7, 4000), rows.slice(0, 0)], {}))
    [extent], found = view.packed.extents, Stored(view=view).rows()
    assert found == [rows.slice(7, 4000), rows.slice(0, 0)]
    ids = found[0].column("id").to_numpy()
    del view, found
    assert arena.allocate(1).start > extent.start
    del ids
    assert arena.allocate(1).start == extent.start
