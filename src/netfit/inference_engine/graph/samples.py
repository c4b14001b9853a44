"""Running a batch a few samples at a time.

The cuts are followed back from the outputs' first axis. An operator that they do not reach, or that has no cut, is
run for the whole batch in every slice, which suits the little that makes positions and masks.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.graph.operators import Graph, Operator
from netfit.inference_engine.graph.ort_node import with_subgraphs
from netfit.inference_engine.graph.tensors import Tensor
from netfit.inference_engine.graph.unplanned import Unplanned

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_REPEATED_SHARE = 2
"""What is made anew in every slice may be this many times what one sample makes."""


class Samples:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        fetched = [op.primary.shape[0] for op in graph.operators if isinstance(op, ops.Fetch) and op.primary.shape]
        fed = (tensor.shape[0] for tensor in graph.inputs.values() if len(tensor.shape) > 1)
        self.batch = max(next((size for size in fed if size in fetched), 1), 1)
        """1 if the samples cannot be run apart."""
        self._axes = self._follow_cuts() if self.batch > 1 else {}
        if not self._is_worth_slicing():
            self.batch = 1

    def _follow_cuts(self) -> dict[Operator, int]:
        """For each operator that runs on a slice, the axis of its result along which the samples lie."""
        axes: dict[Operator, int] = {}
        wanted: dict[Tensor, set[int | None]] = defaultdict(set)
        for op in reversed(self._graph.operators):
            asked = {axis for tensor in op.outputs for axis in wanted[tensor]} if op.outputs else {0}
            axis = asked.pop() if len(asked) == 1 else None
            if axis is not None and self._can_cut(op, axis):
                axes[op] = axis
            reads = op.cuts[axes[op]].reads if op in axes else [None] * len(op.inputs)
            for tensor, read in zip(op.inputs, reads, strict=True):
                wanted[tensor].add(read.axis if read else None)
        return axes

    def _can_cut(self, op: Operator, axis: int) -> bool:
        cut = op.cuts.get(axis)
        if cut is None or cut.positional or op.primary.shape[axis] % self.batch:
            return False
        pairs = zip(op.inputs, cut.reads, strict=True)
        return all(read.exact and tensor.shape[read.axis] % self.batch == 0 for tensor, read in pairs if read)

    def _is_worth_slicing(self) -> bool:
        repeated = [op for op in self._graph.operators if op not in self._axes]
        kinds = (each.op_type for op in repeated for node in op.nodes for each in with_subgraphs(node))
        if any(isinstance(op, Unplanned) for op in repeated) or any(kind.startswith(_RANDOM) for kind in kinds):
            return False
        again, apart = (sum(x.size for op in each for x in op.outputs) for each in (repeated, self._axes))
        return bool(self._axes) and again * self.batch <= _REPEATED_SHARE * apart

    def sliced(self, samples: int) -> Graph:
        """The same work on fewer samples."""
        if samples == self.batch:
            return self._graph
        pieces: dict[tuple[Tensor, int], Tensor] = {}
        operators: list[Operator] = []

        def piece(tensor: Tensor, axis: int) -> Tensor:
            pieces[tensor, axis] = replace(tensor.cut_to(axis, tensor.shape[axis] // self.batch * samples), source=None)
            return pieces[tensor, axis]

        for op in self._graph.operators:
            if op not in self._axes:
                operators.append(op)
                continue
            axis, inputs = self._axes[op], []
            for tensor, read in zip(op.inputs, op.cuts[axis].reads, strict=True):
                if read and (tensor, read.axis) not in pieces:
                    taken = piece(tensor, read.axis)
                    operators.append(
                        ops.TakeSamples(tensor.name, "Samples", (tensor,), (taken,), sample_axis=read.axis)
                    )
                inputs.append(pieces[tensor, read.axis] if read else tensor)
            more: dict[str, Any] = {"sample_axis": axis} if isinstance(op, ops.Copy) else {}
            operators.append(
                replace(op, inputs=tuple(inputs), outputs=tuple(piece(x, axis) for x in op.outputs), **more)
            )
        return replace(self._graph, operators=tuple(operators))
