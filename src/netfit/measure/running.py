"""The three things that can be measured: a command, a running process, and a block of this program."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import IO, Any

import psutil

from netfit.errors import NetfitError, SettingError
from netfit.measure import marks
from netfit.measure.gpu import open_gpus
from netfit.measure.processes import high_water_mark, restart_high_water_mark
from netfit.measure.recorder import Recorder
from netfit.measure.result import Ending, Measurement
from netfit.shapes import parse_count
from netfit.units import KIB, format_size

_SIGNALLED = 128
"""A shell's exit status for a process that a signal ended is this and the signal's number."""
_SIGKILL = 9
_FORWARDED = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def run(
    command: Sequence[str | os.PathLike[str]],
    *,
    stdout: IO[Any] | int | None = None,
    env: Mapping[str, str] | None = None,
) -> Measurement:
    """Run `command`, a program and its arguments, to its end, measuring it and its children.

    `stdout` is as for `subprocess`, and `env` adds to the environment. Ctrl-C, SIGTERM and SIGHUP go on to it.
    """
    if isinstance(command, str) or not command:
        raise SettingError(f"command: {command!r} is not a program and its arguments; write ['python', 'train.py']")
    words = [os.fspath(word) for word in command]
    ready: Future[Recorder] = Future()
    with open_gpus() as gpus, marks.listening(lambda mark: ready.result().mark(mark)) as address:
        try:
            child = subprocess.Popen(words, stdout=stdout, env={**os.environ, **(env or {}), marks.ADDRESS: address})
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise SettingError(f"{words[0]}: cannot be started ({cause}); {_how_to_start(words)}") from error
        inherited = high_water_mark(psutil.Process()) or 0
        recorder = Recorder(psutil.Process(child.pid), gpus)
        ready.set_result(recorder)
        with _forwarding_signals(child), recorder.sampling():
            code, peak = _wait(child)
    if left := sorted(member.pid for member in recorder.tree.members if _is_alive(member)):
        recorder.notes.append(f"It left process {left[0]} running; `netfit measure --pid {left[0]}` follows that one.")
    # A child's ru_maxrss starts from its parent's mark, so only a higher figure is its own.
    if peak > inherited:
        recorder.include_peak(peak)
    return recorder.measurement(shlex.join(words), _ending(code, recorder))


def find_process(pid: int) -> tuple[psutil.Process, str]:
    """A process that can be measured, and what to call it."""
    try:
        process = psutil.Process(parse_count(pid, "pid"))
        subject = f"pid {process.pid} ({process.name()})"
        if not process.memory_info().rss:
            raise psutil.NoSuchProcess(process.pid)
    except psutil.AccessDenied as error:
        raise SettingError(f"pid: {pid} belongs to another user; run netfit as that user") from error
    except psutil.Error as error:
        raise SettingError(f"pid: no program is running as process {pid}; look its id up with ps or top") from error
    return process, subject


def attach(pid: int, *, seconds: float | None = None) -> Measurement:
    """Measure a running process and its children until it ends, `seconds` pass, or Ctrl-C. It is left as it is."""
    process, subject = find_process(pid)
    with open_gpus() as gpus:
        recorder = Recorder(process, gpus)
        if earlier := recorder.tree.reset_peaks():
            recorder.notes.append(
                f"It had already peaked at {format_size(earlier)}. A lower spike counts only if a sample caught it."
            )
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        with recorder.sampling(), contextlib.suppress(KeyboardInterrupt):
            while _is_alive(process) and time.monotonic() < deadline:
                time.sleep(0.02)
    return recorder.measurement(subject, Ending(out_of_memory=not _is_alive(process) and recorder.recent_oom_kill()))


class Recording:
    """What `record` yields."""

    _measurement: Measurement | None = None

    @property
    def measurement(self) -> Measurement:
        if self._measurement is None:
            raise NetfitError("the recording is still running; read its measurement after the `with` block")
        return self._measurement


@contextlib.contextmanager
def record(name: str = "this process") -> Iterator[Recording]:
    """Measure this process and its children over a `with` block, even one that raises."""
    recording = Recording()
    with open_gpus() as gpus:
        recorder = Recorder(psutil.Process(), gpus)
        marks.send(None, begins=False)
        restart_high_water_mark()
        recorder.tree.reset_peaks()
        marks.recorders[recorder.mark] = os.getpid()
        try:
            with recorder.sampling():
                yield recording
        finally:
            del marks.recorders[recorder.mark]
            recorder.sample()
            recording._measurement = recorder.measurement(name, Ending())


def _how_to_start(words: Sequence[str]) -> str:
    """No shell reads the command, which people often forget."""
    if words[0].lower().endswith(".py") and os.path.isfile(words[0]):
        return f"put the interpreter first: python {shlex.join(words)}"
    if re.match(r"\w+=", words[0]):
        return f"set variables through env: env {shlex.join(words)}"
    if len(words) == 1 and " " in words[0] and not os.path.exists(words[0]):
        return f"leave out the quotes, or use a shell: sh -c {shlex.quote(words[0])}"
    return "check its name and permissions"


def _wait(child: subprocess.Popen[bytes]) -> tuple[int, int]:
    """Its return code, and the highest mark of it and the children that it waited for (0 on Windows)."""
    if sys.platform == "win32":
        return child.wait(), 0
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    return child.returncode, usage.ru_maxrss * (1 if sys.platform == "darwin" else KIB)


def _ending(code: int, recorder: Recorder) -> Ending:
    status = _SIGNALLED - code if code < 0 else code
    # A shell or launcher passes on its child's kill as a status.
    killed = recorder.recent_oom_kill() if status == _SIGNALLED + _SIGKILL else False
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}") if code < 0 else None
    return Ending(status, name, killed)


@contextlib.contextmanager
def _forwarding_signals(child: subprocess.Popen[bytes]) -> Iterator[None]:
    """Outlive an interruption, so that the command decides what it means and is still reported."""

    def forward(number: int, _frame: object) -> None:
        if child.returncode is None and not (number == signal.SIGINT and _in_foreground()):
            with contextlib.suppress(OSError):
                os.kill(child.pid, number)

    numbers = _FORWARDED if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    """If so, the terminal sends Ctrl-C to the command itself."""
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
