"""What this machine has to give."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

# For cgroup v2 and v1: the folder under /sys/fs/cgroup, the limit, the use, and the cache that can be dropped.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def usable_threads() -> int:
    """Physical cores, of those that this process may run on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(psutil.cpu_count(logical=False) or allowed, allowed)


def trim_heap() -> None:
    """Have glibc give back the freed memory that it would otherwise keep. Other C libraries have no such call."""
    if trim := _malloc_trim():
        trim(0)


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process could still take: the system's figure, or less under a cgroup's limit."""
    return max(min([psutil.virtual_memory().available, *_cgroup_room(root)]), 0)


def _cgroup_room(root: Path) -> Iterator[int]:
    """Under each limit from this process's group up. In a container only the top folder may exist."""
    try:
        lines = (root / "proc/self/cgroup").read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return
    for controllers, _, group in (line.partition(":")[2].partition(":") for line in lines):
        for name in _CGROUP_FILES.keys() & controllers.split(","):
            mount, limit, use, droppable = _CGROUP_FILES[name]
            path = PurePosixPath(group.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / mount / each for each in (path, *path.parents)):
                with contextlib.suppress(OSError, ValueError):  # No such group, or a limit of "max".
                    room = int((folder / limit).read_bytes()) - int((folder / use).read_bytes())
                    yield room + _statistic(folder, droppable)


def _statistic(folder: Path, name: str) -> int:
    with contextlib.suppress(OSError, ValueError):
        words = (folder / "memory.stat").read_bytes().split()
        return int(words[words.index(name.encode()) + 1])
    return 0
