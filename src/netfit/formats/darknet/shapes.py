"""The size of every layer at one input size (the `make_*_layer` and `resize_*_layer` functions)."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from netfit import limits
from netfit.errors import FileError, SettingError, located
from netfit.formats.darknet import network as ops
from netfit.formats.darknet.network import Connected, Conv, Layer, Network
from netfit.shapes import InputSpec, Shape
from netfit.units import format_names, format_shape

_MOST_HEADS = 8


class Dims(NamedTuple):
    """One sample's tensor. As in Darknet, one that is not an image has no channels, height or width."""

    c: int
    h: int
    w: int
    size: int

    @property
    def shape(self) -> Shape:
        return (self.c, self.h, self.w) if self.c else (self.size,)

    def __str__(self) -> str:
        return format_shape(self.shape)


def image(c: int, h: int, w: int) -> Dims:
    return Dims(c, h, w, c * h * w)


def flat(size: int) -> Dims:
    return Dims(0, 0, 0, size)


class Sublayer(NamedTuple):
    """A convolution or a connected layer inside another layer."""

    op: Conv | Connected
    input: Dims
    output: Dims


class SizedLayer(NamedTuple):
    layer: Layer
    input: Dims
    output: Dims
    """Its own buffer, which routes and shortcuts read."""
    passed: Dims
    """What the next layer receives: the blurred output where there is one."""
    parts: tuple[Sublayer, ...] = ()
    """The last one holds the output of an rnn or a crnn."""
    certain: bool = True
    """False if its sizes depend on a layer of unknown kind; they are then the least that they can be."""


@dataclass(eq=False)
class NetworkShapes:
    network: Network
    input: Dims
    before: NetworkShapes | None
    """What it was resized from, if it was."""
    layers: list[SizedLayer] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)
    """What Darknet would crash on: the first such layer of each kind, and the first few heads, as each needs a fix."""

    def fault(self, layer: Layer, problem: str) -> None:
        alone = isinstance(layer.op, ops.Head) and len(self.faults) < _MOST_HEADS
        self.faults.setdefault(layer.name if alone else layer.kind, str(self.network.error(layer, problem)))


def input_dims(network: Network, spec: InputSpec | None) -> Dims:
    """The input that `spec` asks for; the cfg supplies what it leaves out."""
    net = network.net
    if spec is None:
        if net.channels and net.height and net.width:
            return image(net.channels, net.height, net.width)
        if net.inputs:
            return flat(net.inputs)
        problem = "[net] lacks width, height or channels; add them, or pass an input such as --input 3x416x416"
        raise SettingError(located(network.source.name, problem))
    shape = spec if isinstance(spec, tuple) else next(iter(spec.values()))[1:] if len(spec) == 1 else ()
    if len(shape) == 3 or (len(shape) == 2 and net.channels):
        return image(*(net.channels, *shape)[-3:])
    if len(shape) == 1:
        return image(net.channels, shape[0], shape[0]) if net.channels else flat(shape[0])
    raise SettingError(f"input: {network.source.name} takes one input; give it as CxHxW, such as 3x416x416")


@functools.lru_cache(maxsize=8)
def infer_shapes(network: Network, first: Dims, before: NetworkShapes | None = None) -> NetworkShapes:
    """Every layer's sizes for the input `first`, as parsed or, given `before`, as `resize_network` leaves them."""
    shapes = NetworkShapes(network, first, before)
    dims = first
    for layer in network.layers:
        certain = layer.op is not None and all(shapes.layers[index].certain for index in layer.inputs)
        sized = _sized(shapes, layer, dims) if certain else _least(shapes, layer, dims)
        shapes.layers.append(sized)
        dims = sized.passed
    return shapes


def _least(shapes: NetworkShapes, layer: Layer, dims: Dims) -> SizedLayer:
    """An unknown layer may leave as little as one value. After it, only the channels that the cfg states are sure."""
    op, given = layer.op, max(dims.c, 1)
    if isinstance(op, Conv):
        given, channels = max(given, op.groups), op.filters
    elif isinstance(op, Connected):
        channels = op.outputs
    elif isinstance(op, ops.Route):
        channels = sum(shapes.layers[index].output.c for index in op.sources) // op.groups
    elif isinstance(op, ops.Pool):
        channels = op.depth_channels or given
    else:
        channels = given if isinstance(op, ops.Shortcut | ops.Upsample | ops.SimpleOp) else 1
    output = image(min(max(channels, 1), limits.DIMENSION), 1, 1)
    return SizedLayer(layer, image(given, 1, 1), output, output, certain=False)


