"""Eviction beside jobs that enter and leave the same variant of a named cache."""

import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from raydata_feed.reader.named_cache import folders

KEY = "a" * 32


def evict_all(home):
    folders.make_room(home, "", lambda: False)


def test_no_eviction_takes_the_files_of_a_job_that_has_entered(tmp_path):
    home, done = str(tmp_path / "rows"), threading.Event()

    def evict():
        while not done.wait(0.0005):
            evict_all(home)

    with ThreadPoolExecutor(2) as pool:
        evictions = [pool.submit(evict) for _ in range(2)]
        try:
            for turn in range(300):
                variant, lock = folders.enter(home, KEY)
                file = Path(variant, f"{turn}.rows")
                file.write_text("rows")
                evict_all(home)
                assert file.exists()
                os.close(lock)
        finally:
            done.set()
    assert [each.exception() for each in evictions] == [None, None]
    evict_all(home)
    assert os.listdir(home) == []


def test_a_variant_is_not_entered_until_its_eviction_has_ended(tmp_path):
    home = str(tmp_path / "rows")
    variant, evicting = folders.enter(home, KEY)
    fcntl.flock(evicting, fcntl.LOCK_EX)
    with pytest.raises(FileNotFoundError, match="being removed"):
        folders.enter(home, KEY)
    os.close(evicting)
    _, lock = folders.enter(home, KEY)
    evict_all(home)
    assert folders.variants(home) == [variant]
    os.close(lock)
