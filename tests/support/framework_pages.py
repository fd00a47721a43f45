"""Runs a page of docs/frameworks in a process that has imported its framework already."""

import contextlib
import re

from places import ROOT


def run_page(name, folder):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / "frameworks" / name).read_text(), re.M | re.S)
    assert blocks
    with contextlib.chdir(folder):
        exec(compile("\n".join(blocks), name, "exec"), {"__name__": "page"})