def _sized(shapes: NetworkShapes, layer: Layer, dims: Dims) -> SizedLayer:
    rule = _RULES.get(layer.kind)
    if not dims.c and layer.kind in _NEED_IMAGE:
        raise _not_an_image(shapes, layer)
    result = rule(shapes, layer, layer.op, dims) if rule else dims
    sized = result if isinstance(result, SizedLayer) else SizedLayer(layer, dims, result, result)
    c, h, w, size = sized.passed
    if size < 1 or h < 0 or w < 0:
        raise shapes.network.error(layer, f"leaves nothing of its {dims} input; use a larger input")
    if max(c, h, w) > limits.DIMENSION or size > limits.SIZE_BYTES:
        raise shapes.network.error(layer, f"gives {sized.passed}, past the limit on sizes; use a smaller input")
    return sized


def _not_an_image(shapes: NetworkShapes, layer: Layer) -> FileError:
    previous = shapes.layers[-1].layer if shapes.layers else None
    if previous and isinstance(previous.op, ops.Route):
        joined = (f"{index} ({shapes.layers[index].output})" for index in previous.op.sources)
        step = stride_of(shapes.network)
        advice = (
            f"make the width and height multiples of {step}, the network's stride: {nearest_sides(shapes.input, step)}"
            if shapes.input.h % step or shapes.input.w % step
            else "check its layers= line"
        )
        return shapes.network.error(previous, f"cannot join layers {format_names(joined)}; {advice}")
    giver = f"[{previous.kind}] before it" if previous else "[net], without width, height and channels,"
    return shapes.network.error(layer, f"needs an image, and the {giver} gives none")


@functools.lru_cache(maxsize=1)
def nearest_sides(first: Dims, stride: int) -> str:
    """The nearest size on the stride, as a cfg says it."""
    width, height = (max(round(side / stride), 1) * stride for side in (first.w, first.h))
    return f"width={width} and height={height}"


def stride_of(network: Network) -> int:
    """How many input pixels one cell of the coarsest layer spans."""
    strides: list[float] = []
    for layer in network.layers:
        op, stride = layer.op, strides[-1] if strides else 1.0
        if isinstance(op, Conv) or (isinstance(op, ops.Pool) and not op.depth_channels):
            stride *= max(op.stride)
        elif isinstance(op, ops.Deconv):
            stride /= max(op.conv.stride)
        elif isinstance(op, ops.Upsample):
            stride *= 1 / op.stride if op.stride > 0 else -op.stride
        elif isinstance(op, ops.Reorg):
            stride *= 1 / op.stride if op.reverse else op.stride
        elif isinstance(op, ops.Route | ops.Gate):
            stride = strides[op.sources[0] if isinstance(op, ops.Route) else op.source]
        strides.append(min(stride, limits.DIMENSION))
    return max(round(max(strides)), 1)


