"""PyTorch in eager mode, on a CUDA GPU or the CPU."""

from __future__ import annotations

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """PyTorch is imported late, since a script runs in another process and needs none in this one."""
    if name in ("RUNTIME", "PyTorch"):
        return getattr(importlib.import_module(f"{__name__}.runtime"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
