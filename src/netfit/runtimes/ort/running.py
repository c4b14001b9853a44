"""Calls of `InferenceSession.run`, as core/framework/execution_frame.cc (commit 0077338) allocates for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

from netfit.bounds import Bounded
from netfit.memory import Buffer, Category
from netfit.memory.heap import Heap
from netfit.memory.ort_arena import Arena, Pattern
from netfit.runtimes.ort import subgraphs
from netfit.runtimes.ort.graph import Op, Tensor
from netfit.runtimes.ort.planner import Plan, PlanStep
from netfit.runtimes.ort.process import TENSOR_PINS, TraceWriter

Scratch: TypeAlias = Callable[[Op], Sequence[int | Bounded]]
"""The buffers that a node's kernel holds while it runs."""


class Held(NamedTuple):
    """Memory in use."""

    address: int | None
    """What to release; None if it is empty, or lies in a pattern's block."""
    buffer: Buffer


@dataclass
class NoArena:
    """With `enable_cpu_mem_arena` off, each tensor is an aligned block from malloc."""

    heap: Heap

    def allocate(self, size: int) -> int:
        return self.heap.allocate(size, TENSOR_PINS)

    try_allocate = allocate

    def release(self, start: int) -> None:
        self.heap.release(start)


@dataclass
class Runner:
    """What all the runs of one session share."""

    writer: TraceWriter
    allocator: Arena | NoArena
    scratch: Scratch
    use_patterns: bool
    patterns: dict[Plan, Pattern] = field(default_factory=dict)
    """One for each shape of the inputs that has run."""

    def take(self, size: int | Bounded, category: Category, layer: int | None, label: str) -> Held:
        """Allocate a buffer and write to it."""
        likely = size if isinstance(size, int) else size.likely
        address = self.allocator.allocate(likely) if likely else None
        return Held(address, self.writer.write(address or 0, size, category, layer, label))

    def give_back(self, buffers: Iterable[Held]) -> None:
        """Free buffers, in order."""
        for address, buffer in buffers:
            if address is not None:
                self.allocator.release(address)
            self.writer.erase(buffer)


@dataclass
class Frame:
    """One run of a graph or a subgraph. It may stand for several `requests` that run in step."""

    runner: Runner
    plan: Plan
    requests: int = 1
    destinations: Mapping[Tensor, Callable[[], None]] = field(default_factory=dict)
    """The outputs that are written straight into the caller's memory, each with the call that provides it."""
    held: dict[Tensor, Held] = field(default_factory=dict)
    """Once it has run, the outputs."""
    certain: bool = True
    """False if the data decides whether it runs at all."""
    depth: int = 0
    _pattern: Pattern | None = None
    _block: int | None = None

    def run(self) -> Iterator[None]:
        """Yields in the middle of each node, where another thread's run may go on.

        The first run of a shape records a pattern. Later ones take one block for it, if there is room.
        """
        runner = self.runner
        self._pattern = runner.patterns.get(self.plan)
        if self._pattern and self._pattern.size:
            self._block = runner.allocator.try_allocate(self._pattern.size * self.requests)
        for step in self.plan.steps:
            if step.trips:
                yield from subgraphs.run(self, step)
            for tensor in step.takes:
                self.provide(step, tensor)
            scratch = [self.take(size, step, Category.WORKSPACE, "scratch") for size in runner.scratch(step.op)]
            yield
            runner.give_back([*reversed(scratch), *map(self.held.pop, step.frees)])
        if self._block is not None:
            runner.allocator.release(self._block)
        if runner.use_patterns and self.plan.has_pattern and self.plan not in runner.patterns:
            runner.patterns[self.plan] = _trace_pattern(self.plan)

    def run_and_free(self) -> Iterator[None]:
        """Run, and drop the outputs."""
        yield from self.run()
        self.runner.give_back(self.held.values())

    def provide(self, step: PlanStep, tensor: Tensor | None) -> None:
        """Give one of a node's outputs its memory, unless it has some."""
        if tensor is None or tensor not in step.takes or tensor in self.held:
            return
        size, pattern = step.takes[tensor], self._pattern
        if tensor in self.destinations:
            self.destinations[tensor]()
        elif pattern and self._block is not None and tensor in pattern.offsets:
            start = self._block + pattern.offsets[tensor] * self.requests
            write = self.runner.writer.write
            buffer = write(start, self._sized(size), Category.ACTIVATIONS, step.op.layer, "output")
            self.held[tensor] = Held(None, buffer)
        else:
            self.held[tensor] = self.take(size, step)

    def take(
        self, size: int | Bounded, step: PlanStep, category: Category = Category.ACTIVATIONS, label: str = "output"
    ) -> Held:
        """Memory for a node, from outside the pattern."""
        return self.runner.take(self._sized(size), category, step.op.layer, label)

    def enter(
        self,
        plan: Plan,
        step: PlanStep,
        written_to: Iterable[tuple[Tensor, Tensor | None]] = (),
        *,
        certain: bool = True,
    ) -> Frame:
        """A run of one of `step`'s subgraphs.

        `written_to` pairs its outputs with the node's that they are written into, or with None for the node's scratch.
        """
        destinations = {inner: partial(self.provide, step, outer) for inner, outer in written_to}
        return Frame(
            self.runner, plan, self.requests, destinations, certain=certain and self.certain, depth=self.depth + 1
        )

    def _sized(self, size: int | Bounded) -> int | Bounded:
        if not self.certain:
            size = Bounded(size, 0, size) if isinstance(size, int) else Bounded(size.likely, 0, size.high)
        return size * self.requests


def _trace_pattern(plan: Plan) -> Pattern:
    """The graph's outputs are left out, since they outlive the run."""
    pattern = Pattern()
    for step in plan.steps:
        for tensor, size in step.takes.items():
            if size and not tensor.is_output:
                pattern.place(tensor, size)
        for tensor in step.frees:
            if tensor in pattern.offsets:
                pattern.vacate(tensor)
    return pattern
