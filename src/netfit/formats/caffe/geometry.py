"""Windows and axes, as the shape rules, the memory model and the lowering all read them from a layer."""

from __future__ import annotations

from typing import NamedTuple

from netfit.formats.caffe.network import LayerSpec
from netfit.formats.caffe.prototxt import Message
from netfit.shapes import Shape
from netfit.units import format_shape


class Window(NamedTuple):
    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @property
    def extent(self) -> Shape:
        return tuple(gap * (size - 1) + 1 for size, gap in zip(self.kernel, self.dilation, strict=True))

    @property
    def pointwise(self) -> bool:
        return set(self.kernel) | set(self.stride) <= {1} and not any(self.pad)


def axis_of(layer: LayerSpec, shape: Shape, axis: int) -> int:
    """Follows include/caffe/blob.hpp CanonicalAxisIndex."""
    if not -len(shape) <= axis < len(shape):
        raise layer.error(f"works on axis {axis}, but its bottom is {format_shape(shape)}; correct the axis")
    return axis % len(shape)


def joining_axis(layer: LayerSpec, shape: Shape) -> int:
    """The axis of a Concat or a Slice, under its current or its old name."""
    stem = layer.kind.lower()
    block = layer.block(f"{stem}_param")
    return axis_of(layer, shape, block.get(f"{stem}_dim", block.get("axis", 1)))


def class_axis(layer: LayerSpec, shape: Shape) -> int:
    """The axis along which a Softmax, its losses or an Accuracy finds the classes."""
    block = {"Accuracy": "accuracy_param", "InfogainLoss": "infogain_loss_param"}.get(layer.kind, "softmax_param")
    return axis_of(layer, shape, layer.block(block).get("axis", 1))


def crop_offsets(layer: LayerSpec, shape: Shape) -> tuple[int, list[int]]:
    """The first axis that a Crop cuts, and the offset on each axis from there."""
    block = layer.block("crop_param")
    axis, offsets = axis_of(layer, shape, block.get("axis", 2)), block.all("offset") or [0]
    if len(offsets) not in (1, len(shape) - axis):
        raise layer.error(f"needs one offset, or one for each of its {len(shape) - axis} axes")
    return axis, offsets if len(offsets) > 1 else offsets * (len(shape) - axis)


def broadcast_span(layer: LayerSpec, bottoms: tuple[Shape, ...]) -> tuple[int, int]:
    """The axes `[start, end)` of the first bottom that a Scale's or a Bias's operand covers."""
    block, shape = layer.block(f"{layer.kind.lower()}_param"), bottoms[0]
    count = len(bottoms[1]) if len(bottoms) > 1 else block.get("num_axes", 1)
    if count == 0:
        return 0, 0
    start = axis_of(layer, shape, block.get("axis", 1))
    end = len(shape) if count == -1 else start + count
    if not start <= end <= len(shape) or (len(bottoms) > 1 and shape[start:end] != bottoms[1]):
        raise layer.error(f"has an operand that does not match {format_shape(shape)} from axis {start}; check the axes")
    return start, end


def convolution_window(layer: LayerSpec, shape: Shape) -> tuple[int, Window]:
    """The channel axis and the window. Follows base_conv_layer.cpp LayerSetUp."""
    block = layer.block("convolution_param")
    axis = axis_of(layer, shape, block.get("axis", 1))
    return axis, _window(layer, block, len(shape) - axis - 1)


def pooling_window(layer: LayerSpec, shape: Shape) -> Window:
    """Follows pooling_layer.cpp LayerSetUp."""
    block = layer.block("pooling_param")
    if block.get("global_pooling"):
        return Window(shape[2:], (1, 1), (0, 0), (1, 1))
    window = _window(layer, block, 2)
    if any(pad >= size for pad, size in zip(window.pad, window.kernel, strict=True)):
        raise layer.error("has a pad as large as its kernel; make the pad smaller")
    return window


def pooled_size(layer: LayerSpec, sides: Shape, window: Window) -> Shape:
    """Follows pooling_layer.cpp Reshape: round up, but with padding drop a window that starts outside."""
    block = layer.block("pooling_param")
    round_up = block.get("ceil_mode", True) and block.get("round_mode", "CEIL") == "CEIL"
    sizes = []
    for side, kernel, stride, pad in zip(sides, window.kernel, window.stride, window.pad, strict=True):
        size = (side + 2 * pad - kernel + (stride - 1 if round_up else 0)) // stride + 1
        sizes.append(size - 1 if any(window.pad) and (size - 1) * stride >= side + pad else size)
    return tuple(sizes)


def pyramid_windows(layer: LayerSpec, shape: Shape) -> list[Window]:
    """The pooling at each level of an SPP layer. Follows spp_layer.cpp GetPoolingParam."""
    height = layer.block("spp_param").get("pyramid_height", 0)
    if not 0 < height <= min(shape[2:]).bit_length() + 1:
        raise layer.error(f"needs a pyramid_height of at least 1 that its {format_shape(shape)} bottom can fill")
    windows = []
    for bins in (1 << level for level in range(height)):
        kernel = tuple(-(-side // bins) for side in shape[2:])
        pad = tuple((size * bins - side + 1) // 2 for size, side in zip(kernel, shape[2:], strict=True))
        if any(margin >= size for margin, size in zip(pad, kernel, strict=True)):
            raise layer.error(f"cannot cut {format_shape(shape[2:])} into {bins} bins a side; use a larger input")
        windows.append(Window(kernel, kernel, pad, (1, 1)))
    return windows


def _window(layer: LayerSpec, block: Message, axes: int) -> Window:
    window = Window(
        _per_axis(layer, block, "kernel_size", "kernel", axes, 0),
        _per_axis(layer, block, "stride", "stride", axes, 1),
        _per_axis(layer, block, "pad", "pad", axes, 0),
        _per_axis(layer, block, "dilation", "dilation", axes, block.get("hole", 1)),  # DeepLab v1's name for it
    )
    if 0 in window.kernel:
        raise layer.error("needs a kernel_size, or kernel_h and kernel_w, of at least 1")
    if 0 in window.stride or 0 in window.dilation:
        raise layer.error("needs a stride and a dilation of at least 1")
    return window


def _per_axis(layer: LayerSpec, block: Message, name: str, stem: str, axes: int, default: int) -> Shape:
    values = block.all(name)
    if f"{stem}_h" in block or f"{stem}_w" in block:
        if values or axes != 2:
            raise layer.error(f"takes {stem}_h and {stem}_w only on two axes and without {name}; keep one form")
        return block.get(f"{stem}_h", 0), block.get(f"{stem}_w", 0)
    if len(values) <= 1:
        return (values[0] if values else default,) * axes
    if len(values) != axes:
        raise layer.error(f"gives {name} {len(values)} times for {axes} axes; give it once, or once for each")
    return tuple(values)
