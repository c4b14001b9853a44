"""The tiling analysis's cuts of nodes, restated for the operator that stands for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir

from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.graph.operators import Operator
from netfit.inference_engine.graph.tensors import Tensor
from netfit.tiling.analysis import Cut, Cuts, Dependency, Region


def cuts_of(op: Operator, cuts: Cuts, tensor: Callable[[ir.Value], Tensor]) -> dict[int, Cut]:
    """Those that the operator's kernel can follow."""
    if isinstance(op, ops.OrtFallback):
        return dict(_of_fallback(op, cuts.of(op.call.node)))
    found = dict(_of_pattern(op, cuts, tensor) if len(op.nodes) > 1 else _of_node(op, cuts.of(op.nodes[0]), tensor))
    # Filters, scales and biases are kept for all channels, and a table's rows are read whole.
    if isinstance(op, ops.Convolution):
        found.pop(len(op.primary.shape) - 1 if op.dense else 1, None)
    elif isinstance(op, ops.WithEpilogue) and op.epilogue.affines:
        found.pop(op.primary.channel_axis, None)
    elif isinstance(op, ops.Elementwise):
        found = {axis: cut for axis, cut in found.items() if not cut.positional}
    elif isinstance(op, ops.Lookup):
        found = {axis: cut for axis, cut in found.items() if axis < len(op.inputs[0].shape)}
    elif isinstance(op, ops.Attention):
        found = {axis: cut for axis, cut in found.items() if axis < len(op.primary.shape) - 1 and cut.reads[0]}
    return found


def _of_node(op: Operator, cuts: Mapping[int, Cut], tensor: Callable[[ir.Value], Tensor]) -> Iterator[tuple[int, Cut]]:
    """An input that is not the node's is a partial result, of the result's shape, or else a constant."""
    given = [value and tensor(value) for value in op.nodes[0].inputs]
    places: list[int | None] = []
    for each in op.inputs:
        places.append(given.index(each) if each in given else None)
        if places[-1] is not None:
            given[places[-1]] = None
    for axis, cut in cuts.items():
        others = [None if each.source else Dependency(axis) for each in op.inputs]
        reads = (other if place is None else cut.reads[place] for place, other in zip(places, others, strict=True))
        yield axis, Cut(tuple(reads), positional=cut.positional and not isinstance(op, ops.Reshape))


def _of_pattern(op: Operator, cuts: Cuts, tensor: Callable[[ir.Value], Tensor]) -> Iterator[tuple[int, Cut]]:
    """The nodes that make a mask which broadcasts along the axis are needed whole, and so are their inputs."""
    for axis in range(len(op.primary.shape)):
        region = Region(cuts, op.nodes[-1].outputs[0], axis)
        masked = isinstance(op, ops.Attention)
        if all(region.prepend(node) or (masked and not region.wanted(node)) for node in reversed(op.nodes)):
            reads = [{read for value, read in region.reads.items() if tensor(value) is each} for each in op.inputs]
            if reads[0] and all(len(each) < 2 for each in reads):
                yield axis, Cut(tuple(next(iter(each), None) for each in reads))


def _of_fallback(op: ops.OrtFallback, cuts: Mapping[int, Cut]) -> Iterator[tuple[int, Cut]]:
    """The node is run as it is, so it must not be told a piece's size or place, nor need a piece of what it embeds."""
    for axis, cut in cuts.items():
        pairs = set(zip(op.call.node.inputs, cut.reads, strict=True))
        reads = dict(pairs)
        plain = not (
            cut.size_operand or cut.positional or op.call.needs_shapes or any(map(reads.get, op.call.embedded))
        )
        if plain and len(reads) == len(pairs):
            yield axis, Cut(tuple(map(reads.get, op.call.inputs)))
