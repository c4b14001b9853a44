"""A plan as allocations and frees."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from netfit.bounds import Bounded
from netfit.inference_engine.planning.plan import ExecutionPlan, StreamSlot
from netfit.memory import HOST, HOST_OUTSIDE, MAIN, OUTSIDE, Buffer, Category, Phase, Pool, Trace
from netfit.memory.allocator import Allocator
from netfit.runtimes.netfit_engine.planned import Planned

_USUAL_SHARE, _LEAST_SHARE = 0.7, 0.2
"""Of an allowance, which is an upper bound, the shares taken as its likely figure and as the foot of its range."""


@dataclass(frozen=True)
class _ArenaConfig:
    size: int

    def create(self) -> Allocator:
        return _Arena(self.size)


@dataclass
class _Arena(Allocator):
    """Holds its whole size from its first use until the plan is freed."""

    size: int
    users: int = 0

    def allocate(self, size: int, stream: int = 0) -> None:
        self.users += 1
        self.reserved = self.size

    def release(self, handle: None) -> None:
        self.users -= 1
        self.reserved = self.size if self.users else 0


def _allowance(size: int) -> Bounded:
    return Bounded(int(_USUAL_SHARE * size), int(_LEAST_SHARE * size), size)


def trace_of(planned: Planned) -> Trace:
    trace, gpu = Trace(), planned.plan.request.device.is_gpu
    trace.add_baseline(planned.libraries, "Python and its libraries", HOST_OUTSIDE if gpu else OUTSIDE)
    if gpu:
        trace.add_baseline(planned.context, "CUDA context")
        trace.alloc(_allowance(planned.plan.host_bytes), Category.OVERHEAD, None, "outputs and the engine", HOST)
    trace.alloc(planned.input_bytes, Category.ACTIVATIONS, None, "input", HOST if gpu else MAIN)
    for plan in planned.plans if len(planned.plans) > 1 else ():
        trial = _Tracer(trace, plan)
        trial.run()
        trial.free()
    tracer = _Tracer(trace, planned.plan)
    for phase in (Phase.FIRST_RUN, Phase.STEADY):
        trace.begin(phase)
        tracer.run()
    return trace


class _Tracer:
    def __init__(self, trace: Trace, plan: ExecutionPlan) -> None:
        """Loads the plan. The workspace lies at the arena's end."""
        self.trace, self.plan, parts = trace, plan, plan.parts
        self.arena = Pool(_ArenaConfig(parts.arena + parts.workspace))
        small = parts.weights - sum(layout.size for layout in plan.resident)
        self.held = [
            trace.alloc(_allowance(parts.overhead), Category.OVERHEAD, None, "the engine and its threads", OUTSIDE),
            *(trace.alloc(each.size, Category.WEIGHTS, layer, "weights") for each, layer in plan.resident.items()),
            trace.alloc(small, Category.WEIGHTS, None, "scales, biases and small constants"),
            trace.alloc(_allowance(parts.temporaries), Category.WORKSPACE, None, "temporary arrays"),
            trace.alloc(parts.workspace, Category.WORKSPACE, None, "shared workspace", self.arena),
        ]

    def run(self) -> None:
        """One slice stands for all, since each uses the same bytes."""
        trace, starting = self.trace, defaultdict(list)
        ending: dict[int, list[Buffer]] = defaultdict(list)
        for key, placed in self.plan.buffers.items():
            starting[placed.start].append((key, placed))
        outputs = trace.alloc(self.plan.parts.outputs, Category.ACTIVATIONS, None, "outputs")
        for stage in range(len(self.plan.stages)):
            for key, placed in starting[stage]:
                if isinstance(key, StreamSlot):
                    buffer = trace.alloc(placed.size, Category.WEIGHTS, key.position, "streamed weights", self.arena)
                else:
                    label = "band" if key in self.plan.rings else "output"
                    buffer = trace.alloc(placed.size, Category.ACTIVATIONS, key.first, label, self.arena)
                ending[placed.end].append(buffer)
            for buffer in ending[stage + 1]:
                trace.free(buffer)
        trace.free(outputs)

    def free(self) -> None:
        for buffer in self.held:
            self.trace.free(buffer)
