"""Deciding when a model's trial ends: once its memory has levelled off, or before the machine's runs out."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from netfit.devices.host import available_memory
from netfit.measure.marks import RUN, Mark
from netfit.measure.recorder import Recorder
from netfit.measure.result import Growth, Measurement
from netfit.units import MIB

USUAL_RUNS, MOST_RUNS = 8, 64
_MOST_EXTRA_SECONDS = 60
_RUNS_FOR_A_LEAK = 48
"""A heap can grow by the same step for a dozen runs or more before it reuses its holes, so fewer prove no leak."""

_POLL_SECONDS, _EXIT_SECONDS = 0.005, 10
_RESERVE_SHARE, _LEAST_RESERVE = 0.1, 48 * MIB
"""What must stay free: more than a process can touch between two looks."""


class Supervisor:
    """Watches one trial. From `least_runs` on, it tells the child to finish by making the file `enough`."""

    def __init__(self, least_runs: int, enough: Path, workers: int = 1) -> None:
        self._least_runs, self._enough, self._in_step = least_runs, enough, workers > 1
        self._runs, self._stopped = 0, False
        self._deadline = float("inf")

    @contextlib.contextmanager
    def watching(self, recorder: Recorder) -> Iterator[None]:
        done = threading.Event()
        reserve = max(_RESERVE_SHARE * available_memory(whole_cache=True), _LEAST_RESERVE)

        def guard() -> None:
            while not done.wait(_POLL_SECONDS):
                if available_memory(whole_cache=True) < reserve:
                    self._stopped |= bool(_kill_all(recorder))

        recorder.tree.in_step = self._in_step
        recorder.after_mark = lambda mark: self._count(mark, recorder)
        thread = threading.Thread(target=guard, name="netfit-guard", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            psutil.wait_procs(_kill_all(recorder), _EXIT_SECONDS)

    def concluded(self, measurement: Measurement) -> Measurement:
        """With what only the supervisor knows."""
        return replace(
            measurement,
            stopped=self._stopped and bool(measurement.ending.exit_status),
            host_growth=self._proven(measurement.host_growth),
            gpu_growth=measurement.gpu_growth and self._proven(measurement.gpu_growth),
        )

    def _count(self, mark: Mark, recorder: Recorder) -> None:
        if mark.name != RUN or mark.begins:
            return
        self._runs += 1
        if self._runs == self._least_runs:
            self._deadline = time.monotonic() + _MOST_EXTRA_SECONDS
        level = self._runs >= self._least_runs and all(map(self._is_level, recorder.growths()))
        if level or time.monotonic() > self._deadline:
            self._enough.touch()

    def _is_level(self, growth: Growth) -> bool:
        """Whether the last third of the runs, at least, added nothing."""
        return growth.kind in ("flat", "jump") and 3 * growth.settled_at <= 2 * self._runs

    def _proven(self, growth: Growth) -> Growth:
        too_few = growth.kind == "leak" and self._runs < _RUNS_FOR_A_LEAK
        return Growth("unclear", growth.bytes, growth.phase) if too_few else growth


def _kill_all(recorder: Recorder) -> list[psutil.Process]:
    """End the trial's processes, and return them."""
    alive = recorder.alive()
    for process in alive:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return alive
