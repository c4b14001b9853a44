"""ONNX nodes as the engine's operators. A rule raises `UnsupportedError` for a form that it does not cover."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal, TypeAlias

import numpy as np

from netfit.formats.onnx.weights import Array
from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.graph.attention import RULES as ATTENTION_RULES
from netfit.inference_engine.graph.node import Node, need
from netfit.inference_engine.graph.operators import Affine, ClampedRelu, Epilogue, Operator, Window
from netfit.inference_engine.graph.tensors import FLOAT, Tensor
from netfit.inference_engine.graph.token_rules import RULES as TOKEN_RULES
from netfit.shapes import Shape

Rule: TypeAlias = Callable[[Node], Iterator[Operator]]

RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")

# Each function's attributes, with their defaults.
_UNARY: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Abs", "Exp", "Floor", "HardSwish", "Log", "Mish", "Neg", "Reciprocal")},
    **{name: {} for name in ("Sigmoid", "Softplus", "Softsign", "Sqrt", "Tanh")},
    **{name: {} for name in ("Cos", "Erf", "Sin")},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Selu": {"alpha": 1.6732632, "gamma": 1.050701},
    "Swish": {"alpha": 1.0},
}
_INTEGERS = (np.dtype(np.int32), np.dtype(np.int64))
_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def _window(node: Node, kernel: Shape, *, transposed: bool = False) -> Window:
    stride, dilation, pads = node.get("strides", (1, 1)), node.get("dilations", (1, 1)), node.get("pads", (0,) * 4)
    need((len(kernel), len(stride), len(dilation), len(pads)) == (2, 2, 2, 4))
    need(min(*kernel, *stride, *dilation) > 0 and min(pads) >= 0)
    window = Window((kernel[0], kernel[1]), tuple(stride), tuple(dilation))
    auto = node.get("auto_pad", "NOTSET")
    if auto.startswith("SAME") or node.get("output_shape"):
        small, large = (node.input(), node.output()) if transposed else (node.output(), node.input())
        extra = node.get("output_padding", (0, 0))
        total = [window.span(i, small.shape[2 + i]) + extra[i] - large.shape[2 + i] for i in (0, 1)]
        need(min(total) >= 0 or (min(total) >= -2 and auto == "SAME_UPPER" and not transposed))
        total = [max(size, 0) for size in total]
        first = [size // 2 if auto == "SAME_UPPER" else size - size // 2 for size in total]
        pads = (*first, total[0] - first[0], total[1] - first[1])
    elif auto == "VALID":
        pads = (0,) * 4
    return window._replace(pad=(pads[0], pads[1]), pad_end=(pads[2], pads[3]))


def _per_channel(constant: Tensor, result: Tensor) -> bool:
    """Whether a constant is one number, or one for each channel of `result`."""
    shape = (1,) * (len(result.shape) - len(constant.shape)) + constant.shape
    channels = shape[result.channel_axis] if shape else 1
    return constant.source is not None and constant.elements == channels and channels in (1, result.extent.channels)


def _bias(node: Node, scale: float = 1.0, bias_scale: float = 1.0) -> Epilogue:
    if not node.has(2):
        return Epilogue((lambda: (scale, 0.0),) if scale != 1 else ())
    bias = node.constant(2)
    return Epilogue((lambda: (scale, bias_scale * bias.numpy().ravel()),))


def _convolution(node: Node) -> Iterator[Operator]:
    source, filters, groups = node.image(), node.input(1), node.get("group", 1)
    transposed = node.node.op_type == "ConvTranspose"
    need(filters.source is not None and len(filters.shape) == 4 and groups > 0)
    outer, inner = (source, node.output()) if transposed else (node.output(), source)
    need(filters.shape[:2] == (outer.shape[1], inner.shape[1] / groups) and filters.shape[0] % groups == 0)
    need(tuple(node.get("kernel_shape", filters.shape[2:])) == filters.shape[2:])
    need(not node.has(2) or node.input(2).shape == node.output().shape[1:2])
    yield ops.Convolution(
        **node.fields(source, filters),
        window=_window(node, filters.shape[2:], transposed=transposed),
        groups=groups,
        transposed=transposed,
        filters_first=not transposed,
        epilogue=_bias(node),
    )


def _before_transpose(node: Node) -> Tensor | None:
    """The stored matrix whose transpose is the right factor, as where a language model's head shares its embedding."""
    maker = node.node.inputs[1] and node.node.inputs[1].producer()
    if not maker or maker.op_identifier()[:2] != ("", "Transpose"):
        return None
    transpose = replace(node, node=maker)
    stored = transpose.input()
    return stored if stored.source and len(stored.shape) == 2 and [*transpose.get("perm", (1, 0))] == [1, 0] else None


