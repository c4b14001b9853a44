"""Marking phases in a user's own code, and carrying the marks to whoever is recording."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

BASELINE, LOAD, RUN = "import", "load", "run"
"""The phases of a measured model."""

ADDRESS = "NETFIT_MEASURE"
"""The environment variable that tells a measured command, and its children, where to send marks."""

_LONGEST_NAME = 200
_LONGEST_MESSAGE = 4096
_TIMEOUT_SECONDS = 10


class Mark(NamedTuple):
    name: str | None
    """None for a mark that only reports `peak_bytes`."""
    begins: bool
    pid: int
    thread: int
    peak_bytes: int | None
    """The process's high-water mark since its last mark; None where the kernel's cannot be reset."""


recorders: dict[Callable[[Mark], None], int] = {}
"""Those inside this process, each with the id of the process that made it, since a fork copies them."""


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Mark a phase for `netfit measure -- COMMAND` or `record()`; without either it does nothing.

    Phases may nest. Give each pass of a loop the same name, and its repeats tell a leak from a one-off jump.
    """
    name = str(name)[:_LONGEST_NAME]
    send(name, begins=True)
    try:
        yield
    finally:
        send(name, begins=False)


def send(name: str | None, *, begins: bool) -> None:
    """Returns once memory has been read, so that the reading is the one at the mark."""
    inside = [receive for receive, pid in list(recorders.items()) if pid == os.getpid()]
    address = os.environ.get(ADDRESS)
    if not (inside or address):
        return
    mark = Mark(name, begins, os.getpid(), threading.get_ident(), restart_high_water_mark())
    for receive in inside:
        receive(mark)
    if address:
        from multiprocessing.connection import Client

        # A recorder that has gone must not take the user's job with it.
        with contextlib.suppress(OSError, EOFError, ValueError), Client(address) as connection:
            connection.send_bytes(json.dumps(mark).encode())
            connection.poll(_TIMEOUT_SECONDS)


def restart_high_water_mark() -> int | None:
    """Have Linux reset this process's high-water mark, so that lower peaks show too (proc(5)). Returns the old mark."""
    try:
        with open("/proc/self/status", "rb") as status, open("/proc/self/clear_refs", "wb", buffering=0) as reset:
            kibibytes = int(status.read().partition(b"VmHWM:")[2].split()[0])
            reset.write(b"5")
    except (OSError, IndexError):
        return None
    return kibibytes << 10


@contextlib.contextmanager
def listening(receive: Callable[[Mark], None]) -> Iterator[str]:
    """Yield the address of a private socket, or on Windows a pipe, from which marks are passed to `receive`."""
    from multiprocessing.connection import Client, Listener

    done = threading.Event()

    def serve() -> None:
        while True:
            with contextlib.suppress(OSError, EOFError, ValueError, TypeError), listener.accept() as connection:
                if connection.poll(_TIMEOUT_SECONDS):
                    receive(Mark(*json.loads(connection.recv_bytes(_LONGEST_MESSAGE))))
            if done.is_set():
                return

    with Listener(backlog=64) as listener:
        server = threading.Thread(target=serve, name="netfit-marks", daemon=True)
        server.start()
        try:
            yield str(listener.address)
        finally:
            done.set()
            with contextlib.suppress(OSError):
                Client(listener.address).close()
                server.join()
