"""What netfit and the child process send each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from netfit.devices import Device
from netfit.formats.script import Launch
from netfit.runtimes.pytorch.recording import Recording


class Setup(NamedTuple):
    """What holds for every run in one child."""

    device: Device
    threads: int
    launch: Launch
    scratch: str
    """The one folder that may really be written to."""


class Request(NamedTuple):
    """One run."""

    launch: Launch
    seconds: float
    whole_loops: bool
    selected: float | None
    item: float | None
    cards: int
    """How many the script sees."""


class Progress(NamedTuple):
    site: str | None
    live_bytes: int


class ModelCall(NamedTuple):
    """A call of a whole model, and not of a part of one."""

    site: str | None
    start: int
    training: bool
    graph_bytes: int = 0
    """What it kept for a backward pass."""


class Growth(NamedTuple):
    """A loop that holds more after each step."""

    loop: str
    site: str | None
    """Where most of what is kept was allocated."""
    step_bytes: int
    steps: int | None
    """How many the loop takes in all; None if that is not known."""
    seen: int
    """The step at which it was measured."""
    peak_bytes: int
    """The most requested during that step."""
    peak_step_bytes: int
    is_graph: bool
    """Whether what is kept lies inside the model, where only an autograd graph reaches."""


@dataclass
class Observations:
    """What was seen beside the trace."""

    calls: list[ModelCall] = field(default_factory=list)
    differentiated: set[str | None] = field(default_factory=set)
    """The sites of the calls that a backward pass went through."""
    updates: list[int] = field(default_factory=list)
    """The moment at which each optimizer step ended."""
    growths: dict[str, Growth] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """For each loop that was cut short, a sentence."""
    unknown: list[str] = field(default_factory=list)
    optimizers: dict[str, None] = field(default_factory=dict)


class Outcome(NamedTuple):
    recording: Recording
    seen: Observations
    failure: str = ""
    """The script's error and line, if it did not end well."""
    cause: str = ""
    """Whether netfit is likely to blame."""
