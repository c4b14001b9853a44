"""Samples and phases, kept in bounded memory however long the recording."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from netfit.measure.growth import LEAST_REPEATS, Level, classify_growth
from netfit.measure.result import Growth, MarkedPhase, Sample, Usage

MOST_SAMPLES = 1000
MOST_NAMES = 100
_MERGED_FROM = 3
"""A phase's first two times are kept apart; from the third on they are merged."""


class PhaseKey(NamedTuple):
    """What pairs the end of a phase with its beginning."""

    name: str
    pid: int
    thread: int


class DownsampledSeries:
    """Samples whose number is bounded: when it is full, neighbours are merged in pairs. No peak is lost."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.positions: list[int] = []
        """For each sample, how many had been added before the last that went into it."""
        self._added, self._stride = 0, 1

    def add(self, sample: Sample) -> None:
        if self._added > 1 and (self._added - 1) % self._stride:
            self.samples[-1], self.positions[-1] = self.samples[-1].then(sample), self._added
        else:
            if len(self.samples) > MOST_SAMPLES:
                pairs = zip(self.samples[1::2], self.samples[2::2], strict=True)
                self.samples[1:], self.positions[1:] = [a.then(b) for a, b in pairs], self.positions[2::2]
                self._stride *= 2
            self.samples.append(sample)
            self.positions.append(self._added)
        self._added += 1


class History:
    def __init__(self) -> None:
        self.timeline = DownsampledSeries()
        self.dropped_names = False
        self._open: dict[PhaseKey, list[tuple[float, Sample]]] = defaultdict(list)
        """Each unfinished phase's start and what it has used so far."""
        self._phases: dict[tuple[str, int], MarkedPhase] = {}
        self._times: Counter[str] = Counter()
        self._repeats: dict[str, DownsampledSeries] = {}

    def add(self, sample: Sample) -> None:
        self.timeline.add(sample)
        for nested in self._open.values():
            nested[:] = [(start, so_far.then(sample)) for start, so_far in nested]

    def mark(self, mark: PhaseKey, now: Sample, *, begins: bool) -> None:
        """`now` has been added already, and its peak belongs to the time before the mark."""
        if mark.name not in self._repeats:
            if len(self._repeats) >= MOST_NAMES:
                self.dropped_names = True
                return
            self._repeats[mark.name] = DownsampledSeries()
            self._repeats[mark.name].add(now)
        if begins:
            self._open[mark].append((now.seconds, Sample(now.seconds, _level(now.host), now.gpu and _level(now.gpu))))
        elif mark in self._open:
            self._close(mark)
            self._repeats[mark.name].add(now)

    def finish(self) -> tuple[MarkedPhase, ...]:
        """Every phase in order of its start, those cut short by the process's end among them."""
        while self._open:
            self._close(next(iter(self._open)))
        return tuple(sorted(self._phases.values(), key=lambda phase: phase.start_seconds))

    def growth(self, *, gpu: bool) -> Growth:
        """Judged by the phase that was repeated most, if often enough, and otherwise over time."""
        name = next((name for name, times in self._times.most_common(1) if times >= LEAST_REPEATS), None)
        series = self.timeline if name is None else self._repeats[name]
        levels = [
            Level(sample.seconds if name is None else position, use.held_bytes)
            for position, sample in zip(series.positions, series.samples, strict=True)
            if (use := sample.gpu if gpu else sample.host)
        ]
        return classify_growth(levels, name)

    def _close(self, mark: PhaseKey) -> None:
        start, used = self._open[mark].pop()
        if not self._open[mark]:
            del self._open[mark]
        self._times[mark.name] += 1
        first, count = min(self._times[mark.name], _MERGED_FROM), 1
        if earlier := self._phases.get((mark.name, first)):
            start, count = earlier.start_seconds, earlier.count + 1
            used = Sample(earlier.end_seconds, earlier.host, earlier.gpu).then(used)
        self._phases[mark.name, first] = MarkedPhase(mark.name, first, count, start, used.seconds, used.host, used.gpu)


def _level(usage: Usage) -> Usage:
    return Usage(usage.held_bytes, usage.held_bytes)
