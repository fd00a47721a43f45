"""What a run records about the machine."""

import contextlib
import platform
import re
from importlib import metadata
from pathlib import Path

from benchmarks.workload import cores

LIBRARIES = {"raydata-feed", "ray", "numpy", "pyarrow", "tensorflow", "tensorflow-cpu", "torch", "tfrecord"}
LIBRARIES |= {"opencv-python-headless", "simplejpeg", "grain", "pillow", "webdataset", "orjson"}
LIBRARIES |= {"tokenizers", "fastokens", "zephon"}
GPU_LIBRARIES = ("nvidia-dali", "nvidia-nvimgcodec", "cupy")  # their names go on with a version of CUDA


def machine() -> dict[str, object]:
    installed = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    names = [name for name in sorted(installed) if name in LIBRARIES or name.startswith(GPU_LIBRARIES)]
    return {
        "platform": platform.platform(),
        "processor": _processor(),
        "cores": cores(),
        "python": platform.python_version(),
        "libraries": {name: installed[name] for name in names},
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or platform.machine()
