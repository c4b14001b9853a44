"""What a measurement holds. The fields' names are the keys of its JSON (schemas/measurement.json)."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from netfit.display import Displayable
from netfit.files import write_files

SCHEMA = 1

BASELINE, LOAD, RUN = "import", "load", "run"
"""The phases of a measured model."""


@dataclass(frozen=True, slots=True)
class Usage:
    """Memory over a stretch of time."""

    held_bytes: int
    """At its end."""
    peak_bytes: int

    def then(self, later: Usage) -> Usage:
        """Over this stretch and the next together."""
        return Usage(later.held_bytes, max(self.peak_bytes, later.peak_bytes))


@dataclass(frozen=True, slots=True)
class Sample:
    """The stretch from the sample before up to `seconds`."""

    seconds: float
    host: Usage
    gpu: Usage | None

    def then(self, later: Sample) -> Sample:
        gpu = self.gpu.then(later.gpu) if self.gpu and later.gpu else later.gpu or self.gpu
        return Sample(later.seconds, self.host.then(later.host), gpu)


@dataclass(frozen=True)
class MarkedPhase:
    """One name's first time, its second, or all its later times together."""

    name: str
    first: int
    """Which time this is, from 1."""
    count: int
    start_seconds: float
    end_seconds: float
    host: Usage
    gpu: Usage | None


@dataclass(frozen=True)
class Growth:
    """Whether memory kept rising."""

    kind: Literal["flat", "jump", "leak", "unclear"]
    """A jump rose and then stayed level; a leak was still rising at the end; unclear needs a longer recording."""
    bytes: int
    """How far it rose in all."""
    phase: str | None
    """The repeated phase by which it was judged, in whose repeats the next two are; None if they are in seconds."""
    bytes_each: float = 0
    """A leak's rate."""
    settled_at: float = 0
    """When a jump was over."""


@dataclass(frozen=True)
class Ending:
    """How the measured process ended."""

    exit_status: int | None = None
    """As a shell gives it, so 128 and the number of a signal. None if the process was not netfit's child."""
    signal: str | None = None
    out_of_memory: bool | None = False
    """Whether the kernel killed it for lack of memory; None if it was killed and this system does not say by whom."""


@dataclass(frozen=True)
class Prediction:
    """The estimate for a measured model, on the device that it ran on."""

    runtime: str
    on_gpu: bool
    settings: dict[str, Any]
    baseline_bytes: int
    load: Usage
    first_run: Usage
    steady: Usage
    low_bytes: int
    high_bytes: int

    @property
    def peak_bytes(self) -> int:
        return self.load.then(self.first_run).then(self.steady).peak_bytes


@dataclass(frozen=True)
class Measurement(Displayable):
    """Sizes are in bytes. `host` is resident memory, and `gpu` is None where it could not be measured."""

    subject: str
    seconds: float
    host: Usage
    gpu: Usage | None
    host_growth: Growth
    gpu_growth: Growth | None
    processes: int
    """The most that were alive at once."""
    ending: Ending
    phases: tuple[MarkedPhase, ...]
    prediction: Prediction | None
    notes: tuple[str, ...]
    samples: tuple[Sample, ...]

    def to_dict(self) -> dict[str, Any]:
        fields = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        return {"schema": SCHEMA, **fields}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the JSON that `netfit.measure.load` and `netfit measure --from` read."""
        write_files({Path(path): self.to_json().encode()}, force=force)
