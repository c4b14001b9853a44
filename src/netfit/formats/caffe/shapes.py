"""What each stock type of layer makes of its bottoms. Rules follow LayerSetUp and Reshape in `x_layer.cpp`."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from math import prod
from typing import NamedTuple, TypeAlias

from netfit import limits
from netfit.formats.caffe import geometry
from netfit.formats.caffe.geometry import axis_of
from netfit.formats.caffe.network import LayerSpec
from netfit.shapes import Shape
from netfit.units import format_names, format_shape

Shapes: TypeAlias = tuple[Shape, ...]

_ANY = limits.DIMENSION


class LayerShapes(NamedTuple):
    tops: Shapes
    params: Shapes = ()
    flops: int = 0
    """Of its matrix products, for the whole batch."""


class Rule(NamedTuple):
    apply: Callable[[LayerSpec, Shapes], LayerShapes]
    least_bottoms: int = 1
    most_bottoms: int = 1
    spare_tops: int = 0
    """How many of its last tops a layer may leave out."""


def same_shape(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    return LayerShapes(bottoms[:1])


def require(layer: LayerSpec, bottoms: Shapes, holds: bool, wanted: str) -> None:
    if not holds:
        shapes = format_names(map(format_shape, bottoms))
        raise layer.error(f"needs {wanted}, but gets {shapes}; check the layer and the input size")


def image_of(layer: LayerSpec, bottoms: Shapes) -> Shape:
    require(layer, bottoms, len(bottoms[0]) == 4, "a bottom with four axes")
    return bottoms[0]


def positive(layer: LayerSpec, block: str, field: str, default: int = 0) -> int:
    value: int = layer.block(block).get(field, default)
    if value < 1:
        raise layer.error(f"needs a {field} of at least 1 in its {block}")
    return value


def with_bias(layer: LayerSpec, block: str, weights: Shape, outputs: int) -> Shapes:
    return (weights, (outputs,)) if layer.block(block).get("bias_term", True) else (weights,)


def convolved(sides: Shape, window: geometry.Window) -> Shape:
    spans = (side + 2 * pad - extent for side, pad, extent in zip(sides, window.pad, window.extent, strict=True))
    # C++ division rounds towards zero, so a window slightly too large still gives one output.
    return tuple(int(span / stride) + 1 for span, stride in zip(spans, window.stride, strict=True))


def convolution(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    shape = bottoms[0]
    require(layer, bottoms, len(set(bottoms)) == 1, "bottoms of one shape")
    outputs = positive(layer, "convolution_param", "num_output")
    group = positive(layer, "convolution_param", "group", 1)
    axis, window = geometry.convolution_window(layer, shape)
    channels, sides = shape[axis], shape[axis + 1 :]
    if channels % group or outputs % group:
        raise layer.error(f"cannot divide {channels} channels and {outputs} outputs into {group} groups; change group")
    if layer.kind == "Deconvolution":
        steps = zip(sides, window.stride, window.extent, window.pad, strict=True)
        made = tuple(stride * (side - 1) + extent - 2 * pad for side, stride, extent, pad in steps)
        weights, places = (channels, outputs // group, *window.kernel), prod(sides)
    else:
        made = convolved(sides, window)
        weights, places = (outputs, channels // group, *window.kernel), prod(made)
    flops = 2 * prod(weights) * places * prod(shape[:axis]) * len(bottoms)
    tops = ((*shape[:axis], outputs, *made),) * len(bottoms)
    return LayerShapes(tops, with_bias(layer, "convolution_param", weights, outputs), flops)


def _im2col(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    shape = bottoms[0]
    axis, window = geometry.convolution_window(layer, shape)
    return LayerShapes(((*shape[:axis], shape[axis] * prod(window.kernel), *convolved(shape[axis + 1 :], window)),))


def _pooling(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    shape = image_of(layer, bottoms)
    top = (*shape[:2], *geometry.pooled_size(layer, shape[2:], geometry.pooling_window(layer, shape)))
    return LayerShapes((top, top) if layer.block("pooling_param").get("pool", "MAX") == "MAX" else (top,))


def _spp(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    shape = image_of(layer, bottoms)
    levels = [geometry.pooled_size(layer, shape[2:], window) for window in geometry.pyramid_windows(layer, shape)]
    return LayerShapes(((*shape[:2], 1, 1) if len(levels) == 1 else (shape[0], shape[1] * sum(map(prod, levels))),))


def _lrn(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    if layer.block("lrn_param").get("local_size", 5) % 2 == 0:
        raise layer.error("needs an odd local_size")
    return LayerShapes((image_of(layer, bottoms),))


def _mvn(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    require(layer, bottoms, len(bottoms[0]) <= 4, "a bottom with at most four axes")
    return LayerShapes(((*bottoms[0], 1, 1, 1, 1)[:4],))


def _inner_product(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    shape, block = bottoms[0], layer.block("inner_product_param")
    outputs, axis = positive(layer, "inner_product_param", "num_output"), axis_of(layer, shape, block.get("axis", 1))
    weights = (prod(shape[axis:]), outputs) if block.get("transpose") else (outputs, prod(shape[axis:]))
    params = with_bias(layer, "inner_product_param", weights, outputs)
    return LayerShapes(((*shape[:axis], outputs),), params, 2 * prod(shape) * outputs)


def _embed(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    words, outputs = positive(layer, "embed_param", "input_dim"), positive(layer, "embed_param", "num_output")
    return LayerShapes(((*bottoms[0], outputs),), with_bias(layer, "embed_param", (words, outputs), outputs))


def _batch_norm(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    require(layer, bottoms, len(bottoms[0]) > 1, "a bottom with channels")
    return LayerShapes(bottoms, (bottoms[0][1:2], bottoms[0][1:2], (1,)))


def _prelu(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    require(layer, bottoms, len(bottoms[0]) > 1, "a bottom with channels")
    return LayerShapes(bottoms, (() if layer.block("prelu_param").get("channel_shared") else bottoms[0][1:2],))


def _scale_or_bias(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    start, end = geometry.broadcast_span(layer, bottoms)
    count = (len(bottoms) == 1) + (layer.kind == "Scale" and layer.block("scale_param").get("bias_term", False))
    return LayerShapes(bottoms[:1], (bottoms[0][start:end],) * count)


def _softmax(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    geometry.class_axis(layer, bottoms[0])
    return LayerShapes(bottoms)


def _eltwise(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    require(layer, bottoms, len(set(bottoms)) == 1, "bottoms of one shape")
    block = layer.block("eltwise_param")
    if "coeff" in block and (len(block.all("coeff")) != len(bottoms) or block.get("operation") == "PROD"):
        raise layer.error("takes coeff only for a SUM, and then one for each bottom")
    return LayerShapes(bottoms[:1])


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _concat(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    axis = geometry.joining_axis(layer, bottoms[0])
    alike = len({(len(shape), _resized(shape, axis, 0)) for shape in bottoms}) == 1
    require(layer, bottoms, alike, f"bottoms that differ only on axis {axis}")
    return LayerShapes((_resized(bottoms[0], axis, sum(shape[axis] for shape in bottoms)),))


def _slice(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    axis, parts = geometry.joining_axis(layer, bottoms[0]), max(len(layer.tops), 1)
    size, points = bottoms[0][axis], layer.block("slice_param").all("slice_point")
    sizes = [end - start for start, end in pairwise([0, *points, size])] if points else [size // parts] * parts
    require(layer, bottoms, sum(sizes) == size and min(sizes) > 0, f"axis {axis} to divide among its tops")
    return LayerShapes(tuple(_resized(bottoms[0], axis, part) for part in sizes))


def _tile(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    axis = axis_of(layer, bottoms[0], layer.block("tile_param").get("axis", 1))
    return LayerShapes((_resized(bottoms[0], axis, bottoms[0][axis] * positive(layer, "tile_param", "tiles")),))


def _crop(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    shape, like = bottoms
    axis, offsets = geometry.crop_offsets(layer, shape)
    inside = all(start + size <= whole for start, size, whole in zip(offsets, like[axis:], shape[axis:], strict=False))
    require(layer, bottoms, inside and len(like) >= len(shape), "a second bottom that fits in the first at the offset")
    return LayerShapes((shape[:axis] + like[axis : len(shape)],))


def _flatten(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    shape, block = bottoms[0], layer.block("flatten_param")
    start, end = axis_of(layer, shape, block.get("axis", 1)), axis_of(layer, shape, block.get("end_axis", -1)) + 1
    require(layer, bottoms, start <= end, "an end_axis that is not before its axis")
    return LayerShapes(((*shape[:start], prod(shape[start:end]), *shape[end:]),))


def _reshape(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    shape, block = bottoms[0], layer.block("reshape_param")
    start, count, dims = block.get("axis", 0), block.get("num_axes", -1), block.child("shape").all("dim")
    start += len(shape) + 1 if start < 0 else 0
    end = len(shape) if count == -1 else start + count
    sound = 0 <= start <= end <= len(shape) and 0 not in dims[len(shape) - start :] and len(dims) <= limits.RANK
    require(layer, bottoms, sound and [dim for dim in dims if dim < 0] in ([], [-1]), "valid axes and at most one -1")
    sizes = [*shape[:start], *(dim or shape[start + index] for index, dim in enumerate(dims)), *shape[end:]]
    if -1 in sizes:
        sizes[sizes.index(-1)] = prod(shape) // -prod(sizes)
    require(layer, bottoms, prod(sizes) == prod(shape), f"a bottom that can be reshaped to {format_shape(dims)}")
    return LayerShapes((tuple(sizes),))


def _reduction(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    return LayerShapes((bottoms[0][: axis_of(layer, bottoms[0], layer.block("reduction_param").get("axis", 0))],))


def _argmax(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    shape, block = bottoms[0], layer.block("argmax_param")
    best = positive(layer, "argmax_param", "top_k", 1)
    axis = axis_of(layer, shape, block.get("axis", 0))
    require(layer, bottoms, best <= (shape[axis] if "axis" in block else prod(shape[1:])), f"at least {best} values")
    if "axis" in block:
        return LayerShapes((_resized(shape, axis, best),))
    return LayerShapes(((shape[0], 2 if block.get("out_max_val") else 1, best, *(1 for _ in shape[3:])),))


def _batch_reindex(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    require(layer, bottoms, len(bottoms[1]) == 1 and bool(bottoms[0]), "a batch and a list of indices")
    return LayerShapes((bottoms[1] + bottoms[0][1:],))


def _filter(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    """The tops are as large as they can be: every item passes."""
    require(layer, bottoms, {shape[:1] for shape in bottoms} == {(prod(bottoms[-1]),)}, "one selector for each item")
    return LayerShapes(bottoms[:-1])


def _parameter(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    shape = tuple(layer.block("parameter_param").child("shape").all("dim"))
    return LayerShapes((shape,), (shape,))


def _loss(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    scores, targets = bottoms[:2]
    require(layer, bottoms, bool(scores) and scores[:1] == targets[:1], "bottoms with the same batch")
    if layer.kind in ("EuclideanLoss", "SigmoidCrossEntropyLoss", "ContrastiveLoss"):
        require(layer, bottoms, prod(scores) == prod(targets), "two bottoms of the same size")
    return LayerShapes(((),))


def _classification(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    scores, labels = bottoms[:2]
    classes = scores[geometry.class_axis(layer, scores)]
    require(layer, bottoms, prod(scores) == classes * prod(labels), "one label for each prediction")
    return LayerShapes(((), (classes,) if layer.kind == "Accuracy" else scores))


def _recurrent(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    hidden = positive(layer, "recurrent_param", "num_output")
    states = 2 if layer.kind == "LSTM" else 1
    exposed = states if layer.block("recurrent_param").get("expose_hidden") else 0
    inputs, statics = bottoms[0], bottoms[2 : len(bottoms) - exposed]
    require(layer, bottoms, len(inputs) > 2 and bottoms[1] == inputs[:2], "TxNx... inputs and TxN indicators")
    state = (1, inputs[1], hidden)
    sound = len(bottoms) - exposed in (2, 3) and all(len(each) > 1 and each[0] == inputs[1] for each in statics)
    sound = sound and all(each == state for each in bottoms[len(bottoms) - exposed :])
    require(layer, bottoms, sound, "at most one static input for each stream, then any exposed states")
    gates = 4 * hidden if layer.kind == "LSTM" else hidden
    stepped = [(gates, hidden)] if layer.kind == "LSTM" else [(hidden, hidden), (hidden, hidden), (hidden,)]
    params = ((gates, prod(inputs[2:])), (gates,), *((gates, prod(each[1:])) for each in statics), *stepped)
    products = prod(inputs[:2]) * sum(map(prod, [params[0], *stepped[:2]])) + gates * sum(map(prod, statics))
    return LayerShapes(((*inputs[:2], hidden), *[state] * exposed), params, 2 * products)


def _lstm_unit(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    cell = bottoms[0]
    sound = len(cell) == 3 and bottoms[1:] == ((*cell[:2], 4 * cell[2]), cell[:2])
    require(layer, bottoms, sound, "a 1xNxD cell, 1xNx4D gates and 1xN indicators")
    return LayerShapes((cell, cell))


_ELEMENTWISE = ("AbsVal", "BNLL", "Clip", "Dropout", "ELU", "Exp", "Log", "Power", "ReLU", "Sigmoid", "Swish", "TanH")
_PLAIN_LOSSES = ("EuclideanLoss", "HingeLoss", "MultinomialLogisticLoss", "SigmoidCrossEntropyLoss")

RULES: dict[str, Rule] = dict.fromkeys((*_ELEMENTWISE, "Threshold"), Rule(same_shape)) | {
    **dict.fromkeys(_PLAIN_LOSSES, Rule(_loss, 2, 2, spare_tops=1)),
    "Accuracy": Rule(_classification, 2, 2, spare_tops=1),
    "ArgMax": Rule(_argmax),
    "BatchNorm": Rule(_batch_norm),
    "BatchReindex": Rule(_batch_reindex, 2, 2),
    "Bias": Rule(_scale_or_bias, 1, 2),
    "Concat": Rule(_concat, 1, _ANY),
    "ContrastiveLoss": Rule(_loss, 3, 3, spare_tops=1),
    "Convolution": Rule(convolution, 1, _ANY),
    "Crop": Rule(_crop, 2, 2),
    "Deconvolution": Rule(convolution, 1, _ANY),
    "Eltwise": Rule(_eltwise, 2, _ANY),
    "Embed": Rule(_embed),
    "Filter": Rule(_filter, 2, _ANY),
    "Flatten": Rule(_flatten),
    "HDF5Output": Rule(lambda layer, bottoms: LayerShapes(()), 2, 2),
    "Im2col": Rule(_im2col),
    "InfogainLoss": Rule(_classification, 2, 3, spare_tops=2),
    "InnerProduct": Rule(_inner_product),
    "LRN": Rule(_lrn),
    "LSTM": Rule(_recurrent, 2, 5),
    "LSTMUnit": Rule(_lstm_unit, 3, 3),
    "MVN": Rule(_mvn),
    "Parameter": Rule(_parameter, 0, 0),
    "Pooling": Rule(_pooling, spare_tops=1),
    "PReLU": Rule(_prelu),
    "Reduction": Rule(_reduction),
    "Reshape": Rule(_reshape),
    "RNN": Rule(_recurrent, 2, 4),
    "Scale": Rule(_scale_or_bias, 1, 2),
    "Silence": Rule(lambda layer, bottoms: LayerShapes(()), 1, _ANY),
    "Slice": Rule(_slice),
    "Softmax": Rule(_softmax),
    "SoftmaxWithLoss": Rule(_classification, 2, 2, spare_tops=2),
    "Split": Rule(lambda layer, bottoms: LayerShapes(bottoms * max(len(layer.tops), 1))),
    "SPP": Rule(_spp),
    "Tile": Rule(_tile),
}
