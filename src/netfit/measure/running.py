"""The three things that can be measured: a command, a running process, and a block of this program."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import IO, Any

import psutil

from netfit.errors import NetfitError, SettingError
from netfit.measure import marks
from netfit.measure.exits import watching_exit
from netfit.measure.gpu import open_gpus
from netfit.measure.orphans import adopting
from netfit.measure.processes import ProcessTree, high_water_mark, is_alive
from netfit.measure.recorder import Recorder
from netfit.measure.result import Ending, Measurement
from netfit.shapes import parse_count
from netfit.signals import INTERRUPTIONS, SIGNALLED, handling
from netfit.units import KIB, format_size

_SIGKILL = 9
_POLL_SECONDS = 0.02
_QUIET_SECONDS = 1
"""Helpers that end just after their command are waited for without a word."""


def run(
    command: Sequence[str | os.PathLike[str]],
    *,
    stdout: IO[Any] | int | None = None,
    env: Mapping[str, str] | None = None,
    seconds: float | None = None,
    notify: Callable[[str], object] = lambda note: None,
    supervise: Callable[[Recorder], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> Measurement:
    """Run `command`, a program and its arguments, to its end, measuring it and its descendants.

    `stdout` is as for `subprocess`, and `env` adds to the environment. Ctrl-C, SIGTERM and SIGHUP go on to it.
    Processes that it leaves running are measured until they end or `seconds` more pass; `notify` is told of that wait.
    `supervise` is for netfit's own trials of a model.
    """
    if isinstance(command, str) or not command:
        raise SettingError(f"command: {command!r} is not a program and its arguments; write ['python', 'train.py']")
    words = [os.fspath(word) for word in command]
    ready: Future[Recorder] = Future()
    with contextlib.ExitStack() as stack:
        gpus, orphans = stack.enter_context(open_gpus()), stack.enter_context(adopting())
        address = stack.enter_context(marks.listening(lambda mark: ready.result().mark(mark)))
        child = _start(words, stdout, {**os.environ, **(env or {}), marks.ADDRESS: address})
        inherited = high_water_mark(psutil.Process()) or 0
        root = psutil.Process(child.pid)
        recorder = Recorder(ProcessTree(root, lambda: orphans.find(root, address)), gpus)
        stack.enter_context(supervise(recorder))
        ready.set_result(recorder)
        interruptions = stack.enter_context(_outliving_interruptions(child))
        with recorder.sampling():
            code, peak = _wait(child)
            ending = _ending(code, recorder)
            if _follow(recorder, interruptions, _QUIET_SECONDS if seconds is None else seconds) and seconds is None:
                notify("The command has ended. Measuring what it left running; Ctrl-C stops and reports.")
                _follow(recorder, interruptions, None)
    if left := min((member.pid for member in recorder.alive()), default=None):
        recorder.notes.append(f"It left process {left} running; `netfit measure --pid {left}` follows that one.")
    # A child's ru_maxrss starts from its parent's mark, so only a higher figure is its own.
    if peak > inherited:
        recorder.include_peak(peak)
    measurement = recorder.measurement(shlex.join(words), ending)
    return replace(measurement, host_incomplete=True) if left and seconds is None else measurement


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
    """Measure a running process and its descendants until all end, `seconds` pass, or Ctrl-C, SIGTERM or SIGHUP.

    They are left as they are.
    """
    process, subject = find_process(pid)
    with open_gpus() as gpus, watching_exit(process.pid) as exit_code, _outliving_interruptions() as interruptions:
        recorder = Recorder(ProcessTree(process), gpus)
        if earlier := recorder.tree.reset_peaks():
            recorder.notes.append(
                f"It had already peaked at {format_size(earlier)}. A lower spike counts only if a sample caught it."
            )
        deadline, ending = _deadline(seconds), Ending()
        with recorder.sampling():
            while is_alive(process) and not interruptions and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if not is_alive(process):
                ending = _observed_ending(exit_code(), recorder)
                _follow(recorder, interruptions, deadline - time.monotonic())
    return recorder.measurement(subject, ending)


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
        recorder = Recorder(ProcessTree(psutil.Process()), gpus)
        marks.send(None, begins=False)
        marks.restart_high_water_mark()
        recorder.tree.reset_peaks()
        marks.recorders[recorder.mark] = os.getpid()
        try:
            with recorder.sampling():
                yield recording
        finally:
            del marks.recorders[recorder.mark]
            recorder.sample()
            recording._measurement = recorder.measurement(name, Ending())


def _start(words: Sequence[str], stdout: IO[Any] | int | None, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(words, stdout=stdout, env=env)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise SettingError(f"{words[0]}: cannot be started ({cause}); {_how_to_start(words)}") from error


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


def _follow(recorder: Recorder, interruptions: Sequence[int], seconds: float | None) -> bool:
    """Wait for every process to end. Returns True if the time ran out first."""
    deadline = _deadline(seconds)
    while recorder.alive() and not interruptions:
        if time.monotonic() >= deadline:
            return True
        time.sleep(_POLL_SECONDS)
    return False


def _deadline(seconds: float | None) -> float:
    return time.monotonic() + (float("inf") if seconds is None else seconds)


def _ending(code: int, recorder: Recorder) -> Ending:
    status = SIGNALLED - code if code < 0 else code
    # A shell or launcher passes on its child's kill as a status.
    killed = recorder.recent_oom_kill() if status == SIGNALLED + _SIGKILL else False
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}") if code < 0 else None
    return Ending(status, name, killed)


def _observed_ending(code: int | None, recorder: Recorder) -> Ending:
    """The kernel counts kills for the whole machine, so without the process's own code a kill proves nothing."""
    if code is None:
        return Ending(out_of_memory=None if recorder.recent_oom_kill() else False)
    return replace(_ending(code, recorder), exit_status=None)


@contextlib.contextmanager
def _outliving_interruptions(child: subprocess.Popen[bytes] | None = None) -> Iterator[list[int]]:
    """Yield the signals as they come, so that the report is still made. A command decides itself what they mean."""
    received: list[int] = []

    def forward(number: int) -> None:
        received.append(number)
        if child and child.returncode is None and not (number == signal.SIGINT and _in_foreground()):
            with contextlib.suppress(OSError):
                os.kill(child.pid, number)

    with handling(INTERRUPTIONS, forward):
        yield received


def _in_foreground() -> bool:
    """If so, the terminal sends Ctrl-C to the command itself."""
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
