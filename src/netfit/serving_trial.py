"""Running a model's trial as a server would: requests in threads, and workers in processes.

It is imported by the measured process, and so imports little.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from netfit.measure.marks import restart_high_water_mark
from netfit.signals import SIGNALLED


class RequestThreads:
    """One lasting thread for each request. A step starts them together and waits for all."""

    def __init__(self, requests: Sequence[Callable[[], None]]) -> None:
        self._threads = [(ThreadPoolExecutor(1), request) for request in requests]

    def step(self) -> None:
        start = threading.Barrier(len(self._threads))

        def serve(request: Callable[[], None]) -> None:
            start.wait()
            request()

        try:
            for future in [thread.submit(serve, request) for thread, request in self._threads]:
                future.result()
        except BaseException:
            start.abort()  # A thread that could not be started would keep the others waiting.
            raise


class Workers:
    """Further processes, each of which carries out a stage whenever this one does."""

    def __init__(self, command: Sequence[str], count: int) -> None:
        pipe = subprocess.PIPE
        self._others = [subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) for _ in range(count)]

    def together(self, stage: Callable[[], None]) -> None:
        """If a worker has ended, this process ends with its status."""
        for other in self._others:
            assert other.stdin
            try:
                other.stdin.write(b".")
            except BrokenPipeError:
                _leave_as(other)
        stage()
        for other in self._others:
            assert other.stdout
            if not other.stdout.read(1):
                _leave_as(other)

    def close(self) -> None:
        for other in self._others:
            other.kill()
            other.wait()


class Follower:
    """A worker's side of `Workers`. What the model prints goes to standard error."""

    def __init__(self) -> None:
        self._replies = os.dup(1)
        os.dup2(2, 1)

    def together(self, stage: Callable[[], None]) -> None:
        if not os.read(0, 1):
            sys.exit()
        restart_high_water_mark()
        stage()
        try:
            os.write(self._replies, b".")
        except BrokenPipeError:
            sys.exit()


def _leave_as(worker: subprocess.Popen[bytes]) -> None:
    code = worker.wait()
    sys.exit(SIGNALLED - code if code < 0 else code or 1)
