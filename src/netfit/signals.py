"""The signals that ask a process to end."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

SIGNALLED = 128
"""A shell's exit status for a process that a signal ended is this and the signal's number."""

TERMINATIONS = tuple(each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP"))
INTERRUPTIONS = (signal.SIGINT, *TERMINATIONS)


@contextlib.contextmanager
def handling(numbers: Iterable[signal.Signals], handler: Callable[[int], object]) -> Iterator[None]:
    """Pass these signals to `handler` within the block, if it is on the main thread, where Python handles them.

    A hang-up that is ignored, as under nohup, stays ignored.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda received, _frame: handler(received))
        for number in numbers
        if on_main_thread and not (number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN)
    }
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def exit_once(number: int) -> None:
    """Leave by an exception, as Ctrl-C does, so that a half-written file is removed.

    A closed terminal hangs up twice, and the second must not cut that short.
    """
    for each in TERMINATIONS:
        signal.signal(each, signal.SIG_IGN)
    raise SystemExit(SIGNALLED + number)
