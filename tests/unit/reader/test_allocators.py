import platform
import subprocess
import sys

import pytest

FAULTS = """
import resource, sys
from raydata_feed.reader.allocators import reuse_freed_memory

if sys.argv[1] == "reuse":
    reuse_freed_memory()
before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
for row in range(100):
    steps = [b"x" * (2_000_000 + step) for step in range(3)]
    del steps
print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the habit is glibc's")
def test_the_memory_that_one_row_frees_serves_the_next():
    plain, reused = (int(subprocess.check_output([sys.executable, "-c", FAULTS, how])) for how in ("plain", "reuse"))
    assert reused < plain / 10
