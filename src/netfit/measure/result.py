"""What a measurement holds. The fields' names are the keys of its JSON (schemas/measurement.json)."""

from __future__ import annotations

import json
import os
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from netfit.display import Displayable
from netfit.files import write_files
from netfit.units import parse_size

SCHEMA = 1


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
    """Whether the kernel killed it for lack of memory; None if that may be so and this system does not say."""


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
    budget_bytes: int | None = None
    budget_on_gpu: bool = False
    """Whether the budget is for the GPU's memory, rather than the host's."""
    stopped: bool = False
    """Whether netfit ended the run, which was about to exhaust the machine."""
    host_incomplete: bool = False
    """Whether `host` is a lower bound: a process was not seen to its end, or made-up inputs may have kept it small."""
    gpu_incomplete: bool = False
    """Whether a card did not answer, or none listed the processes."""

    def against(self, budget: int | float | str, *, gpu: bool = False) -> Measurement:
        """The same measurement with a `verdict` on `budget`: bytes, or text such as '512MiB'."""
        return replace(self, budget_bytes=parse_size(budget, "budget"), budget_on_gpu=gpu)

    @property
    def budgeted(self) -> Usage | None:
        """The memory that the budget is for."""
        return self.gpu if self.budget_on_gpu else self.host if self.samples else None

    @property
    def cut_short(self) -> bool:
        """Whether the job failed or was killed, and so might have gone on to take more."""
        ending = self.ending
        return bool(ending.exit_status or ending.signal or ending.out_of_memory is not False or self.stopped)

    @property
    def verdict(self) -> Literal["fits", "does not fit", "unknown"] | None:
        """None without a budget. A peak inside it proves nothing if part of the job was not seen."""
        if self.budget_bytes is None:
            return None
        if self.budgeted and self.budgeted.peak_bytes > self.budget_bytes:
            return "does not fit"
        incomplete = self.host_incomplete or (self.budget_on_gpu and self.gpu_incomplete)
        return "unknown" if self.cut_short or incomplete or not self.budgeted else "fits"

    def to_dict(self) -> dict[str, Any]:
        """The keys from `budget_bytes` on are there only where they are set."""
        optional = {field.name for field in fields(self) if field.default is not MISSING}
        values = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(self).items()
            if value or name not in optional
        }
        return {"schema": SCHEMA, **values, **({"verdict": self.verdict} if self.verdict else {})}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the JSON that `netfit.measure.load` and `netfit measure --from` read."""
        write_files({Path(path): self.to_json().encode()}, force=force)
