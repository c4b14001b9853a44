"""Returning freed memory to the system."""

from __future__ import annotations

import ctypes
import sys

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_MALLOC_TRIM = getattr(_LIBC, "malloc_trim", None)
_M_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD = -1, 128 * 1024


def trim_heap() -> None:
    """Have glibc give back the freed memory that it would otherwise keep. Other C libraries have no such call."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)


def trim_on_free() -> None:
    """From now on, and for the whole process, have `free` itself give back the top of a heap.

    `malloc_trim` does that for the main thread's heap alone (`mtrim` in malloc.c), and the others keep up to 64 MiB.
    """
    if _LIBC and _MALLOC_TRIM:
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD)
