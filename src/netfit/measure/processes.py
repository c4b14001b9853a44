"""Resident memory of a process and its descendants."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import psutil

from netfit.measure.result import Usage
from netfit.units import KIB

_SEARCH_SECONDS = 0.1
"""Finding children means listing every process, so after the first second it is done this seldom."""

_HIGH_WATER = re.compile(rb"^VmHWM:\s*(\d+) kB", re.M)
_KILLS = re.compile(rb"^oom_kill (\d+)", re.M)


class ProcessTree:
    """A process and its descendants. A descendant, once seen, is followed even if its parent ends.

    `orphans` gives those whose parent ended before they were seen.
    """

    def __init__(self, root: psutil.Process, orphans: Callable[[], Iterable[psutil.Process]] = tuple) -> None:
        self.root, self._orphans = root, orphans
        self.most_alive = 1
        self.access_denied = False
        """Whether a descendant could not be read."""
        self.members = {root: 0}
        """Each with its high-water mark when last read."""
        self._began = self._searched = time.monotonic()

    def read(self, reported_peaks: Mapping[int, int]) -> Usage | None:
        """What is resident now, and the most since the last reading; None if nothing is left.

        `reported_peaks` has, by process id, the high-water marks of those that have just reset theirs.
        """
        if time.monotonic() - self._searched >= _SEARCH_SECONDS * min(self._searched - self._began, 1):
            self.search()
        resident, shares, spike = [], [], 0
        for member, before in list(self.members.items()):
            try:
                mark, now = high_water_mark(member), member.memory_info().rss
                shares.append(_proportional_size(member, now) if len(self.members) > 1 else now)
            except psutil.Error as error:
                self.access_denied |= isinstance(error, psutil.AccessDenied)
                del self.members[member]
                continue
            resident.append(now)
            if mark is not None:
                highest = max(mark, reported_peaks.get(member.pid, 0))
                spike = max(spike, highest - now if highest > before else 0)
                self.members[member] = mark
        if not any(resident):
            return None
        self.most_alive = max(self.most_alive, sum(map(bool, resident)))
        total = max(sum(shares), *resident)
        return Usage(total, total + spike)

    def add(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self.members.setdefault(psutil.Process(pid), 0)

    def reset_peaks(self) -> int | None:
        """Count no peak from before now. Returns the root's high-water mark so far."""
        self.search()
        self.members = {member: high_water_mark(member) or 0 for member in self.members}
        return self.members.get(self.root) or None

    def search(self) -> bool:
        """Look for new members, and say whether there were any."""
        found: set[psutil.Process] = set()
        for process in (*self.members, *self._orphans()):
            if process not in found:
                found.add(process)
                with contextlib.suppress(psutil.Error):
                    found.update(process.children(recursive=True))
        new = found - self.members.keys()
        self.members |= dict.fromkeys(new, 0)
        self._searched = time.monotonic()
        return bool(new)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def high_water_mark(process: psutil.Process) -> int | None:
    """The most that the process has had resident, where the kernel says: Linux and Windows."""
    if psutil.WINDOWS:
        with contextlib.suppress(psutil.Error):
            return getattr(process.memory_info(), "peak_wset", None)
    kibibytes = _find(_HIGH_WATER, f"/proc/{process.pid}/status")
    return None if kibibytes is None else kibibytes * KIB


def oom_kill_count() -> int | None:
    """How many processes Linux has killed for lack of memory, on the machine or under a container's limit."""
    return _find(_KILLS, "/proc/vmstat")


def _proportional_size(process: psutil.Process, resident: int) -> int:
    """Its proportional set size, in which a page that forked workers share is split among them."""
    if psutil.LINUX and resident:
        with contextlib.suppress(psutil.AccessDenied):
            return getattr(process.memory_full_info(), "pss", resident)
    return resident


def _find(pattern: re.Pattern[bytes], path: str) -> int | None:
    try:
        found = pattern.search(Path(path).read_bytes())
    except OSError:
        return None
    return int(found[1]) if found else None
