"""The threads that share a kernel's blocks."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")


class Team:
    """The calling thread is lane 0."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._pool = ThreadPoolExecutor(max(lanes - 1, 1), "netfit")
        self._parked: list[Future[None]] = []
        self._dismiss: Callable[[], None] | None = None

    def each(self, function: Callable[[Item, int], None], items: Iterable[Item]) -> None:
        """Call `function(item, lane)` for every item, and return when all have ended, even if one fails."""
        queue = deque(items)

        def work(lane: int) -> None:
            try:
                with np.errstate(all="ignore"):
                    for item in _drain(queue):
                        function(item, lane)
            finally:
                queue.clear()

        helping = range(1, min(self.lanes, len(queue)))
        if helping:
            self.release()
        helpers = [self._pool.submit(work, lane) for lane in helping]
        try:
            work(0)
        finally:
            started = [helper for helper in helpers if not helper.cancel()]
            if started:
                wait(started)
        for helper in started:
            helper.result()

    @property
    def is_parked(self) -> bool:
        return self._dismiss is not None

    def park(self, stay: Callable[[int], None], dismiss: Callable[[], None]) -> None:
        """Have each helper call `stay(lane)`, which returns after `dismiss` is called."""
        self._dismiss = dismiss
        self._parked = [self._pool.submit(stay, lane) for lane in range(1, self.lanes)]

    def release(self) -> None:
        if self._dismiss is not None:
            self._dismiss()
            wait([helper for helper in self._parked if not helper.cancel()])
            self._dismiss = None


def _drain(queue: deque[Item]) -> Iterator[Item]:
    with contextlib.suppress(IndexError):
        while True:
            yield queue.popleft()


class _OneBlasThread:
    """Our threads each call the BLAS, so it must start none. The setting is the process's, and runs may overlap."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = _blas().limit(limits=1)
            self._users += 1

    def __exit__(self, *_failure: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


ONE_BLAS_THREAD = _OneBlasThread()
