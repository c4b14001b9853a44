"""One call of `InferenceSession.run`, as core/framework/execution_frame.cc allocates for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from netfit.bounds import Bounded
from netfit.memory import Buffer, Category
from netfit.memory.heap import Heap
from netfit.memory.ort_arena import Arena, Pattern
from netfit.runtimes.ort.graph import Op, Tensor
from netfit.runtimes.ort.planner import PlanStep
from netfit.runtimes.ort.process import TENSOR_PINS, TraceWriter

_Held: TypeAlias = tuple[int | None, Buffer]
"""The address to release, unless it lies in the pattern's block, and the buffer in the trace."""


@dataclass
class NoArena:
    heap: Heap

    def allocate(self, size: int) -> int:
        return self.heap.allocate(size, TENSOR_PINS)

    def release(self, start: int) -> None:
        self.heap.release(start)


@dataclass
class Runner:
    writer: TraceWriter
    allocator: Arena | NoArena
    scratch: Callable[[Op], Sequence[int | Bounded]]
    use_patterns: bool
    patterns: dict[int, Pattern] = field(default_factory=dict)
    """One for each plan, and so for each input shape, that has run."""

    def run(self, steps: Sequence[PlanStep]) -> None:
        """The first run of a shape records a pattern; later ones take one block for it and place tensors inside."""
        pattern = self.patterns.get(id(steps))
        block = self.allocator.allocate(pattern.size) if pattern and pattern.size else None
        held: dict[Tensor, _Held] = {}
        for step in steps:
            layer = step.op.layer
            for tensor, size in step.takes:
                if pattern and block is not None and tensor in pattern.offsets:
                    start = block + pattern.offsets[tensor]
                    held[tensor] = None, self.writer.write(start, size, Category.ACTIVATIONS, layer, "output")
                else:
                    held[tensor] = self.take(size, Category.ACTIVATIONS, layer, "output")
            scratch = [self.take(size, Category.WORKSPACE, layer, "scratch") for size in self.scratch(step.op)]
            for each in (*reversed(scratch), *(held.pop(tensor) for tensor in step.frees)):
                self.give_back(each)
        if block is not None:
            self.allocator.release(block)
        for each in held.values():
            self.give_back(each)
        if self.use_patterns and pattern is None:
            self.patterns[id(steps)] = _trace_pattern(steps)

    def take(self, size: int | Bounded, category: Category, layer: int | None, label: str) -> _Held:
        likely = size if isinstance(size, int) else size.likely
        address = self.allocator.allocate(likely) if likely else None
        return address, self.writer.write(address or 0, size, category, layer, label)

    def give_back(self, held: _Held) -> None:
        if held[0] is not None:
            self.allocator.release(held[0])
        self.writer.erase(held[1])


def _trace_pattern(steps: Sequence[PlanStep]) -> Pattern:
    """The graph's outputs are left out, since they outlive the run."""
    pattern = Pattern()
    for step in steps:
        for tensor, size in step.takes:
            if size and not tensor.is_output:
                pattern.place(tensor, size)
        for tensor in step.frees:
            if tensor in pattern.offsets:
                pattern.vacate(tensor, tensor.size)
    return pattern
