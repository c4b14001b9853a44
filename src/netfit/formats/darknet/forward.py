"""Each feed-forward layer's inference pass as ONNX nodes (`forward_<kind>_layer` in <kind>_layer.c)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from netfit.formats.darknet import heads
from netfit.formats.darknet import network as ops
from netfit.formats.darknet.activations import SUM_EPSILON, activate
from netfit.formats.darknet.nodes import Nodes
from netfit.formats.darknet.shapes import Dims, gate_dims
from netfit.formats.darknet.weights import EPSILON
from netfit.formats.onnx.builder import computed
from netfit.formats.onnx.weights import Array

_LEAST_SHORTCUT_WEIGHT = 0.001
"""network.c `lrelu`."""


def _normalize(op: Nodes, x: ir.Value, weights: Mapping[str, ir.Value]) -> ir.Value:
    return op(
        "BatchNormalization", x, *(weights[key] for key in ("scale", "bias", "mean", "variance")), epsilon=EPSILON
    )


def _slide(op: Nodes, kind: str, *inputs: Any, size: int, stride: tuple[int, int], **attributes: Any) -> ir.Value:
    return op(kind, *inputs, kernel_shape=[size, size], strides=list(stride), **attributes)


def _convolutional(op: Nodes, conv: ops.Conv) -> ir.Value:
    given = op.sized.input
    op.refuse_if(conv.xnor or conv.binary, "it is binarised (xnor or binary)")
    op.refuse_if(conv.coordconv, "Darknet's CPU and GPU builds disagree on coordconv")
    op.refuse_if(bool(given.c % conv.groups or conv.filters % conv.groups), "groups does not divide its channels")
    op.refuse_if(conv.dilation > 1 and 2 * conv.padding != conv.size - 1, "dilation needs an odd size and pad=1")
    op.refuse_if(min(given.h, given.w) + 2 * conv.padding < conv.size, "its kernel is larger than its input")
    # Fusing folds the owner's batch norm into the weights that are shared.
    weights = op.weights(conv.share)
    x = _slide(
        op,
        "Conv",
        op.input,
        weights["weights"],
        None if "scale" in weights else weights["bias"],
        size=conv.size,
        stride=(1, 1) if conv.antialiasing else conv.stride,
        pads=[conv.padding * conv.dilation] * 4,
        dilations=[conv.dilation] * 2,
        group=conv.groups,
    )
    return _blur(op, activate(op, _normalize(op, x, weights) if "scale" in weights else x, conv.activation))


def _blur(op: Nodes, x: ir.Value) -> ir.Value:
    for blur, given, _ in op.sized.parts:
        assert isinstance(blur, ops.Conv)
        op.refuse_if(min(given.h, given.w) + 2 * blur.padding < blur.size, "its blur is larger than its output")
        taps = np.array([1, 2, 1] if blur.size == 3 else [2, 2]) / 4
        shape = (given.c, 1, blur.size, blur.size)
        kernel = computed(shape, partial(np.broadcast_to, np.outer(taps, taps), shape))
        x = _slide(op, "Conv", x, kernel, size=blur.size, stride=blur.stride, pads=[blur.padding] * 4, group=given.c)
    return x


def _connected(op: Nodes, connected: ops.Connected) -> ir.Value:
    weights = op.weights()
    bias = None if connected.batch_normalize else weights["bias"]
    x = op.reshape(op("Gemm", op("Flatten", op.input), weights["weights"], bias, transB=1), op.sized.output.shape)
    return activate(op, _normalize(op, x, weights) if connected.batch_normalize else x, connected.activation)


def _local(op: Nodes, local: ops.Local) -> ir.Value:
    """A convolution copies out each position's patch, which then meets that position's own weights."""
    given, output, weights, taps = op.sized.input, op.sized.output, op.weights(), local.size**2
    op.refuse_if(local.pad != 0 and (local.pad, local.size) != (1, 3), "Darknet pads it rightly only at size=3, pad=1")
    op.refuse_if(not local.pad and min(given.h, given.w) < local.size, "its kernel is larger than its input")
    copier = computed((given.c * taps, 1, local.size, local.size), lambda: np.tile(np.eye(taps), (given.c, 1)))
    stride = (local.stride, local.stride)
    patches = _slide(op, "Conv", op.input, copier, size=local.size, stride=stride, pads=[local.pad] * 4, group=given.c)
    patches = op("Transpose", op.reshape(patches, (given.c * taps, output.h * output.w)), perm=[2, 1, 0])
    x = op("Transpose", op("MatMul", weights["weights"], patches), perm=[2, 1, 0])
    return activate(op, op("Add", op.reshape(x, output.shape), weights["bias"]), local.activation)


def _pool(op: Nodes, pool: ops.Pool) -> ir.Value:
    given = op.sized.input
    op.refuse_if(pool.zero_nonmax, "Darknet's CPU and GPU builds disagree on maxpool_zero_nonmax")
    if pool.depth_channels:
        op.refuse_if(bool(given.c % pool.depth_channels or pool.antialiasing), "out_channels must divide its channels")
        stacked = op.reshape(op.input, (given.c // pool.depth_channels, *op.sized.output.shape))
        return op("ReduceMax", stacked, axes=[1], keepdims=0)
    before, after = pool.padding // 2, pool.padding - pool.padding // 2
    op.refuse_if(after >= pool.size, "some of its windows lie wholly in the padding")
    op.refuse_if(min(given.h, given.w) + pool.padding < pool.size, "its window is larger than its input")
    kind = "MaxPool" if op.sized.layer.kind == "maxpool" else "AveragePool"
    stride = (1, 1) if pool.antialiasing else pool.stride
    return _blur(op, _slide(op, kind, op.input, size=pool.size, stride=stride, pads=[before, before, after, after]))


def _source(op: Nodes, index: int, needed: int | None = None) -> tuple[ir.Value, Dims]:
    """An earlier layer's buffer, of which `needed` values are read. A blur overwrites only the start of it."""
    sized = op.whole.shapes.layers[index]
    mixed = sized.passed != sized.output and (needed is None or needed > sized.passed.size)
    op.refuse_if(mixed, f"it reads layer {index}, where Darknet mixes blurred and unblurred values")
    op.refuse_if(sized.layer.kind == "region", f"it reads layer {index}, which Darknet has reordered")
    return op.whole.outputs[index], sized.passed


