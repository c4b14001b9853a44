"""The basic level of graph optimisation (core/optimizer, Level1): what changes the weights or the tensors held."""

from __future__ import annotations

import math

import onnx_ir as ir

from netfit.runtimes.ort.graph import Graph, Op, ShapeInfo, Tensor
from netfit.runtimes.ort.importer import is_foldable
from netfit.runtimes.ort.loading import Form

_MOVES = {
    *("Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Shape", "Slice", "Split", "Squeeze"),
    *("Tile", "Transpose", "Unsqueeze", "MatMulNBits"),
}


def optimise(graph: Graph) -> None:
    _remove_idle(graph)
    _fold_into_convolutions(graph)
    _fold_constants(graph)
    _fold_into_convolutions(graph)
    _fuse_pads(graph)
    _fuse_matmul_add(graph)
    _merge_transposes(graph)


def widen_halves(graph: Graph) -> None:
    """insert_cast_transformer.cc: the CPU has few float16 kernels, so weights and tensors become float32."""
    widened: dict[Tensor, Tensor] = {}
    for op in graph.ops:
        if op.bodies or (op.kind in _MOVES and not any(tensor.dtype == ir.DataType.FLOAT for tensor in op.inputs)):
            continue
        for tensor in op.inputs:
            if tensor.dtype == ir.DataType.FLOAT16 and tensor in graph.weights and tensor not in widened:
                widened[tensor] = tensor.like(dtype=ir.DataType.FLOAT)
                graph.add_weight(widened[tensor], op.layer, Form.WIDENED, [(tensor.size, True)])
        graph.rewire(op, [widened.get(tensor, tensor) for tensor in op.inputs])
        for tensor in op.outputs:
            if tensor.dtype == ir.DataType.FLOAT16 and not tensor.is_output:
                tensor.dtype = ir.DataType.FLOAT
    graph.sweep()


def _remove_idle(graph: Graph) -> None:
    for op in graph.visit("Identity", "Dropout", "Cast", "Expand"):
        source, result = op.inputs[0], op.output
        idle = (source.dtype, source.shape) == (result.dtype, result.shape) and source.sized >= result.sized
        if not idle or any(tensor.users or tensor.is_output for tensor in op.outputs[1:]):
            continue
        if not result.is_output:
            graph.bypass(op, source)
        elif source.producer and len(source.producer.outputs) == 1 and source.only_user(op.kind):
            graph.absorb(source.producer, op)


def _fold_constants(graph: Graph) -> None:
    """Each input is copied for the kernel that folds it. The builder has marked which results are constant."""
    for op in graph.order():
        if op.output.constant and is_foldable(op):
            copies = [(tensor.size, True) for tensor in op.inputs if op.kind != "Shape"]
            for tensor in op.outputs:
                graph.add_weight(tensor, op.layer, Form.FOLDED, copies)
            graph.remove(op)
    graph.sweep()


def _fold_into_convolutions(graph: Graph) -> None:
    """conv_bn_fusion.cc, conv_mul_fusion.cc and conv_add_fusion.cc. The old kernels stay until the pass ends."""
    for conv in graph.visit("Conv"):
        while (follower := conv.output.only_user("BatchNormalization", "Mul", "Add")) and _folds(graph, conv, follower):
            data, kernel = conv.inputs[:2]
            if follower.kind != "Add":
                kernel = graph.add_weight(
                    kernel.like(), conv.layer, Form.FOLDED, [(kernel.size, True), (kernel.size, False)]
                )
            graph.rewire(conv, [data, kernel, graph.add_weight(kernel.like(kernel.shape[:1]), conv.layer, Form.FOLDED)])
            graph.absorb(conv, follower)
    graph.sweep()


def _folds(graph: Graph, conv: Op, follower: Op) -> bool:
    weights = [*conv.inputs[1:], *follower.inputs[1:]]
    if follower.inputs[0] is not conv.output or not all(each.constant and each in graph.weights for each in weights):
        return False
    if follower.kind == "BatchNormalization":
        return len(follower.outputs) == 1
    shape, rank = follower.inputs[-1].shape, len(conv.output.shape)
    by_channel = len(shape) >= rank - 1 and math.prod(shape) == shape[1 - rank] == conv.output.shape[1]
    return by_channel or (follower.kind == "Mul" and not shape)


def _fuse_pads(graph: Graph) -> None:
    """pad_fusion.cc (commit 0024692): zeros around a convolution's or a pool's input join its explicit padding."""
    for pad in graph.visit("Pad"):
        user = pad.output.only_user("Conv", "MaxPool", "AveragePool")
        zeros = pad.attributes.get("mode", "constant") == "constant" and not pad.attributes.get("value")
        zeros = zeros and all(tensor.values is not None and not tensor.values.any() for tensor in pad.inputs[2:3])
        zeros = zeros and user is not None and user.attributes.get("auto_pad", "NOTSET") == "NOTSET"
        if zeros and pad.output.shape >= pad.inputs[0].shape and all(t.constant for t in pad.inputs[1:]):
            graph.bypass(pad, pad.inputs[0])


def _fuse_matmul_add(graph: Graph) -> None:
    """matmul_add_fusion.cc. A product of higher rank is fused, between reshapes, only if its shape is fixed."""
    for product in graph.visit("MatMul"):
        add = product.output.only_user("Add")
        left, right = product.inputs[0], product.inputs[-1]
        if add and len(right.shape) == 2 and (len(left.shape) == 2 or left.sized is ShapeInfo.FIXED):
            bias = add.other(product.output)
            if bias is not product.output and len(bias.shape) <= 2 and add.output.shape == product.output.shape:
                graph.fuse("Gemm", [product, add], [left, right, bias])


def _merge_transposes(graph: Graph) -> None:
    """Of all that the transpose optimizer does, the merging of two in a row."""
    for second in graph.visit("Transpose"):
        first = second.inputs[0].made_by("Transpose")
        if not first or not first.attributes.get("perm") or not second.attributes.get("perm"):
            continue
        order = tuple(first.attributes["perm"][axis] for axis in second.attributes["perm"])
        if order == tuple(range(len(order))) and not second.output.is_output:
            graph.bypass(second, first.inputs[0])
        else:
            second.attributes = {"perm": order}
            graph.rewire(second, first.inputs)
        if not first.output.users and not first.output.is_output:
            graph.remove(first)
