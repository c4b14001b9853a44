"""A finished plan: what runs when, by which method, and where every byte lies."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from netfit.devices.host import available_memory
from netfit.inference_engine.graph.operators import Graph
from netfit.inference_engine.planning.allowances import ort_temporaries
from netfit.inference_engine.planning.chains import RowSchedule
from netfit.inference_engine.planning.methods import ConvMethod
from netfit.inference_engine.planning.request import PlanRequest
from netfit.inference_engine.planning.storage import Storage, Storages
from netfit.inference_engine.planning.weight_layouts import WeightLayout
from netfit.memory.packing import ArenaBuffer, Packing
from netfit.units import format_names, format_size

SCHEMA = 1


class Stage(NamedTuple):
    """One operator, or a chain."""

    positions: range
    schedules: Sequence[RowSchedule] = ()
    """Of a chain's operators."""

    def steps(self, graph: Graph) -> range:
        """From the first in which any operator makes a row to the last."""
        heights = (graph.operators[position].primary.extent.height for position in self.positions)
        ends = (math.ceil((height - lead) / rate) for height, (rate, lead) in zip(heights, self.schedules, strict=True))
        return range(min(-lead // rate for rate, lead in self.schedules) + 1, max(ends) + 1)


class StreamSlot(NamedTuple):
    """Where a streamed constant is read to."""

    position: int
    place: int
    """Among the operator's inputs."""


class PlanBytes(NamedTuple):
    """Bytes, which add up to the plan's peak."""

    weights: int
    arena: int
    workspace: int
    temporaries: int
    outputs: int
    overhead: int


class AlgorithmFallback(NamedTuple):
    """A convolution that does without the method that would be fastest."""

    position: int
    wanted: ConvMethod
    reason: str


@dataclass(frozen=True, eq=False)
class ExecutionPlan:
    """How a session runs. `peak_bytes`, `error`, `to_dict()` and `str()` are public; the rest is the engine's own."""

    request: PlanRequest
    graph: Graph
    """For one slice of the batch."""
    batch: int
    samples: int
    """In one slice."""
    stages: Sequence[Stage]
    storages: Storages
    rings: Mapping[Storage, int]
    """The rows kept of each storage that lives inside a chain."""
    buffers: Mapping[Storage | StreamSlot, ArenaBuffer]
    """Their lives are counted in stages."""
    packing: Packing
    weight_layouts: Sequence[Mapping[int, WeightLayout]]
    """For each operator, its constants as they lie in memory."""
    resident: Mapping[WeightLayout, int]
    """The first operator to use each."""
    methods: Mapping[int, ConvMethod]
    worker_bytes: int
    parts: PlanBytes
    host_bytes: int
    """Beside a GPU."""
    seconds: float
    """By the planner's model."""
    fallbacks: Sequence[AlgorithmFallback] = ()
    error: float | None = None
    """If fp16 was tried: the largest difference from fp32's outputs, as a share of that output's largest value."""

    @property
    def peak_bytes(self) -> int:
        """The most that the session adds, from loading on, with one run's outputs."""
        return sum(self.parts)

    @property
    def unplanned_room(self) -> int:
        """What the nodes whose sizes only a run shows may hold: their allowance, and all that the plan leaves."""
        if self.request.budget is None or self.request.device.is_gpu:
            return available_memory()
        return ort_temporaries(self.graph, self.request) + self.request.budget - self.peak_bytes

    @property
    def precision(self) -> str:
        return "fp16" if self.request.half else "fp32"

    @property
    def streamed_bytes(self) -> int:
        """Read from the file for each slice."""
        slots = (key for key in self.buffers if isinstance(key, StreamSlot))
        return sum(self.weight_layouts[slot.position][slot.place].tensor.size for slot in slots)

    @property
    def chains(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.schedules]

    @property
    def in_onnx_runtime(self) -> Counter[str]:
        """How many nodes of each kind are handed to it."""
        return Counter(node.op_type for op in self.graph.operators if op.flops is None for node in op.nodes)

    def to_dict(self) -> dict[str, Any]:
        operators = self.graph.operators
        return {
            "schema": SCHEMA,
            "budget_bytes": self.request.budget,
            "peak_bytes": self.peak_bytes,
            "bytes": self.parts._asdict(),
            "arena_lower_bound_bytes": self.packing.lower_bound,
            "streamed_bytes": self.streamed_bytes,
            "precision": self.precision,
            "fp16_error": self.error,
            "kernels": self.request.kernels.value,
            "threads": self.request.threads,
            "slices": -(-self.batch // self.samples),
            "chains": [
                {
                    "first": operators[stage.positions[0]].name,
                    "last": operators[stage.positions[-1]].name,
                    "bands": len(stage.steps(self.graph)),
                }
                for stage in self.chains
            ],
            "algorithms": dict(Counter(method.algorithm.value for method in self.methods.values())),
            "in_onnx_runtime": dict(self.in_onnx_runtime),
            "notes": list(self.notes()),
        }

    def notes(self) -> Iterator[str]:
        """A sentence for each way in which the plan gives up speed or certainty."""
        yield from filter(None, (self.slicing_note(), self.banding_note(), self.streaming_note(), self.fallback_note()))
        if self.error is not None:
            verdict = "Filters are stored as fp16" if self.request.half else "fp16 was tried and not chosen"
            yield f"{verdict}; outputs differ from fp32's by up to {self.error:.1e} of their largest value."
        if self.in_onnx_runtime:
            yield f"ONNX Runtime runs {format_names(self.in_onnx_runtime)}."
        if self.graph.unknown:
            phrases = format_names(self.graph.unknown, 1)
            yield f"The plan does not count all: {phrases}. A run stops before such a tensor would pass the budget."

    def slicing_note(self) -> str:
        return f"The batch of {self.batch} runs in slices of {self.samples}." if self.samples < self.batch else ""

    def banding_note(self) -> str:
        operators = self.graph.operators
        spans = [f"{operators[each.positions[0]].name} to {operators[each.positions[-1]].name}" for each in self.chains]
        return f"Layers run band by band from {format_names(spans, 3)}." if spans else ""

    def streaming_note(self) -> str:
        size = self.streamed_bytes
        return f"{format_size(size)} of weights are read from the file in every run." if size else ""

    def fallback_note(self) -> str:
        if not self.fallbacks:
            return ""
        workers = self.request.workers
        position, wanted, reason = max(self.fallbacks, key=lambda each: each.wanted.workspace(workers))
        used, others = self.methods[position], len(self.fallbacks) - 1
        return (
            f"{self.graph.operators[position].name} would be fastest by {wanted.algorithm} with "
            f"{format_size(wanted.workspace(workers))} of workspace, which {reason}; it falls back to {used.algorithm} "
            f"with {format_size(used.workspace(workers))}{f', and {others} more fall back too' if others else ''}."
        )

    def __str__(self) -> str:
        budget = "" if self.request.budget is None else f" of a budget of {format_size(self.request.budget)}"
        parts = format_names(f"{name} {format_size(size)}" for name, size in self.parts._asdict().items() if size)
        return "\n".join([f"Needs {format_size(self.peak_bytes)}{budget}: {parts}.", *self.notes()])

    __repr__ = __str__
