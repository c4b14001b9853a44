"""What each axis of each tensor stands for."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import TypeAlias

import onnx_ir as ir

from netfit.tiling.analysis.arithmetic_rules import ELEMENTWISE
from netfit.tiling.analysis.cuts import Cuts, used_results


class AxisRole(StrEnum):
    """The field's word for an axis. It names a cut and suggests a memory layout; it never decides what is right."""

    SAMPLES = "samples"
    CHANNELS = "channels"
    ROWS = "rows"
    COLUMNS = "columns"
    HEADS = "heads"
    QUERIES = "queries"
    TOKENS = "tokens"
    OTHER = "slices"


IMAGE = (AxisRole.SAMPLES, AxisRole.CHANNELS, AxisRole.ROWS, AxisRole.COLUMNS)

_Axis: TypeAlias = tuple[ir.Value, int]

_ON_IMAGES = {"Conv", "ConvInteger", "QLinearConv", "ConvTranspose", "AveragePool", "LpPool", "MaxPool", "Resize"}
_ON_IMAGES |= {"Upsample", "DepthToSpace", "SpaceToDepth", "LRN", "GlobalAveragePool", "GlobalMaxPool"}
_ON_IMAGES |= {"BatchNormalization", "InstanceNormalization", "GroupNormalization"}
_KEEP_IMAGES = {*ELEMENTWISE, "Concat", "Split", "Slice", "Pad", "Dropout", "Softmax", "LogSoftmax"}
_KEEP_IMAGES |= {"ReduceMean", "ReduceSum", "ReduceMax", "QuantizeLinear", "DequantizeLinear"}
_PRODUCTS = ("MatMul", "MatMulInteger", "QLinearMatMul", "MatMulNBits", "Gemm")


class Layouts:
    """Roles start at the operators that give an axis its meaning, and follow the cuts in both directions."""

    def __init__(self, cuts: Cuts, body: ir.Graph | None = None) -> None:
        """Of the model's main graph, or else of a subgraph."""
        self._cuts, self._graph = cuts, cuts.graph if body is None else body
        self._images = self._find_images()
        self._links: dict[_Axis, list[_Axis]] = defaultdict(list)
        for node in self._graph:
            for one, other in self._linked_axes(node):
                self._links[one].append(other)
                self._links[other].append(one)
        self._roles = {(value, axis): role for value in self._images for axis, role in enumerate(IMAGE)}
        scores = list(self._attention_axes())
        self._roles |= dict(scores)
        self._spread([((value, 0), AxisRole.SAMPLES) for value in self._graph.inputs if self._rank(value) > 1])
        self._spread([(axis, AxisRole.TOKENS if role is AxisRole.QUERIES else role) for axis, role in scores])
        self._spread(list(self._roles.items()))
        products = (node.outputs[0] for node in self._graph if node.op_type in _PRODUCTS)
        self._spread([((value, self._rank(value) - 2), AxisRole.TOKENS) for value in products])

    def of(self, value: ir.Value) -> tuple[AxisRole, ...]:
        """A role for each axis."""
        return tuple(self._roles.get((value, axis), AxisRole.OTHER) for axis in range(self._rank(value)))

    def is_image(self, value: ir.Value) -> bool:
        """Whether it has the axes of `IMAGE` because a convolution, or the like, makes or reads it or its kin."""
        return value in self._images

    def _rank(self, value: ir.Value) -> int:
        return len(self._cuts.shape(value) or ())

    def _find_images(self) -> set[ir.Value]:
        waiting = [value for node in self._graph if node.op_type in _ON_IMAGES for value in _ends(node)]
        images, seen = set(), set()
        while waiting:
            value = waiting.pop()
            if value is not None and value not in images and self._rank(value) == 4 and not value.is_initializer():
                images.add(value)
                for node in (value.producer(), *value.consumers()):
                    if node is not None and node not in seen and node.op_type in _KEEP_IMAGES:
                        seen.add(node)
                        waiting += [*node.inputs, *node.outputs]
        return images

    def _linked_axes(self, node: ir.Node) -> Iterator[tuple[_Axis, _Axis]]:
        for axis, cut in self._cuts.of(node).items():
            for source, read in zip(node.inputs, cut.reads, strict=True):
                if source is not None and read and not source.is_initializer():
                    yield from (((result, axis), (source, read.axis)) for result in used_results(node))

    def _attention_axes(self) -> Iterator[tuple[_Axis, AxisRole]]:
        for node in self._graph:
            if node.op_type in ("Softmax", "Attention") and (result := node.outputs[0]) not in self._images:
                rank = self._rank(result)
                if rank > 2:
                    yield (result, rank - 2), AxisRole.QUERIES
                if rank > 3:
                    yield (result, rank - 3), AxisRole.HEADS

    def _spread(self, seeds: Sequence[tuple[_Axis, AxisRole]]) -> None:
        """Give each seed's role to the axes that are linked to it and have none yet."""
        waiting = deque(seeds)
        for axis, role in seeds:
            self._roles.setdefault(axis, role)
        while waiting:
            axis, role = waiting.popleft()
            for other in self._links.get(axis, ()):
                if other not in self._roles:
                    self._roles[other] = role
                    waiting.append((other, role))


def _ends(node: ir.Node) -> list[ir.Value | None]:
    return [*node.inputs[:1], *node.outputs[:1]]