def _route(op: Nodes, route: ops.Route) -> ir.Value:
    parts = []
    for index in route.sources:
        value, dims = _source(op, index)
        if not op.sized.output.c:
            value = op("Flatten", value)
        length = dims.c if op.sized.output.c else dims.size
        op.refuse_if(length % route.groups != 0, f"groups does not divide the channels of layer {index}")
        part = length // route.groups
        parts.append(op.slice(value, route.group_id * part, (route.group_id + 1) * part) if route.groups > 1 else value)
    return op.join(parts)


def _shortcut(op: Nodes, shortcut: ops.Shortcut) -> ir.Value:
    """blas.c `shortcut_multilayer_cpu`."""
    terms = [op.input, *(_leading(op, *_source(op, index, op.sized.output.size)) for index in shortcut.sources)]
    if shortcut.weights != "none":
        stored = op.whole.tensors(op.sized)["weights"]
        for row, term in enumerate(terms):
            factor = computed((stored.dims[1], 1, 1), partial(_shortcut_factor, shortcut.normalization, row), stored)
            terms[row] = op("Mul", term, factor)
    return activate(op, reduce(partial(op, "Add"), terms), shortcut.activation)


def _shortcut_factor(normalization: str, row: int, weights: Array) -> Array:
    """network.c `fuse_conv_batchnorm`."""
    if normalization == "relu":
        weights = np.maximum(weights, _LEAST_SHORTCUT_WEIGHT)
    elif normalization == "softmax":
        weights = np.exp(weights - weights.max(axis=0))
    return np.asarray(weights[row] / (1 if normalization == "none" else weights.sum(axis=0) + SUM_EPSILON))


def _leading(op: Nodes, value: ir.Value, dims: Dims) -> ir.Value:
    """A source cut short or filled with zeros to this layer's shape, in memory order."""
    output = op.sized.output
    aligned = (dims.h, dims.w) == (output.h, output.w)
    has, wants = (dims.c, output.c) if aligned else (dims.size, output.size)
    value = value if aligned else op("Flatten", value)
    if has > wants:
        value = op.slice(value, 0, wants)
    elif has < wants:
        value = op("Pad", value, [0, 0, 0, 0, 0, wants - has, 0, 0] if aligned else [0, 0, 0, wants - has])
    return value if aligned else op.reshape(value, output.shape)


def _gate(op: Nodes, gate: ops.Gate) -> ir.Value:
    value, dims = _source(op, gate.source)
    op.refuse_if(op.sized.input != gate_dims(op.sized.layer.kind, gate, dims), "its two inputs do not match")
    return activate(op, op("Mul", value, op.input), gate.activation)


