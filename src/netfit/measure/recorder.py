"""Sampling a process tree on a thread."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping

import psutil

from netfit.measure.gpu import Gpus
from netfit.measure.history import MOST_NAMES, History, PhaseKey
from netfit.measure.marks import Mark
from netfit.measure.processes import ProcessTree, high_water_mark, is_alive, oom_kill_count
from netfit.measure.result import Ending, Growth, Measurement, Sample, Usage

_INTERVAL_SECONDS = 0.01
_BACKOFF = 10
"""After a costly reading the thread rests this many times as long, so that it takes little of a core."""
_KILL_SECONDS = 10
"""How long a process that the kernel has killed may take to end."""


class Recorder:
    """Collects samples and marks, from any thread, and makes the `Measurement`."""

    def __init__(self, tree: ProcessTree, gpus: Gpus) -> None:
        self.tree = tree
        self.notes: list[str] = []
        self.after_mark: Callable[[Mark], None] = lambda mark: None
        """Called while the process that made the mark still waits."""
        self._peaks_from_samples = False
        self._gpus, self._history = gpus, History()
        self._lock = threading.Lock()
        self._start = time.monotonic()
        self._kills = oom_kill_count()
        self._killed_at: float | None = None
        if high_water_mark(psutil.Process()) is None:
            self.notes.append("This system keeps no running high-water mark, so a spike between samples can be missed.")

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        done = threading.Event()

        def sample_until_done() -> None:
            cost = 0.0
            while not done.wait(max(_INTERVAL_SECONDS, _BACKOFF * cost)):
                began = time.thread_time()
                self.sample()
                cost = time.thread_time() - began

        self.sample()
        thread = threading.Thread(target=sample_until_done, name="netfit-sampler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def sample(self) -> None:
        with self._lock:
            self._sample({})

    def mark(self, mark: Mark) -> None:
        with self._lock:
            self.tree.add(mark.pid)
            sample = self._sample({mark.pid: mark.peak_bytes or 0})
            if sample and mark.name is not None:
                self._history.mark(PhaseKey(mark.name, mark.pid, mark.thread), sample, begins=mark.begins)
                self._peaks_from_samples |= mark.peak_bytes is None
        self.after_mark(mark)

    def growths(self) -> list[Growth]:
        """How the host's memory has grown so far, and the GPU's if it is measured."""
        with self._lock:
            on_gpu = any(sample.gpu for sample in self._history.timeline.samples)
            return [self._history.growth(gpu=gpu) for gpu in {False, on_gpu}]

    def alive(self) -> list[psutil.Process]:
        """The processes that are still running."""
        with self._lock:
            while not (alive := list(filter(is_alive, self.tree.members))) and self.tree.search():
                pass
            return alive

    def include_peak(self, peak_bytes: int) -> None:
        """Count the peak that the kernel reports at a process's end, if no sample saw it."""
        samples = self._history.timeline.samples
        if peak_bytes > max((sample.host.peak_bytes for sample in samples), default=0):
            last = samples[-1] if samples else Sample(0, Usage(0, 0), None)
            self._history.add(Sample(self._seconds(), Usage(last.host.held_bytes, peak_bytes), last.gpu))

    def recent_oom_kill(self) -> bool | None:
        """Whether the kernel has killed something for memory in the last moments; None if it does not say."""
        self._watch_kills()
        if self._kills is None:
            return None
        return self._killed_at is not None and self._seconds() - self._killed_at < _KILL_SECONDS

    def measurement(self, subject: str, ending: Ending) -> Measurement:
        samples = tuple(self._history.timeline.samples)
        whole = functools.reduce(Sample.then, samples, Sample(0, Usage(0, 0), None))
        phases = self._history.finish()
        if self._peaks_from_samples:
            self.notes.append("A phase's peak comes from samples alone, unless it is the highest so far.")
        if not samples:
            self.notes.append("No sample was taken, so the sizes of 0 in its JSON mean unknown.")
        suspects = ending.out_of_memory is None or self.tree.most_alive > 1
        if self._killed_at is not None and suspects and not ending.out_of_memory:
            self.notes.append(
                f"At {self._killed_at:.1f} s the kernel killed some process on this machine for lack of memory. "
                "Whether it was one of these is not known; dmesg names it."
            )
        if self.tree.access_denied:
            self.notes.append(
                "A child belongs to another user and could not be read, so the figures are a lower bound."
            )
        if self._history.dropped_names:
            self.notes.append(f"Only {MOST_NAMES} names of phases are kept; give every pass of a loop the same name.")
        return Measurement(
            subject=subject,
            seconds=self._seconds(),
            host=whole.host,
            gpu=whole.gpu,
            host_growth=self._history.growth(gpu=False),
            gpu_growth=self._history.growth(gpu=True) if whole.gpu else None,
            processes=self.tree.most_alive,
            ending=ending,
            phases=phases,
            prediction=None,
            notes=(*self._gpus.notes(), *self.notes),
            samples=samples,
            host_incomplete=self.tree.access_denied,
            gpu_incomplete=bool(whole.gpu) and not self._gpus.complete,
        )

    def _sample(self, reported_peaks: Mapping[int, int]) -> Sample | None:
        self._watch_kills()
        host = self.tree.read(reported_peaks)
        if host is None:
            return None
        gpu = self._gpus.used({member.pid for member in self.tree.members})
        sample = Sample(self._seconds(), host, None if gpu is None else Usage(gpu, gpu))
        self._history.add(sample)
        return sample

    def _watch_kills(self) -> None:
        kills = oom_kill_count()
        if kills != self._kills:
            self._kills, self._killed_at = kills, self._seconds()

    def _seconds(self) -> float:
        return round(time.monotonic() - self._start, 6)
