"""Which tensors share a buffer, and when each buffer is taken and freed.

The rules are those of core/framework/allocation_planner.cc (`FindReusableInput`, `FindReusableTensor`; commit 005c192).
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from netfit.runtimes.ort.graph import HANDED_ON, Graph, Op, ShapeInfo, Tensor

_ALIASES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", HANDED_ON}
_IN_PLACE = {
    *("Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "Elu", "Selu", "Celu", "Softplus", "Softsign", "Clip"),
    *("ThresholdedRelu", "Cast", "Dropout", "ScatterElements", "ScatterND", "Trilu"),
}
_IN_PLACE_ON_CPU = {*_IN_PLACE, "Softmax", "LogSoftmax", "Shrink"}


@dataclass(slots=True)
class PlanStep:
    """One node's turn."""

    op: Op
    trips: Sequence[tuple[Plan, int | None]]
    """The runs of its subgraphs, each with how often it repeats; None if the data decides."""
    takes: dict[Tensor, int] = field(default_factory=dict)
    """The buffers it allocates, each named by its first tensor, with their sizes."""
    frees: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Plan:
    """How one graph runs with one set of shapes."""

    steps: Sequence[PlanStep]
    outputs: Sequence[Tensor]
    has_pattern: bool


def plan(graph: Graph, *, cpu: bool) -> Plan:
    """A buffer whose tensor is dead is kept for the next tensor that is known to have the same shape."""
    steps = [PlanStep(op, [(plan(body, cpu=cpu), repeats) for body, repeats in op.bodies]) for op in graph.order()]
    in_place = _IN_PLACE_ON_CPU if cpu else _IN_PLACE
    buffers: dict[Tensor, Tensor] = {}
    readers: Counter[Tensor] = Counter()
    free_list: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
    last_steps: dict[Tensor, PlanStep] = {}
    for step in steps:
        op = step.op
        for tensor in op.outputs:
            is_own = tensor is not op.output or (tensor.is_output and op.kind != HANDED_ON)
            buffer = None if is_own else _shared_input(op, buffers, readers, in_place=op.kind in in_place)
            if buffer is None and not tensor.is_output and (waiting := free_list.get(_size_key(tensor))):
                buffer = waiting.pop()
            if buffer is None:
                buffer = tensor
                step.takes[tensor] = tensor.size
            buffers[tensor] = buffer
            readers[buffer] += len(tensor.users) + 1
        for tensor in (*dict.fromkeys(op.inputs), *op.outputs):
            buffer = buffers.get(tensor)
            if buffer is not None and buffer.producer and not buffer.is_output:
                readers[buffer] -= 1
                if not readers[buffer]:
                    last_steps[buffer] = step
                    free_list[_size_key(buffer)].append(buffer)
    for buffer, step in last_steps.items():
        step.frees.append(buffer)
    return Plan(steps, graph.outputs, graph.has_pattern)


def _size_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that the planner knows to be of one size."""
    return tensor if tensor.sized is ShapeInfo.HIDDEN else (tensor.shape, tensor.size, tensor.sized)


def _shared_input(op: Op, buffers: dict[Tensor, Tensor], readers: Counter[Tensor], *, in_place: bool) -> Tensor | None:
    if not op.inputs:
        return None
    if op.kind in _ALIASES:
        return buffers.get(op.inputs[0], op.inputs[0])
    summed = op.kind == "NchwcConv" and op.attributes.get("sum")
    if not summed and not in_place:
        return None
    source = op.inputs[-1 if summed else 0]
    buffer = buffers.get(source)
    last_use = buffer and buffer.producer and not buffer.is_output and readers[buffer] == 1
    return buffer if last_use and _size_key(source) == _size_key(op.output) else None
