"""What a graph holds and does at each node when nothing is cut."""

from __future__ import annotations

import itertools
import math

import onnx_ir as ir

from netfit.tiling.analysis import Cuts
from netfit.tiling.analysis.arithmetic_rules import ELEMENTWISE
from netfit.tiling.analysis.cuts import used_results

FLOPS_PER_BYTE = 10
"""What writing a byte costs, in the arithmetic that a processor does meanwhile. It only ranks plans."""

_KERNEL_AT = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
_PRODUCTS = ("MatMul", "MatMulInteger", "QLinearMatMul", "MatMulNBits", "Gemm", "Einsum")
_FUSED_INTO_PRODUCER = {*ELEMENTWISE, "BatchNormalization", "QuantizeLinear"}
_SMALL_SHARE = 1024


def sources(node: ir.Node) -> list[ir.Value]:
    """What a node reads, through its subgraphs too."""
    found = dict.fromkeys(value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            found |= dict.fromkeys(value for inner in attribute.value for value in sources(inner))
    return list(found)


class Lifetimes:
    """Nodes are known by their place in the graph's order. Weights, and what follows from them alone, are left out."""

    def __init__(self, cuts: Cuts, graph: ir.Graph) -> None:
        self.cuts, self.nodes = cuts, list(graph)
        self.sources = [sources(node) for node in self.nodes]
        self.results = [used_results(node) for node in self.nodes]
        self.born = {value: place for place, values in enumerate(self.results) for value in values}
        self.constant: set[ir.Value] = set()
        for read, results in zip(self.sources, self.results, strict=True):
            self.constant.update(value for value in read if value.is_initializer())
            self.constant.update(results if self.constant.issuperset(read) else ())
        self.dies = {value: place for place, values in enumerate(self.sources) for value in values}
        self.dies |= dict.fromkeys((*graph.inputs, *graph.outputs), len(self.nodes))
        self.sizes = {value: self.bytes(value) for value in self.dies if value not in self.constant}
        self.sizes = {value: size for value, size in self.sizes.items() if value.graph is graph}

        changes = [0] * (len(self.nodes) + 1)
        for value, size in self.sizes.items():
            changes[self.born.get(value, 0)] += size
            changes[self.dies[value]] -= size
        self.after = list(itertools.accumulate(changes[:-1]))
        """Bytes alive once each node is done."""
        self.during = [
            held
            + self.scratch(place)
            + sum(self.size(each) for each in self.sources[place] if self.dies[each] == place)
            for place, held in enumerate(self.after)
        ]
        self.work = [self._work(place) for place in range(len(self.nodes))]
        self.minor = self._minor(max(self.during, default=0) // _SMALL_SHARE)
        """Tensors not worth a place in a loop: constants, and small ones that follow from small ones alone."""

    def bytes(self, value: ir.Value) -> int:
        info = self.cuts.resolved.info.get(value)
        return info.size if info else 0

    def size(self, value: ir.Value) -> int:
        """Bytes, if it is one of the tensors that are counted."""
        return self.sizes.get(value, 0)

    def alive(self, first: int, last: int) -> list[ir.Value]:
        """The tensors that exist whole while the nodes from `first` to `last` run as one."""
        lives = ((value, self.born.get(value, -1), self.dies[value]) for value in self.sizes)
        return [value for value, born, dies in lives if born < first <= dies or born <= last < dies]

    def scratch(self, place: int) -> int:
        """The scores inside an Attention node, and the unfolded result of a transposed convolution."""
        node = self.nodes[place]
        if node.op_type not in ("Attention", "ConvTranspose"):
            return 0
        first, second = self._shape(node, 0), self._shape(node, 1)
        if node.op_type == "ConvTranspose":
            return 4 * math.prod(first[2:]) * math.prod(second[1:])
        keys = sum(shape[-2] for shape in (second, self._shape(node, 4)) if len(shape) > 2)
        return 4 * math.prod(first[:-1]) * keys * (node.attributes.get_int("q_num_heads") or 1)

    def is_seam(self, place: int) -> bool:
        """Whether a loop may end after this node: a runtime would not fuse it with the next."""
        if place < 0 or place + 1 == len(self.nodes) or len(self.results[place]) != 1:
            return True
        result, following = self.results[place][0], self.nodes[place + 1]
        sole = not result.is_graph_output() and all(use.node is following for use in result.uses())
        fused = following.op_type in _FUSED_INTO_PRODUCER or self.nodes[place].op_type == "DequantizeLinear"
        return not (sole and fused and self.cuts.of(following) and self.cuts.of(self.nodes[place]))

    def _shape(self, node: ir.Node, position: int) -> tuple[int, ...]:
        value = node.inputs[position] if position < len(node.inputs) else None
        return (value and self.cuts.shape(value)) or ()

    def _work(self, place: int) -> int:
        node, depth = self.nodes[place], 0
        if node.op_type in _KERNEL_AT:
            depth = math.prod(self._shape(node, _KERNEL_AT[node.op_type])[1:])
        elif node.op_type in _PRODUCTS:
            depth = math.prod(self._shape(node, 0)[-1:])
        values = sum(math.prod(self.cuts.shape(value) or ()) for value in self.results[place] if self.size(value))
        return 2 * depth * values + FLOPS_PER_BYTE * (
            sum(map(self.size, self.results[place])) + 3 * self.scratch(place)
        )

    def _minor(self, small: int) -> set[ir.Value]:
        minor = set(self.constant)
        for read, results in zip(self.sources, self.results, strict=True):
            from_minor = all(each in minor or (each not in self.born and self.bytes(each) <= small) for each in read)
            if from_minor and sum(map(self.size, results)) <= small:
                minor.update(results)
        return minor
