"""Keeping hold of a command's processes when their parents end, as those of launchers and daemons do."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator

import psutil

from netfit.measure.marks import ADDRESS

_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37
_subreaper_lock = threading.Lock()
_wanted: list[int] = []
"""What the flag was before each adoption that is under way."""


class Orphans:
    """The processes that Linux hands to this one, in place of init, while it is their subreaper (prctl(2))."""

    def __init__(self) -> None:
        self._others = set(psutil.Process().children(recursive=True))
        self._alone = threading.active_count() == 1
        self._adopted: set[psutil.Process] = set()

    def find(self, root: psutil.Process, address: str) -> list[psutil.Process]:
        """Those adopted from the command `root`, which was given `address`. Any that has ended is reaped."""
        for child in set(psutil.Process().children()) - self._others - self._adopted - {root}:
            with contextlib.suppress(psutil.Error):
                # Where another thread may have started it, what it inherited tells whose it is.
                if self._alone or child.environ().get(ADDRESS) == address:
                    self._adopted.add(child)
        ended = {child for child in self._adopted if _reaped(child.pid)}
        self._adopted -= ended
        # One that has just ended may have left orphans in its turn.
        return self.find(root, address) if ended else list(self._adopted)


@contextlib.contextmanager
def adopting() -> Iterator[Orphans]:
    """Be the subreaper within the block. Only Linux has the notion; elsewhere no orphan is found."""
    with _subreaper_lock:
        _wanted.append(_swap_subreaper(1))
    try:
        yield Orphans()
    finally:
        with _subreaper_lock:
            _swap_subreaper(_wanted.pop())


def _swap_subreaper(flag: int) -> int:
    before = ctypes.c_int()
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        prctl(_GET_CHILD_SUBREAPER, ctypes.byref(before))
        prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(flag))
    return before.value


def _reaped(pid: int) -> bool:
    if sys.platform == "win32":
        return False
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == pid
    except ChildProcessError:
        return True
