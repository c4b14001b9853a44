"""Resident memory of a process and its descendants."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from netfit.measure.result import Usage
from netfit.units import KIB

_SEARCH_SECONDS = 0.1
"""Finding children means listing every process, so after the first second it is done this seldom."""

_HIGH_WATER = re.compile(rb"^VmHWM:\s*(\d+) kB", re.M)
_FILE_PAGES = re.compile(rb"^RssFile:\s*(\d+) kB", re.M)
_SHARES = re.compile(rb"^Pss(?:_File)?:\s*(\d+) kB", re.M)
_KILLS = re.compile(rb"^oom_kill (\d+)", re.M)


class _Resident(NamedTuple):
    whole: int
    share: int
    """The proportional set size, in which a page that several processes map is split among them."""
    files: int = 0
    files_share: int = 0

    @classmethod
    def shared(cls, process: psutil.Process, whole: int) -> _Resident:
        """With its shares, where the system gives them: Linux, from 5.3 on for those of files."""
        try:
            sizes = [
                int(size) * KIB for size in _SHARES.findall(Path(f"/proc/{process.pid}/smaps_rollup").read_bytes())
            ]
        except OSError:
            sizes = []
        if len(sizes) < 2:
            return cls(whole, sizes[0] if sizes else process.memory_info().rss)
        return cls(whole, sizes[0], (_find(_FILE_PAGES, f"/proc/{process.pid}/status") or 0) * KIB, sizes[1])


class ProcessTree:
    """A process and its descendants. A descendant, once seen, is followed even if its parent ends.

    `orphans` gives those whose parent ended before they were seen.
    """

    def __init__(self, root: psutil.Process, orphans: Callable[[], Iterable[psutil.Process]] = tuple) -> None:
        self.root, self._orphans = root, orphans
        self.in_step = False
        """Whether the members do the same work at once, so that their spikes between two readings add up."""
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
        resident, spikes = {}, [0]
        for member, before in list(self.members.items()):
            try:
                mark, now = high_water_mark(member), member.memory_info().rss
                resident[member] = _Resident.shared(member, now) if len(self.members) > 1 else _Resident(now, now)
            except psutil.Error as error:
                self.access_denied |= isinstance(error, psutil.AccessDenied)
                del self.members[member]
                continue
            if mark is not None:
                highest = max(mark, reported_peaks.get(member.pid, 0))
                is_new = highest > before or (self.in_step and mark < before)  # Workers reset their marks unasked.
                spikes.append(max(highest - now, 0) if is_new else 0)
                self.members[member] = mark
        alive = [each for each in resident.values() if each.whole]
        if not alive:
            return None
        self.most_alive = max(self.most_alive, len(alive))
        # Programs outside the tree take shares of the same libraries, and in a container would not be there.
        outside = max(max(each.files for each in alive) - sum(each.files_share for each in alive), 0)
        total = max(sum(each.share for each in alive) + outside, *(each.whole for each in alive))
        return Usage(total, total + (sum(spikes) if self.in_step else max(spikes)))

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


def _find(pattern: re.Pattern[bytes], path: str) -> int | None:
    try:
        found = pattern.search(Path(path).read_bytes())
    except OSError:
        return None
    return int(found[1]) if found else None