def _side(span: int, stride: int) -> int:
    """C's division, which rounds towards zero."""
    return (span // stride if span >= 0 else -(-span // stride)) + 1


def _convolved(conv: Conv, dims: Dims) -> Dims:
    down, across = (1, 1) if conv.antialiasing else conv.stride
    extra = 2 * conv.padding - conv.size
    return image(conv.filters, _side(dims.h + extra, down), _side(dims.w + extra, across))


def _blurred(shapes: NetworkShapes, layer: Layer, op: Conv | ops.Pool, dims: Dims, output: Dims) -> SizedLayer:
    if not op.antialiasing:
        return SizedLayer(layer, dims, output, output)
    if shapes.before:
        shapes.fault(layer, "has antialiasing, which Darknet does not resize, so later layers grow; set random=0")
        return SizedLayer(layer, dims, output, output, shapes.before.layers[layer.position].parts)
    size, padding = (2, 0) if op.antialiasing == 2 else (3, 1)
    blur = Conv(output.c, size, op.stride, padding, groups=output.c)
    passed = _convolved(blur, output)
    return SizedLayer(layer, dims, output, passed, (Sublayer(blur, output, passed),))


def _convolutional(shapes: NetworkShapes, layer: Layer, op: Conv, dims: Dims) -> SizedLayer:
    if op.groups > dims.c:
        raise shapes.network.error(layer, f"has groups={op.groups} and only {dims.c} channels; give fewer groups")
    if op.share is not None:
        owner = shapes.layers[op.share]
        theirs = owner.layer.op
        kernel = (theirs.filters, theirs.size, theirs.groups, owner.input.c) if isinstance(theirs, Conv) else None
        if kernel != (op.filters, op.size, op.groups, dims.c):
            raise shapes.network.error(layer, f"has other weights than layer {op.share}; check its share_index")
    return _blurred(shapes, layer, op, dims, _convolved(op, dims))


def _deconvolutional(shapes: NetworkShapes, layer: Layer, op: ops.Deconv, dims: Dims) -> Dims:
    filters, size, (down, across), padding, *_ = op.conv
    return image(filters, (dims.h - 1) * down + size - 2 * padding, (dims.w - 1) * across + size - 2 * padding)


def _pool(shapes: NetworkShapes, layer: Layer, op: ops.Pool, dims: Dims) -> SizedLayer:
    down, across = (1, 1) if op.antialiasing else op.stride
    extra = op.padding - op.size
    output = image(op.depth_channels or dims.c, _side(dims.h + extra, down), _side(dims.w + extra, across))
    if op.depth_channels and not shapes.before:
        output = image(op.depth_channels, dims.h, dims.w)
    return _blurred(shapes, layer, op, dims, output)


def _local(shapes: NetworkShapes, layer: Layer, op: ops.Local, dims: Dims) -> Dims:
    lost = 1 if op.pad else op.size
    return image(op.filters, _side(dims.h - lost, op.stride), _side(dims.w - lost, op.stride))


def _route(shapes: NetworkShapes, layer: Layer, op: ops.Route, dims: Dims) -> Dims:
    sources = [shapes.layers[index].output for index in op.sources]
    _, h, w, _ = sources[0]
    channels, size = sum(each.c for each in sources) // op.groups, sum(each.size for each in sources) // op.groups
    if all(each.h == h and each.w == w for each in sources):
        return Dims(channels, h, w, size) if channels else flat(size)
    if not shapes.before:
        return flat(size)
    step = stride_of(shapes.network)
    shapes.fault(layer, f"stops Darknet at the resize, as its sources then differ; set resize_step={step} or random=0")
    return Dims(channels, h, w, size)


def _shortcut(shapes: NetworkShapes, layer: Layer, op: ops.Shortcut, dims: Dims) -> Dims:
    for index in op.sources:
        other = shapes.layers[index].output
        if (other.h, other.w) != (dims.h, dims.w):
            shapes.fault(
                layer,
                f"adds layer {index}, which has another width or height, as only the original Darknet allows; this "
                "stops Darknet, and a build with NDEBUG adds the buffers with their pixels misaligned",
            )
    return dims


def gate_dims(kind: str, op: ops.Gate, other: Dims) -> Dims:
    """What a sam or a scale_channels must receive to multiply `other` by."""
    if kind == "sam":
        return other
    return image(1, other.h, other.w) if op.scale_wh else image(other.c, 1, 1)


def _gate(shapes: NetworkShapes, layer: Layer, op: ops.Gate, dims: Dims) -> Dims:
    other = shapes.layers[op.source].output
    wanted = gate_dims(layer.kind, op, other)
    if dims != wanted:
        shapes.fault(layer, f"multiplies {other} by {dims}, which stops Darknet; it needs {wanted}")
    return other


def _upsample(shapes: NetworkShapes, layer: Layer, op: ops.Upsample, dims: Dims) -> Dims:
    if op.stride < 0:
        return image(dims.c, dims.h // -op.stride, dims.w // -op.stride)
    return image(dims.c, dims.h * op.stride, dims.w * op.stride)


def _reorg(shapes: NetworkShapes, layer: Layer, op: ops.Reorg, dims: Dims) -> Dims:
    if op.reverse:
        return image(dims.c // op.stride**2, dims.h * op.stride, dims.w * op.stride)
    return image(dims.c * op.stride**2, dims.h // op.stride, dims.w // op.stride)


def _crop(shapes: NetworkShapes, layer: Layer, op: ops.Crop, dims: Dims) -> Dims:
    if not shapes.before:
        return image(dims.c, op.height, op.width)
    height = shapes.before.layers[layer.position].input.h
    return image(dims.c, dims.h * op.height // height, dims.w * op.height // height)


def _head(shapes: NetworkShapes, layer: Layer, op: ops.Head, dims: Dims) -> Dims:
    if dims.c != op.channels:
        giver = shapes.layers[-1].layer if shapes.layers else layer
        per_anchor = f"{op.classes} classes + {op.box_values + 1}"
        shapes.fault(
            layer,
            f"needs {len(op.mask)} anchors x ({per_anchor}) = {op.channels} channels and gets {dims.c}, so Darknet "
            f"itself would refuse this file. The estimate takes the {dims.c}, as a port may; for Darknet, set "
            f"filters={op.channels} in the section at line {giver.line}",
        )
    return image(dims.c, dims.h, dims.w)


def _detection(shapes: NetworkShapes, layer: Layer, op: ops.Detection, dims: Dims) -> Dims:
    wanted = op.side**2 * ((1 + op.coords) * op.boxes + op.classes)
    if dims.size != wanted:
        shapes.fault(layer, f"gets {dims.size} values, which stops Darknet; the layer before must give {wanted}")
    return flat(dims.size)


def _recurrent(shapes: NetworkShapes, layer: Layer, op: ops.Recurrent, dims: Dims) -> SizedLayer:
    def connected(inputs: int, outputs: int) -> Sublayer:
        return Sublayer(Connected(outputs, op.batch_normalize), image(inputs, 1, 1), image(outputs, 1, 1))

    if layer.kind == "rnn":
        parts = [connected(dims.size, op.hidden), connected(op.hidden, op.hidden), connected(op.hidden, op.outputs)]
    else:
        gates = 3 if layer.kind == "gru" else 4
        parts = gates * [connected(dims.size, op.outputs), connected(op.outputs, op.outputs)]
    output = flat(op.outputs) if layer.kind == "gru" else image(op.outputs, 1, 1)
    return SizedLayer(layer, dims, output, output, tuple(parts))


def _conv_recurrent(shapes: NetworkShapes, layer: Layer, op: ops.ConvRecurrent, dims: Dims) -> SizedLayer:
    def conv(channels: int, filters: int) -> Sublayer:
        inner, given = op.conv._replace(filters=filters), image(channels, dims.h, dims.w)
        return Sublayer(inner, given, _convolved(inner, given))

    filters = op.conv.filters
    if layer.kind == "crnn":
        parts = [conv(dims.c, op.hidden), conv(op.hidden, op.hidden), conv(op.hidden, filters)]
    else:
        parts = 4 * [conv(dims.c, filters)] + 3 * op.peephole * [conv(filters, filters)]
        parts += [conv(2 * filters, filters)] if op.bottleneck else 4 * [conv(filters, filters)]
        if op.bottleneck and shapes.before:
            shapes.fault(layer, "has bottleneck=1, which Darknet crashes in resizing; set random=0")
    return SizedLayer(layer, dims, parts[-1].output, parts[-1].output, tuple(parts))


_NEED_IMAGE = frozenset(
    {"convolutional", "local", "maxpool", "local_avgpool", "avgpool", "crop", "reorg", "reorg3d", "upsample"}
    | {"batchnorm", "normalization", "shortcut", "yolo", "gaussian_yolo", "region", "crnn", "conv_lstm", "history"}
    | {"deconvolutional"}
)
_RULES: dict[str, Callable[[NetworkShapes, Layer, Any, Dims], Dims | SizedLayer]] = {
    "convolutional": _convolutional,
    "deconvolutional": _deconvolutional,
    "connected": lambda _, __, op, dims: image(op.outputs, 1, 1),
    "local": _local,
    "route": _route,
    "shortcut": _shortcut,
    "upsample": _upsample,
    "crop": _crop,
    "detection": _detection,
    "avgpool": lambda _, __, op, dims: image(dims.c, 1, 1),
    "history": lambda _, __, op, dims: image(dims.c * op.size, dims.h, dims.w),
    "implicit": lambda _, __, op, dims: image(op.filters, op.atoms, 1),
    **dict.fromkeys(("softmax", "cost", "contrastive"), lambda _, __, op, dims: flat(dims.size)),
    **dict.fromkeys(("maxpool", "local_avgpool"), _pool),
    **dict.fromkeys(("sam", "scale_channels"), _gate),
    **dict.fromkeys(("reorg", "reorg3d"), _reorg),
    **dict.fromkeys(("yolo", "gaussian_yolo", "region"), _head),
    **dict.fromkeys(("rnn", "gru", "lstm"), _recurrent),
    **dict.fromkeys(("crnn", "conv_lstm"), _conv_recurrent),
}
