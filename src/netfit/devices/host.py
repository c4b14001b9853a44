"""The memory and cores that this process may use, under a container's limits too.

The files and their units are those of the kernel's Documentation/admin-guide/cgroup-v2.rst and cgroup-v1/.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# For cgroup v2 and v1: the files of the limit and the use, and the statistic of the cache that can be dropped.
_MEMORY_FILES = {
    2: ("memory.max", "memory.current", b"inactive_file"),
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", b"total_inactive_file"),
}
# The files that hold the quota of processor time, then its period.
_QUOTA_FILES = {2: ("cpu.max",), 1: ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def available_memory(root: Path = Path("/"), *, whole_cache: bool = False) -> int:
    """Bytes that this process could still take: the system's figure, or less under a cgroup's limit.

    A cgroup's idle file cache counts as free. With `whole_cache` so does the part in use, which goes before any kill.
    """
    import psutil  # Estimates of text formats do without it.

    room = psutil.virtual_memory().available
    for version, folder in cgroup_folders("memory", root=root):
        limit, use, droppable = _MEMORY_FILES[version]
        with contextlib.suppress(ValueError):  # No such group, or a limit of "max".
            most, used = map(int, _words(folder, limit, use))
            statistics = _words(folder, "memory.stat")
            names = [droppable, droppable.replace(b"inactive", b"active")] if whole_cache else [droppable]
            cache = sum(int(statistics[statistics.index(name) + 1]) for name in names if name in statistics)
            room = min(room, most - used + cache)
    return max(room, 0)


def usable_cores(root: Path = Path("/"), *, logical: bool = False) -> int:
    """Physical cores (or hardware threads, if `logical`), at most what affinity and a cgroup's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for version, folder in cgroup_folders("cpu", root=root):
        with contextlib.suppress(ValueError):  # No such group, or a quota of "max".
            quota, period = map(int, _words(folder, *_QUOTA_FILES[version]))
            if quota > 0:
                cores = min(cores, -(-quota // period))
    if logical:
        return cores
    import psutil

    return min(psutil.cpu_count(logical=False) or cores, cores)


def cgroup_folders(controller: str, pid: int | None = None, root: Path = Path("/")) -> Iterator[tuple[int, Path]]:
    """The version and folder of a process's cgroup, then of each above it. In a container only the last may exist."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode((root / f"proc/{pid or 'self'}/cgroup").read_bytes()).splitlines():
            controllers, _, group = line.partition(":")[2].partition(":")
            if not controllers or controller in controllers.split(","):
                version, mount = (1, controller) if controllers else (2, "")
                path = PurePosixPath(group.lstrip("/"))
                yield from ((version, root / "sys/fs/cgroup" / mount / each) for each in (path, *path.parents))


def _words(folder: Path, *names: str) -> list[bytes]:
    try:
        return [word for name in names for word in (folder / name).read_bytes().split()]
    except OSError:
        return []
