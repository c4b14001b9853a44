"""The extended level of graph optimisation (core/optimizer, Level2): chains of nodes that become one kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from netfit.runtimes.ort.graph import Graph, Op, ShapeInfo, Tensor

_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid")
_QUANTISED = {
    **{kind: f"QLinear{kind}" for kind in ("Conv", "MatMul", "Add", "Mul", "Concat", "AveragePool", "Sigmoid")},
    **{kind: f"QLinear{kind}" for kind in ("GlobalAveragePool", "LeakyRelu", "Softmax")},
    **{
        kind: kind
        for kind in ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Resize", "Gather")
    },
    "Gemm": "QGemm",
}

# Each chain is a run of sole readers. The first node's input may also be read again further along it.
_CHAINS = (
    ("Gelu", ("Div", "Erf", "Add", "Mul", "Mul")),
    ("Gelu", ("Div", "Erf", "Add", "Mul")),
    ("FastGelu", ("Pow", "Mul", "Add", "Mul", "Tanh", "Add", "Mul")),
    ("QuickGelu", ("Mul", "Sigmoid", "Mul")),
    ("QuickGelu", ("Sigmoid", "Mul")),
)


def optimise(graph: Graph, *, cpu: bool) -> None:
    if cpu:
        _fuse_quantised(graph)
        _fuse_activations(graph, "Gemm", _ACTIVATIONS)
        _fuse_dynamic_products(graph)
        _fuse_activations(graph, "Conv", (*_ACTIVATIONS, "Clip"))
    for kind, kinds in _CHAINS:
        _fuse_chain(graph, kind, kinds)
    _fuse_layer_norms(graph)
    _fuse_bias_gelu(graph)
    _fuse_skip_norms(graph)
    _fuse_scales(graph)
    _fuse_transposed_products(graph)
    graph.sweep()


def _chain(first: Op, kinds: Sequence[str]) -> list[Op]:
    """`first` and its sole readers in turn, if they are of `kinds`; otherwise nothing."""
    ops = [first]
    for kind in kinds:
        if not (following := ops[-1].output.only_user(kind)):
            return []
        ops.append(following)
    return ops


def _outside(ops: Sequence[Op]) -> list[Tensor]:
    """What a chain reads that it does not make."""
    return [tensor for op in ops for tensor in op.inputs if tensor.producer not in ops]


def _fuse_activations(graph: Graph, kind: str, activations: Sequence[str]) -> None:
    for op in graph.visit(kind):
        follower = op.output.only_user(*activations)
        if follower and follower.inputs[0] is op.output and all(tensor.constant for tensor in follower.inputs[1:]):
            graph.fuse(kind, [op, follower], op.inputs).activated = True


def _fuse_chain(graph: Graph, kind: str, kinds: Sequence[str]) -> None:
    for first in graph.visit(kinds[0]):
        ops, source = _chain(first, kinds[1:]), first.inputs[0]
        again = [tensor for tensor in _outside(ops) if not tensor.constant][1:]
        halved = again[-1].made_by("Mul") if again else None  # 0.5 * x may be worked out beside the chain.
        if halved and kind != "QuickGelu" and again[-1].only_user("Mul") and source in halved.inputs:
            ops.insert(1, halved)
            again[-1] = source
        if set(again) == {source} and all(tensor.constant for tensor in _outside(ops) if tensor is not source):
            graph.fuse(kind, ops, [source])


def _fuse_layer_norms(graph: Graph) -> None:
    for mean in graph.visit("ReduceMean"):
        centred = mean.output.only_user("Sub")
        if not centred or centred.inputs[0] is not mean.inputs[0] or centred.output.is_output:
            continue
        square = next((user for user in centred.output.users if user.kind == "Pow"), None)
        ops = _chain(square, ("ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add")) if square else []
        if ops and set(centred.output.users) == {square, ops[4]}:
            graph.fuse("LayerNormalization", [mean, centred, *ops], [mean.inputs[0], *_outside(ops[4:])[-2:]])


def _fuse_bias_gelu(graph: Graph) -> None:
    for add in graph.visit("Add"):
        gelu = add.output.only_user("Gelu", "FastGelu")
        if gelu and any(len(tensor.shape) == 1 for tensor in add.inputs):
            graph.fuse("BiasGelu" if gelu.kind == "Gelu" else "FastGelu", [add, gelu], add.inputs)


def _fuse_skip_norms(graph: Graph) -> None:
    """skip_layer_norm_fusion.cc: a residual sum, and a bias before it, that only the normalisation reads."""
    for add in graph.visit("Add"):
        norm = add.output.only_user("LayerNormalization")
        alike = all(tensor.shape == add.output.shape for tensor in add.inputs) and len(add.output.shape) == 3
        if not norm or not alike or norm.inputs[0] is not add.output or add.output.sized is ShapeInfo.HIDDEN:
            continue
        makers = (tensor.made_by("Add") for tensor in add.inputs if tensor.only_user("Add"))
        biased = [maker for maker in makers if maker and any(len(tensor.shape) == 1 for tensor in maker.inputs)]
        ops = [*biased[:1], add, norm]
        graph.fuse("SkipLayerNormalization", ops, _outside(ops))


def _fuse_scales(graph: Graph) -> None:
    """matmul_scale_fusion.cc: a product takes in a constant factor on either side."""
    for scale in graph.visit("Mul", "Div"):
        data, factor = scale.inputs[0], scale.inputs[-1]
        if not factor.constant or math.prod(factor.shape) != 1:
            continue
        if data.producer and data.made_by("MatMul") and data.only_user(scale.kind):
            graph.absorb(data.producer, scale)
        elif scale.output.only_user("MatMul"):
            graph.bypass(scale, data)


def _fuse_transposed_products(graph: Graph) -> None:
    """matmul_transpose_fusion.cc: a product reads a tensor with its last two axes swapped."""
    for transpose in graph.visit("Transpose"):
        rank = len(transpose.output.shape)
        swaps = tuple(transpose.attributes.get("perm", ())) == (*range(rank - 2), rank - 1, rank - 2)
        if swaps and transpose.output.only_user("MatMul"):
            graph.bypass(transpose, transpose.inputs[0])


def _fuse_dynamic_products(graph: Graph) -> None:
    """matmul_integer_to_float.cc, then dynamic_quantize_matmul_fusion.cc."""
    for product in graph.visit("MatMulInteger"):
        ops = _chain(product, ("Cast", "Mul"))
        scales = ops[-1].other(ops[1].output).made_by("Mul") if ops else None
        if not scales or not scales.output.only_user("Mul"):
            continue
        add = ops[-1].output.only_user("Add")
        ops += [add] if add and add.other(ops[-1].output).constant else []
        ops.insert(1, scales)
        fused = graph.fuse("MatMulIntegerToFloat", ops, _outside(ops))
        quantise = fused.inputs[0].made_by("DynamicQuantizeLinear")
        if quantise and all(tensor.only_user(fused.kind) for tensor in quantise.outputs):
            inputs = [quantise.inputs[0], *(tensor for tensor in fused.inputs if tensor.producer is not quantise)]
            graph.remove(quantise)
            graph.fuse("DynamicQuantizeMatMul", [fused], inputs)


def _fuse_quantised(graph: Graph) -> None:
    """qdq_transformer: a node between DequantizeLinear and QuantizeLinear runs on the integers."""
    unsigned = {op: _is_unsigned(op.inputs[0]) for op in graph.ops if op.kind == "DequantizeLinear"}
    for op in graph.visit(*_QUANTISED) if unsigned else ():
        ops = _chain(op, ("QuantizeLinear",)) or _chain(op, ("Relu", "QuantizeLinear"))
        data = op.inputs[:1] if _QUANTISED[op.kind] == op.kind else op.inputs
        makers = [maker for tensor in data if (maker := tensor.made_by("DequantizeLinear"))]
        if not ops or len(makers) < len(data):
            continue
        if _QUANTISED[op.kind] == op.kind or (_is_unsigned(ops[-1].output) and all(unsigned[each] for each in makers)):
            graph.fuse(_QUANTISED[op.kind], ops, [*(maker.inputs[0] for maker in makers), *op.inputs[len(data) :]])
            graph.remove(*(maker for maker in makers if not maker.output.users and not maker.output.is_output))


def _is_unsigned(tensor: Tensor) -> bool:
    """The x86 kernels take unsigned activations; qdq_s8_to_u8.cc converts those that only one node reads."""
    if tensor.constant or tensor.dtype == ir.DataType.UINT8:
        return True
    return tensor.dtype == ir.DataType.INT8 and sum(len(user.output.users) for user in tensor.users) <= 1
