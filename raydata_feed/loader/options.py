"""What a process asks of its loader."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from typing import Any, get_args

from raydata_feed import checks
from raydata_feed.loader.outputs.output import Format


@dataclass(frozen=True)
class LoaderOptions:
    """How a rank wants its batches."""

    format: Format
    timeout: float | None
    device: Any = None
    data_rank: int | None = None  # if it is not the rank over the replicas

    def __post_init__(self) -> None:
        if self.format not in get_args(Format):
            raise ValueError(f"format is {self.format!r}; it must be one of {', '.join(map(repr, get_args(Format)))}")
        if self.device is not None and self.format != "torch":
            raise ValueError(f"device= moves tensors, and format is {self.format!r}. Pass format='torch'")
        if self.format == "torch" and importlib.util.find_spec("torch") is None:
            raise ModuleNotFoundError("format='torch' needs PyTorch: pip install torch", name="torch")
        object.__setattr__(self, "timeout", checks.seconds("timeout", self.timeout))
