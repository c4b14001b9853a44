"""Returning freed memory to the system."""

from __future__ import annotations

import ctypes
import sys

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Have glibc give back the freed memory that it would otherwise keep. Other C libraries have no such call."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)
