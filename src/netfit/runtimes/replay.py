"""What a runtime model gives back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from netfit.bounds import Bounded
from netfit.formats import Mode
from netfit.memory import Timeline, Trace
from netfit.shapes import Shape


class Layer(NamedTuple):
    name: str
    kind: str
    shape: Shape | None
    """Of its output, batch first; None if unknown."""
    parameters: int = 0
    flops: int | None = 0
    """For one sample, a multiply and an add counting as two; None if unknown."""


@dataclass(frozen=True)
class Finding:
    id: str
    """Stable, in lower case with hyphens."""
    message: str
    bytes: int
    """The memory that it is about; findings are listed largest first."""
    advice: str = ""
    """What to do about it, if anything can be done."""
    steps: Sequence[tuple[str, int]] = ()
    """A walk up to `bytes`: what each step adds. They sum to it."""
    replaces: Sequence[str] = ()
    """Ids of the general findings that this one says better."""


@dataclass
class Replay:
    trace: Trace
    layers: Sequence[Layer]
    """A buffer's `layer` is an index into these."""
    parameters: int
    figures: Mapping[str, Any] = field(default_factory=dict)
    """What the runtime's own log prints."""
    exact: Sequence[str] = ()
    """Short phrases for what is counted to the byte."""
    modelled: Sequence[str] = ()
    """Short phrases for what is modelled, and so has a range."""
    unknown: Sequence[str] = ()
    """A sentence for each thing left out, with what to pass instead. Any makes the total a lower bound."""
    warnings: Sequence[str] = ()
    tolerance: tuple[float, float] = (0.0, 0.0)
    """The model's own error below and above, as fractions of the peak less the baseline. It widens the range."""
    least: Callable[[Timeline], Bounded] | None = None
    """The least that the process can run in, if the runtime gives memory back under pressure. Verdicts use it."""
    explain: Callable[[Timeline], Iterable[Finding]] | None = None
    """The runtime's own findings. Called only for an answer that is shown, so it may replay other settings."""
    caveats: Callable[[Timeline], Iterable[str]] | None = None
    """Sentences to read with the verdict, such as where a figure can stray far. Called as `explain` is."""
    without_effect: Mapping[str, str] = field(default_factory=dict)
    """Options that change nothing for this job, each with the reason as a phrase."""
    reads_free_memory: bool = False
    """The program asked how much memory it has. Otherwise a dear replay is judged against any budget, not redone."""
    mode: Mode | None = None
    """What the program turned out to do, where that is not a setting."""
    failure: str = ""
    """The error that stopped the program early, if not for lack of memory. Say in `unknown` what went unseen."""
