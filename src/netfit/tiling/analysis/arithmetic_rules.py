"""Cuts of operators that work value by value, or along some axes: functions, normalisations and reductions."""

from __future__ import annotations

import math

from netfit.tiling.analysis.dependency import Cut, Dependency
from netfit.tiling.analysis.operands import Operands, Rule, require

ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu
    Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN
    LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor""".split()  # noqa: SIM905
)
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_SOFTMAX_OF_ONE_AXIS = 13
"""Before this opset, Softmax works on all the axes from `axis` on."""
_NORM_WITHOUT_SPATIAL = 9


def _elementwise(node: Operands, axis: int) -> Cut:
    return node.cut({position: node.broadcast(position, axis) for position in range(len(node.node.inputs))})


def _first_input(node: Operands, axis: int) -> Cut:
    return node.cut({0: Dependency(axis)})


def _dropout(node: Operands, axis: int) -> Cut:
    require(not any(node.numbers(2)))
    return _first_input(node, axis)


def _quantize(node: Operands, axis: int) -> Cut:
    """The scale and the zero point are for the tensor, for each index of an axis, or for blocks along it."""
    if node.attribute("block_size"):
        require(axis != node.axis(1))
        return _elementwise(node, axis)
    along = Dependency(0) if math.prod(node.shape(1)) > 1 and axis == node.axis(1) else None
    return node.cut({0: Dependency(axis), 1: along, 2: along})


def _softmax(node: Operands, axis: int) -> Cut:
    require(axis != node.axis(-1) if node.opset >= _SOFTMAX_OF_ONE_AXIS else axis < node.axis(1))
    return _first_input(node, axis)


def _along_one_axis(node: Operands, axis: int) -> Cut:
    require(axis != node.axis(-1))
    return _first_input(node, axis)


def _cumulative(node: Operands, axis: int) -> Cut:
    require(axis not in [each % len(node.result) for each in node.numbers(1)])
    return _first_input(node, axis)


def _layer_norm(node: Operands, axis: int) -> Cut:
    require(axis < node.axis(-1))
    return _elementwise(node, axis)


def _batch_norm(node: Operands, axis: int) -> Cut:
    require(not node.attribute("training_mode") and len(node.node.outputs) == 1)
    require(node.opset >= _NORM_WITHOUT_SPATIAL or node.attribute("spatial", 1))
    return _with_channel_parameters(node, axis)


def _instance_norm(node: Operands, axis: int) -> Cut:
    require(axis < 2)
    return _with_channel_parameters(node, axis)


def _with_channel_parameters(node: Operands, axis: int) -> Cut:
    return node.cut({0: Dependency(axis)} | dict.fromkeys(range(1, 5), Dependency(0) if axis == 1 else None))


def _samples_only(node: Operands, axis: int) -> Cut:
    require(axis == 0)
    return _first_input(node, axis)


def _response_norm(node: Operands, axis: int) -> Cut:
    require(axis != 1)
    return _first_input(node, axis)


def _global_pool(node: Operands, axis: int) -> Cut:
    require(axis < 2)
    return _first_input(node, axis)


def _reduce(node: Operands, axis: int) -> Cut:
    axes = node.numbers(1, "axes")
    require(axes or node.attribute("noop_with_empty_axes"))
    return _beside_reduced(node, axis, {each % len(node.shape()) for each in axes})


def _arg_extreme(node: Operands, axis: int) -> Cut:
    return _beside_reduced(node, axis, {node.axis(0)})


def _beside_reduced(node: Operands, axis: int, reduced: set[int]) -> Cut:
    kept = [each for each in range(len(node.shape())) if each not in reduced]
    source = axis if node.attribute("keepdims", 1) else kept[axis]
    require(source in kept)
    return node.cut({0: Dependency(source)})


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys((f"Reduce{each}" for each in _REDUCTIONS), _reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(("LpNormalization", "TopK"), _along_one_axis),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _layer_norm),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantize),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), _global_pool),
    **dict.fromkeys((f"com.microsoft.{each}Gelu" for each in ("", "Bias", "Fast", "Quick")), _elementwise),
    **dict.fromkeys(
        ("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization"), _layer_norm
    ),
    "BatchNormalization": _batch_norm,
    "CastLike": _first_input,
    "CumSum": _cumulative,
    "Dropout": _dropout,
    "GroupNormalization": _samples_only,
    "InstanceNormalization": _instance_norm,
    "LRN": _response_norm,
}
