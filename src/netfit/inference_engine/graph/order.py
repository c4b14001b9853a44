"""The order in which operators run."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence

from netfit.inference_engine.graph.operators import Feed, Fetch, Operator
from netfit.inference_engine.graph.tensors import Tensor


def min_peak_order(operators: Sequence[Operator]) -> tuple[Operator, ...]:
    """The file's order, or a greedy one if that holds less at its peak."""
    return tuple(min(_place_copies(operators), _place_copies(_greedy(operators)), key=_peak))


def _variables(op: Operator) -> set[Tensor]:
    return {tensor for tensor in op.inputs if tensor.source is None}


def _place_copies(operators: Sequence[Operator]) -> list[Operator]:
    """Inputs are copied in just before their first use, and outputs copied out as soon as they are made."""
    feeds = {op.primary: op for op in operators if isinstance(op, Feed)}
    made = {tensor for op in operators if not isinstance(op, Feed) for tensor in op.outputs}
    fetches = defaultdict(list)
    inner = []
    for op in operators:
        if isinstance(op, Fetch) and op.primary in made:
            fetches[op.primary].append(op)
        elif not isinstance(op, Feed):
            inner.append(op)
    ordered: list[Operator] = []
    for op in inner:
        ordered += [feeds.pop(tensor) for tensor in op.inputs if tensor in feeds]
        ordered += [op, *(fetch for tensor in op.outputs for fetch in fetches[tensor])]
    return ordered


def _greedy(operators: Sequence[Operator]) -> list[Operator]:
    """Of the operators that are ready, always the one that added least to what was held when it became ready."""
    readers = defaultdict(list)
    for index, op in enumerate(operators):
        for tensor in _variables(op):
            readers[tensor].append(index)
    unread = {tensor: len(indices) for tensor, indices in readers.items()}
    missing = [len(_variables(op)) for op in operators]

    def entry(index: int) -> tuple[int, int]:
        freed = sum(tensor.size for tensor in _variables(operators[index]) if unread[tensor] == 1)
        return sum(tensor.size for tensor in operators[index].outputs) - freed, index

    ready = sorted(entry(index) for index, count in enumerate(missing) if not count)
    ordered = []
    while ready:
        ordered.append(op := operators[heapq.heappop(ready)[1]])
        for tensor in _variables(op):
            unread[tensor] -= 1
        for index in (index for tensor in op.outputs for index in readers[tensor]):
            missing[index] -= 1
            if not missing[index]:
                heapq.heappush(ready, entry(index))
    return ordered


def _peak(operators: Sequence[Operator]) -> int:
    unread = Counter(tensor for op in operators for tensor in _variables(op))
    held = peak = 0
    for op in operators:
        held += sum(tensor.size for tensor in op.outputs)
        peak = max(peak, held)
        unread.subtract(_variables(op))
        held -= sum(tensor.size for tensor in (*_variables(op), *op.outputs) if not unread[tensor])
    return peak
