"""Which of a pass's values Inductor stores, and for how long.

Elementwise work is done inside whatever reads it. It is stored only if it leaves the graph, if a library's kernel reads
it, or if it has several users and is dear to repeat (`run_node` in graph.py, `mark_reuse` in ir.py). A fused kernel
writes over an operand of its size that nothing else needs (`decide_inplace_update` in scheduler.py). The scheduler's
further fusion and reordering are not modelled, so what it could decide either way has a range.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch

from netfit.formats.pytorch.compiler_internals import MOST_READS_INLINED, cheap_operators
from netfit.runtimes.pytorch.speed.tape import Step


class Kind(Enum):
    ELEMENTWISE = auto()
    REDUCTION = auto()
    """Or a scatter. Inductor writes the kernel, so its operands are fused into it, but its result is stored."""
    LIBRARY = auto()


_REDUCTIONS = frozenset(
    {"sum", "mean", "prod", "var", "var_mean", "std", "amax", "amin", "max", "min", "argmax", "argmin", "any", "cumsum"}
    | {"index_put", "scatter_add", "scatter_reduce", "max_pool2d_with_indices", "_low_memory_max_pool_with_offsets"}
    | {"_unsafe_index_put", "_low_memory_max_pool2d_with_offsets", "_unsafe_masked_index_put_accumulate"}
)
_GATHERS = frozenset(
    {"embedding", "cat", "constant_pad_nd", "slice_scatter", "select_scatter", "_unsafe_index", "_unsafe_masked_index"}
    | {"repeat", "rev", "avg_pool2d", "avg_pool2d_backward", "_adaptive_avg_pool2d", "max_pool2d_with_indices_backward"}
    | {"_low_memory_max_pool_offsets_to_indices", "_low_memory_max_pool2d_offsets_to_indices", "fma", "bernoulli"}
)


@cache
def kind_of(operator: Any) -> Kind:
    name = operator.overloadpacket.__name__
    if name in _REDUCTIONS:
        return Kind.REDUCTION
    is_cheap = operator.overloadpacket in cheap_operators() and "empty" not in name
    return Kind.ELEMENTWISE if is_cheap or name in _GATHERS or torch.Tag.pointwise in operator.tags else Kind.LIBRARY


class Certainty(Enum):
    STORED = auto()
    LIKELY = auto()
    """Unless the scheduler fuses it with all of its users."""
    UNLIKELY = auto()
    """It has several users, and is taken to be worked out again in each."""


class Kernel(NamedTuple):
    step: Step
    certainty: Certainty
    ends: list[int]
    """The values that nothing needs after it."""


def schedule(steps: Sequence[Step], outputs: Collection[int]) -> list[Kernel]:
    users = Counter(value for step in steps for value in step.reads)
    stored = {*outputs, *(value for step in steps if kind_of(step.operator) is Kind.LIBRARY for value in step.reads)}
    inlined: dict[int, set[int]] = {}  # What must be in memory to work out each.
    doubtful: dict[int, set[int]] = {}
    kernels: list[Kernel] = []
    last_use: dict[int, Kernel] = {}
    for step in steps:
        sources = {source for value in step.reads for source in inlined.get(value, {value})}
        perhaps = {each for value in step.reads for each in doubtful.get(value, ())}
        certainty = Certainty.STORED
        if kind_of(step.operator) is Kind.ELEMENTWISE and not stored.intersection(step.writes):
            is_shared = sum(users[value] for value in step.writes) > 1
            certainty = Certainty.LIKELY if is_shared and len(sources) > MOST_READS_INLINED else Certainty.UNLIKELY
            if certainty is Certainty.UNLIKELY:
                inlined |= dict.fromkeys(step.writes, sources)
                doubtful |= dict.fromkeys(step.writes, set(step.writes) if is_shared and sources else perhaps)
                if not (is_shared and sources):
                    continue
        kernels.append(Kernel(step, certainty, []))
        last_use |= dict.fromkeys((*sources, *perhaps, *step.writes), kernels[-1])
    for value, kernel in last_use.items():
        if value not in outputs:
            kernel.ends.append(value)
    return kernels