def _dense(node: Node) -> Iterator[Operator]:
    source, matrix, filters_first = node.input(), node.input(1), bool(node.get("transB"))
    if node.node.op_type == "MatMul" and (stored := _before_transpose(node)):
        matrix, filters_first = stored, True
    elif node.node.op_type == "MatMul" and (matrix.source is None or len(matrix.shape) > 2):
        need(min(len(source.shape), len(matrix.shape)) > 1)
        yield ops.Product(**node.fields(source, matrix))
        return
    need(matrix.source is not None and len(matrix.shape) == 2 and source.shape and not node.get("transA"))
    need(source.shape[-1] == matrix.shape[filters_first])
    need(not node.has(2) or (_per_channel(node.input(2), node.output()) and not node.output().is_image))
    epilogue = _bias(node, node.get("alpha", 1.0), node.get("beta", 1.0))
    yield ops.Convolution(**node.fields(source, matrix), filters_first=filters_first, epilogue=epilogue)


def _pool(node: Node) -> Iterator[Operator]:
    fields, window = node.fields(node.image()), _window(node, node.get("kernel_shape", ()))
    need(node.get("ceil_mode", 0) in (0, 1))
    need(window.dilation == (1, 1) or node.get("auto_pad", "NOTSET") == "NOTSET")
    need(all(max(window.pad[axis], window.pad_end[axis]) < window.kernel[axis] for axis in (0, 1)))
    mode: Literal["max", "average"] = "max" if node.node.op_type == "MaxPool" else "average"
    yield ops.Pool(**fields, window=window, mode=mode, count_padding=bool(node.get("count_include_pad")))


def _reduce(mode: Literal["mean", "sum", "max"]) -> Rule:
    def rule(node: Node) -> Iterator[Operator]:
        source = node.input()
        given = range(2, len(source.shape)) if node.node.op_type.startswith("Global") else node.integers(1, "axes")
        need(given and node.get("keepdims", 1) in (0, 1))
        axes = tuple(sorted({node.axis(axis) for axis in given}))
        yield ops.Reduce(**node.fields(), axes=axes, mode=mode)

    return rule


def _batch_norm(node: Node) -> Iterator[Operator]:
    source, constants = node.input(), [node.constant(position) for position in range(1, 5)]
    need(node.output().channel_axis == 1 and not node.get("training_mode"))
    need(all(each.shape == source.shape[1:2] for each in node.inputs()[1:]))
    epsilon = node.get("epsilon", 1e-5)

    def affine() -> tuple[Array, Array]:
        scale, bias, mean, variance = (each.numpy().astype(np.float64) for each in constants)
        scale /= np.sqrt(variance + epsilon)
        return scale, bias - mean * scale

    yield ops.Pointwise(**node.fields(), epilogue=Epilogue((affine,)))


def _relu(node: Node) -> Iterator[Operator]:
    slope = node.get("alpha", 0.01) if node.node.op_type == "LeakyRelu" else 0
    if 0 <= slope <= 1:
        yield ops.Pointwise(
            **node.fields(), epilogue=Epilogue(first=ClampedRelu(slope) if slope else ClampedRelu(low=0))
        )
    else:
        yield ops.Elementwise(**node.fields(), function="PRelu", parameters=(slope,))


def _clip(node: Node) -> Iterator[Operator]:
    low, high = node.setting(1, "min"), node.setting(2, "max")
    relu = ClampedRelu(
        1, -math.inf if low is None else np.ravel(low)[0], math.inf if high is None else np.ravel(high)[0]
    )
    yield ops.Pointwise(**node.fields(), epilogue=Epilogue(first=relu))


def _unary(node: Node) -> Iterator[Operator]:
    kind = node.node.op_type
    parameters = tuple(node.get(name, default) for name, default in _UNARY[kind].items())
    yield (ops.Activation if kind in ("Sigmoid", "Swish") else ops.Elementwise)(
        **node.fields(), function=kind, parameters=parameters
    )


def _affine(function: str, constant: Tensor) -> Affine:
    def read() -> tuple[Array | float, Array | float]:
        values = np.ravel(constant.source.numpy()) if constant.source else np.empty(0)
        return (values, 0.0) if function == "Mul" else (1.0, values if function == "Add" else -values)

    return read


def _binary(node: Node, function: str, left: Tensor, right: Tensor, result: Tensor) -> Operator:
    if function in ("Add", "Mul") and left.source is not None:
        left, right = right, left
    fusable = result.dtype == FLOAT and len(result.shape) > 1 and left.shape == result.shape
    if fusable and function in ("Add", "Sub", "Mul") and _per_channel(right, result):
        return ops.Pointwise(**node.fields(left, output=result), epilogue=Epilogue((_affine(function, right),)))
    if fusable and function == "Add" and left.shape == right.shape:
        return ops.Pointwise(**node.fields(left, right, output=result), epilogue=Epilogue(residual=True))
    return ops.Elementwise(**node.fields(left, right, output=result), function=function)


def _arithmetic(node: Node) -> Iterator[Operator]:
    """An operator with more than two inputs becomes a run of them with two."""
    whole = node.node.op_type in ("Add", "Mul", "Sub") and node.result().dtype in _INTEGERS
    total, *rest = [node.filled(0), node.filled(1)] if whole else node.inputs()
    need(all(each.dtype == node.result().dtype for each in (total, *rest)))
    function = "Add" if node.node.op_type == "Sum" else node.node.op_type
    if not rest:
        yield ops.Pointwise(**node.fields())
    for count, other in enumerate(rest, 1):
        result = node.result() if count == len(rest) else replace(node.result(), name=f"{node.result().name}/{count}")
        yield _binary(node, function, total, other, result)
        total = result


