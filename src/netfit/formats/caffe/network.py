"""A Caffe network and its solver as their files describe them, before any phase or size is chosen."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from netfit.errors import FileError
from netfit.formats.caffe.prototxt import Message

OPTIMIZERS = {name.lower(): name for name in ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")}
"""Caffe's spelling of each solver type, by its lower-case name."""


class ParamSpec(NamedTuple):
    name: str = ""
    """Parameters with the same name are stored once."""
    lr_mult: float = 1.0
    decay_mult: float = 1.0


@dataclass(frozen=True, slots=True, eq=False)
class LayerSpec:
    """One layer as the file declares it."""

    name: str
    kind: str
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    message: Message
    """Its block; the whole net's for the Input layer that top-level `input` fields stand for."""
    params: tuple[ParamSpec, ...] = ()
    loss_weights: tuple[float, ...] = ()
    propagate_down: tuple[bool, ...] = ()
    has_rules: bool = True
    """False for an unknown type, and for another fork's layer that only shares its name with a known one."""

    def param(self, index: int) -> ParamSpec:
        return self.params[index] if index < len(self.params) else ParamSpec()

    def block(self, name: str) -> Message:
        """One of its blocks of settings, such as `pooling_param`; an empty one if the file has none."""
        return self.message.child(name)

    def error(self, problem: str) -> FileError:
        return self.message.error(f"{self.kind:.60} layer {self.name!r:.80} {problem}")


class State(NamedTuple):
    """What decides which layers are in the net."""

    phase: str
    level: int = 0
    stages: tuple[str, ...] = ()

    def merged(self, other: Message) -> State:
        return State(self.phase, other.get("level", self.level), (*self.stages, *other.all("stage")))


@dataclass(frozen=True, eq=False)
class Net:
    message: Message
    layers: tuple[LayerSpec, ...]
    wirings: dict[State, tuple[LayerSpec, ...]] = field(default_factory=dict, repr=False)
    """What `wire` has worked out so far."""

    def state(self, phase: str) -> State:
        return State(phase).merged(self.message.child("state"))


class Instance(NamedTuple):
    """A net in one state."""

    net: Net
    state: State


@dataclass(frozen=True, eq=False)
class Solver:
    message: Message
    optimizer: str
    tests: tuple[Instance, ...]
    files: dict[str, Net]
    """The nets that it names, by their paths as written."""


@dataclass(frozen=True, eq=False)
class Network:
    """What a prototxt holds: a net, or a solver with the net that it trains."""

    net: Net
    solver: Solver | None = None

    def instance(self, *, training: bool) -> Instance:
        """The net that is trained, or the one that is run: a solver's first TEST net."""
        if not training:
            tests = self.solver.tests if self.solver else ()
            return tests[0] if tests else Instance(self.net, self.net.state("TEST"))
        state = self.net.state("TRAIN")
        return Instance(self.net, state.merged(self.solver.message.child("train_state")) if self.solver else state)
