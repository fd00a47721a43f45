"""Turns `module:dataset` or `file.py:dataset` into a dataset whose functions can travel, and reads its checkpoint."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from raydata_feed.api.dataset import Dataset

_LIBRARIES = ("raydata_feed", "ray")  # readers have these, even where they lie in the current folder


def load_dataset(target: str) -> Dataset:
    place, _, attribute = target.rpartition(":")
    if not place or not attribute.isidentifier():
        raise ValueError(f"{target!r} is not like module:dataset or path/file.py:dataset")
    sys.path.insert(0, os.getcwd())
    is_file = place.endswith(".py") or os.sep in place
    if is_file and not Path(place).is_file():
        raise ValueError(f"there is no file {place!r}")
    try:
        module = _run_file(Path(place).resolve()) if is_file else importlib.import_module(place)
        found = getattr(module, attribute, None)
        dataset = found() if callable(found) else found
    except Exception as error:
        raise ValueError(f"loading {target} raised {type(error).__name__}: {error}{_where(error)}") from None
    if found is None:
        names = ", ".join(name for name, value in vars(module).items() if isinstance(value, Dataset))
        raise ValueError(f"{place} has no {attribute!r}" + f". Its datasets are: {names}" * bool(names))
    if not isinstance(dataset, Dataset):
        verb = "returned a value of type" if callable(found) else "is of type"
        raise TypeError(f"{target} {verb} {type(dataset).__name__}; name a dataset, or a function that returns one")
    _send_by_value({Path.cwd(), _root(module)})
    return dataset


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        state = json.loads(path.read_bytes())
    except ValueError:
        state = None
    if not isinstance(state, dict):
        raise ValueError(f"{path} is no JSON object. Save it with json.dump(loader.state_dict(), file)")
    return state


def _run_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    # A file called random.py must not take the place of the module of that name.
    name = f"_served_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name.replace(".", "_"), path)
    if spec is None or spec.loader is None:
        raise ImportError("the name of a Python file ends in .py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _where(error: Exception) -> str:
    """The first line of the user's code on the way to the error."""
    ours = (str(Path(__file__).parent), str(Path(importlib.__file__).parent), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    return f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""


def _root(module: object) -> Path | None:
    """The folder that a module was imported from, unless it is compiled or installed."""
    names = vars(module) if type(module) is ModuleType else {}  # a lazy module would load if it were touched
    file = names.get("__file__")
    if not isinstance(file, str) or not file.endswith(".py"):
        return None
    depth = names["__name__"].count(".") + file.endswith("__init__.py")
    root = Path(file).joinpath(*[".."] * (depth + 1))
    return None if {"site-packages", "dist-packages"} & set(root.parts) else Path(os.path.normpath(root))


def _send_by_value(roots: set[Path | None]) -> None:
    """Readers may run where the user's modules cannot be imported, so the code goes with the pipeline."""
    from ray import cloudpickle

    for name, module in list(sys.modules.items()):
        root = None if name.partition(".")[0] in _LIBRARIES else _root(module)
        if root and root in roots and module.__name__ in sys.modules:
            cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]