def _resize(node: Node) -> Iterator[Operator]:
    source, result, mode = node.image(), node.output(), node.get("mode", "nearest")
    old = node.node.op_type == "Upsample" or node.opset < 11
    scales = node.setting(1 if old else 2, "scales")
    scales = scales or [new / size for new, size in zip(result.shape, source.shape, strict=True)]
    coordinates = "asymmetric" if old else node.get("coordinate_transformation_mode", "half_pixel")
    rounding = "floor" if old else node.get("nearest_mode", "round_prefer_floor")
    need(mode in ("nearest", "linear") and coordinates in _COORDINATES and rounding in _ROUNDINGS)
    need(len(scales) == 4 and list(scales[:2]) == [1, 1] and not (old and min(scales) < 1) and not node.get("axes"))
    need(not node.get("antialias") and node.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    yield ops.Resize(
        **node.fields(),
        scales=(scales[2], scales[3]),
        coordinates=coordinates,
        rounding=rounding if mode == "nearest" else None,
    )


def _response_norm(node: Node) -> Iterator[Operator]:
    need(node.get("size", 0) > 0)
    given = {name: node.get(name, default) for name, default in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0))}
    yield ops.ResponseNorm(**node.fields(node.image()), size=node.get("size"), **given)


def _softmax(node: Node) -> Iterator[Operator]:
    """Before opset 13 it covers every axis from the one named."""
    first = node.axis(node.get("axis", 1 if node.opset < 13 else -1))
    axes = range(first, len(node.input().shape) if node.opset < 13 else first + 1)
    yield ops.Softmax(**node.fields(), axes=tuple(axes))


def _concat(node: Node) -> Iterator[Operator]:
    yield ops.Concat(
        **node.fields(*map(node.filled, range(len(node.node.inputs)))), axes=(node.axis(node.get("axis", 1)),)
    )


def _slice(node: Node) -> Iterator[Operator]:
    shape, given = node.filled(0).shape, node.integers(1, "starts")
    starts, steps = [0] * len(shape), [1] * len(shape)
    axes, strides = node.integers(3, "axes") or range(len(given)), node.integers(4) or [1] * len(given)
    need(len(axes) == len(given) == len(strides) and min(strides, default=0) > 0)
    for axis, start, step in zip(map(node.axis, axes), given, strides, strict=True):
        starts[axis], steps[axis] = slice(start, None).indices(shape[axis])[0], min(step, shape[axis])
    yield _cut(node, node.result(), starts, steps)


def _cut(node: Node, part: Tensor, starts: Sequence[int], steps: Sequence[int]) -> Operator:
    need(len(part.shape) == len(starts))
    axes = zip(starts, steps, part.shape, node.filled(0).shape, strict=True)
    need(all(start + step * (size - 1) < whole for start, step, size, whole in axes))
    return ops.Slice(**node.fields(node.filled(0), output=part), starts=tuple(starts), steps=tuple(steps))


def _split(node: Node) -> Iterator[Operator]:
    axis, rank = node.axis(node.get("axis", 0)), len(node.filled(0).shape)
    parts = [node.result(position) for position in range(len(node.node.outputs))]
    for part, start in zip(parts, accumulate((part.shape[axis] for part in parts), initial=0), strict=False):
        yield _cut(node, part, [start if each == axis else 0 for each in range(rank)], [1] * rank)


def _pad(node: Node) -> Iterator[Operator]:
    pads = node.integers(1, "pads")
    need(
        len(pads) == 2 * len(node.input().shape) > 0
        and min(pads) >= 0
        and node.get("mode", "constant") == "constant"
        and not node.has(3)
    )
    value = float(np.ravel(node.setting(2, "value") or 0)[0])
    yield ops.Pad(**node.fields(), before=tuple(pads[: len(pads) // 2]), value=value)


def _transpose(node: Node) -> Iterator[Operator]:
    source = node.filled(0)
    order = tuple(node.get("perm") or reversed(range(len(source.shape))))
    need(order and sorted(order) == list(range(len(source.shape))))
    yield ops.Transpose(**node.fields(source), order=order)


def _reshape(node: Node) -> Iterator[Operator]:
    need(node.filled(0).elements == node.result().elements)
    yield ops.Reshape(**node.fields(node.filled(0)))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("Gemm", "MatMul"), _dense),
    **dict.fromkeys(("AveragePool", "MaxPool"), _pool),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), _reduce("mean")),
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax"), _reduce("max")),
    **dict.fromkeys(("LeakyRelu", "Relu"), _relu),
    **dict.fromkeys(("Add", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub", "Sum"), _arithmetic),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(RESHAPES, _reshape),
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Concat": _concat,
    "LRN": _response_norm,
    "Pad": _pad,
    "ReduceSum": _reduce("sum"),
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
    **ATTENTION_RULES,
    **TOKEN_RULES,
    "Transpose": _transpose,
}
