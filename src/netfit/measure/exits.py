"""How a process ended that is not netfit's child."""

from __future__ import annotations

import contextlib
import os
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

# From linux/pidfd.h, as of Linux 6.15: struct pidfd_info begins with a mask and ends with the exit code.
_INFO = struct.Struct("Q52xi")
_GET_INFO, _INFO_EXIT = 0xC040FF0B, 1 << 3


@contextlib.contextmanager
def watching_exit(pid: int) -> Iterator[Callable[[], int | None]]:
    """Yield a function to call once the process has ended: its code as `subprocess` gives it, or None if unknown."""
    with contextlib.ExitStack() as stack:
        descriptor = None
        with contextlib.suppress(OSError, AttributeError):
            descriptor = os.pidfd_open(pid)
            stack.callback(os.close, descriptor)

        def code() -> int | None:
            status = _zombie_status(pid)
            if status is None and descriptor is not None:
                status = _reaped_status(descriptor)
            return None if status is None else os.waitstatus_to_exitcode(status)

        yield code


def _zombie_status(pid: int) -> int | None:
    """Until its parent collects it, field 52 of /proc/PID/stat has it, for a process of the same user (proc(5))."""
    with contextlib.suppress(OSError, IndexError, psutil.Error):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        status = int(fields[52 - 3])
        if fields[0] == b"Z" and (status or os.geteuid() in (0, psutil.Process(pid).uids().effective)):
            return status
    return None


def _reaped_status(descriptor: int) -> int | None:
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            mask, status = _INFO.unpack(fcntl.ioctl(descriptor, _GET_INFO, _INFO.pack(_INFO_EXIT, 0)))
            return int(status) if mask & _INFO_EXIT else None
    return None
