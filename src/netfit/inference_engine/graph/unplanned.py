"""Nodes that no plan can place: they make or follow from a tensor whose size only a run shows, or a sequence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from netfit.formats.onnx.shapes import Info, Shapes
from netfit.inference_engine.graph.operators import Operator
from netfit.inference_engine.graph.ort_node import reads, with_subgraphs
from netfit.inference_engine.graph.ort_scratch import scratch_bytes
from netfit.inference_engine.graph.tensors import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Unplanned(Operator):
    """They run last and one at a time, in ONNX Runtime, each once it is known to fit."""

    model: ir.Model
    shapes: Shapes
    values: Sequence[ir.Value]
    """What each input is to the nodes."""
    fed: Sequence[ir.Value]
    """Inputs of the model that it takes straight from the caller."""
    fetched: Sequence[ir.Value]
    """Outputs of the model that it gives straight to the caller."""
    least_bytes: int
    """What the nodes take if every size that is not known is one."""

    @property
    def primary(self) -> Tensor:
        return Tensor(self.name, ())

    @property
    def flops(self) -> None:
        return None


def last_uses(nodes: Sequence[ir.Node], kept: Collection[ir.Value]) -> list[list[ir.Value]]:
    """For each node, the values that are not needed after it."""
    last = {value: index for index, node in enumerate(nodes) for value in (*node.outputs, *reads(node))}
    ending: list[list[ir.Value]] = [[] for _ in nodes]
    for value, index in last.items():
        if value not in kept:
            ending[index].append(value)
    return ending


def step_bytes(node: ir.Node, infos: Mapping[ir.Value, Info]) -> int:
    """What running a node adds: its results and its scratch, and its weights, read and then handed over."""
    weights = sum(value.const_value.nbytes for value in reads(node) if value.const_value is not None)
    made = sum(infos.get(value, Info()).size for value in node.outputs)
    return made + 2 * weights + scratch_bytes(node, infos)


def peak_bytes(
    nodes: Sequence[ir.Node], kept: Collection[ir.Value], infos: Mapping[ir.Value, Info], held: Mapping[ir.Value, int]
) -> int:
    """The most that the nodes hold as they run in turn, from the sizes `held` on. A size not in `infos` counts as 0."""
    sizes = Counter(held)
    peak = total = sizes.total()
    for node, ending in zip(nodes, last_uses(nodes, kept), strict=True):
        peak = max(peak, total + max(step_bytes(each, infos) for each in with_subgraphs(node)))
        for value in node.outputs:
            sizes[value] = infos.get(value, Info()).size
            total += sizes[value]
        total -= sum(sizes[value] for value in ending)
    return peak