def _upsample(op: Nodes, upsample: ops.Upsample) -> ir.Value:
    stride, scale = abs(upsample.stride), float(upsample.scale)
    if upsample.stride > 0:
        scales = [1.0, 1.0, float(stride), float(stride)]
        x = op("Resize", op.input, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    else:
        _need_whole_blocks(op, op.sized.input, stride)
        x, scale = _slide(op, "AveragePool", op.input, size=stride, stride=(stride, stride)), scale * stride**2
    return x if scale == 1 else op("Mul", x, scale)


def _need_whole_blocks(op: Nodes, dims: Dims, stride: int) -> None:
    op.refuse_if(bool(dims.h % stride or dims.w % stride), f"its stride does not divide its {dims} input")


def _reorg(op: Nodes, reorg: ops.Reorg) -> ir.Value:
    """blas.c `reorg_cpu`. [reorg] forwards and [reorg3d] in reverse give it the wrong shape, which networks learn."""
    given, output, stride = op.sized.input, op.sized.output, reorg.stride
    proper = reorg.reverse == (op.sized.layer.kind == "reorg")
    deep = given if op.sized.layer.kind == "reorg" else output
    op.refuse_if(bool(deep.c % stride**2) or given.size != output.size, f"its stride does not divide its {given} input")
    if proper:
        return op("DepthToSpace" if reorg.reverse else "SpaceToDepth", op.input, blocksize=stride)
    seen = output.shape if reorg.reverse else (given.c // stride**2, given.h * stride, given.w * stride)
    moved = op("DepthToSpace" if reorg.reverse else "SpaceToDepth", op.reshape(op.input, seen), blocksize=stride)
    return op.reshape(moved, output.shape)


def _crop(op: Nodes, crop: ops.Crop) -> ir.Value:
    top, left = (op.sized.input.h - crop.height) // 2, (op.sized.input.w - crop.width) // 2
    op.refuse_if(min(top, left) < 0, "it is larger than its input")
    x = op("Slice", op.input, [top, left], [top + crop.height, left + crop.width], [2, 3])
    return x if crop.noadjust else op("Sub", op("Mul", x, 2.0), 1.0)


def _softmax(op: Nodes, softmax: ops.Softmax) -> ir.Value:
    given = op.sized.input
    op.refuse_if(softmax.tree, "it follows a tree of classes")
    op.refuse_if(softmax.spatial and given.h * given.w > 1, "Darknet's CPU and GPU builds disagree on spatial")
    op.refuse_if(given.size % softmax.groups != 0, "groups does not divide its input")
    op.refuse_if(softmax.temperature <= 0, "its temperature is not above 0")
    x = op("Flatten", op.input) if softmax.groups == 1 else op.reshape(op.input, (softmax.groups, -1))
    x = op("Softmax", x if softmax.temperature == 1 else op("Div", x, float(softmax.temperature)), axis=-1)
    return x if softmax.groups == 1 else op("Flatten", x)


def _normalization(op: Nodes, lrn: ops.Normalization) -> ir.Value:
    """Not ONNX's LRN: Darknet's running sum never takes in channel size/2, yet later takes it out."""
    channels = op.sized.input.c
    op.refuse_if(lrn.size // 2 > channels, "its window is larger than its channels")

    def windows() -> Array:
        source = np.arange(channels)
        offset = source - source[:, None]
        inside = (-((lrn.size - 1) // 2) <= offset) & (offset <= lrn.size // 2)
        return np.asarray(lrn.alpha * (inside.astype(float) - (source == lrn.size // 2)))

    sums = op("Conv", op("Mul", op.input, op.input), computed((channels, channels, 1, 1), windows))
    return op("Mul", op.input, op("Pow", op("Add", sums, float(lrn.kappa)), -float(lrn.beta)))


def _implicit(op: Nodes, _: ops.Implicit) -> ir.Value:
    batch = op.slice(op("Shape", op.whole.image), 0, 1, axis=0)
    return op("Expand", op.weights()["weights"], op("Concat", batch, [1, 1, 1], axis=0))


FORWARD: dict[str, Callable[[Nodes, Any], ir.Value]] = {
    "convolutional": _convolutional,
    "connected": _connected,
    "local": _local,
    "route": _route,
    "shortcut": _shortcut,
    "upsample": _upsample,
    "crop": _crop,
    "softmax": _softmax,
    "normalization": _normalization,
    "implicit": _implicit,
    "region": heads.region,
    "detection": heads.detection,
    "avgpool": lambda op, _: op("GlobalAveragePool", op.input),
    "batchnorm": lambda op, _: _normalize(op, op.input, op.weights()),
    "activation": lambda op, plain: activate(op, op.input, plain.activation),
    **dict.fromkeys(("dropout", "empty"), lambda op, _: op.input),
    **dict.fromkeys(("maxpool", "local_avgpool"), _pool),
    **dict.fromkeys(("sam", "scale_channels"), _gate),
    **dict.fromkeys(("reorg", "reorg3d"), _reorg),
    **dict.fromkeys(("yolo", "gaussian_yolo"), heads.yolo),
}
