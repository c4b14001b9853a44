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


class WorkerPool:
    """The calling thread is worker 0."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._executor = ThreadPoolExecutor(max(workers - 1, 1), "netfit")
        self._spinning: list[Future[None]] = []
        self._dismiss: Callable[[], None] | None = None

    def each(self, function: Callable[[Item, int], None], items: Iterable[Item]) -> None:
        """Call `function(item, worker)` for every item, and return when all have ended, even if one fails."""
        queue = deque(items)

        def work(worker: int) -> None:
            try:
                with np.errstate(all="ignore"):
                    for item in _drain(queue):
                        function(item, worker)
            finally:
                queue.clear()

        helping = range(1, min(self.workers, len(queue)))
        if helping:
            self.release()
        helpers = [self._executor.submit(work, worker) for worker in helping]
        try:
            work(0)
        finally:
            started = [helper for helper in helpers if not helper.cancel()]
            if started:
                wait(started)
        for helper in started:
            helper.result()

    @property
    def is_spinning(self) -> bool:
        return self._dismiss is not None

    def spin(self, stay: Callable[[int], None], dismiss: Callable[[], None]) -> None:
        """Have each helper call `stay(worker)`, which returns after `dismiss` is called."""
        self._dismiss = dismiss
        self._spinning = [self._executor.submit(stay, worker) for worker in range(1, self.workers)]

    def release(self) -> None:
        if self._dismiss is not None:
            self._dismiss()
            wait([helper for helper in self._spinning if not helper.cancel()])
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
