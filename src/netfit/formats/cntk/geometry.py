"""Where the windows of a convolution or a pooling fall (Math/ConvolveGeometry.h at 00230f8)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from netfit.formats.cntk.network import InvalidNodeError, Node
from netfit.shapes import Shape
from netfit.units import format_shape

WHOLE = (-2,)
"""The window of a global pooling: CNTK's unknown shape."""


class Span(NamedTuple):
    """One axis of the geometry."""

    size: int
    kernel: int
    stride: int
    dilation: int
    steps: int
    """Positions that the window takes."""
    lower: int
    """Padding before the first element. Automatic padding can make it negative, which crops."""

    @property
    def upper(self) -> int:
        """Padding that the last window needs; negative if it leaves elements over."""
        return (self.steps - 1) * self.stride + (self.kernel - 1) * self.dilation + 1 - self.size - self.lower

    @property
    def is_identity(self) -> bool:
        return self.kernel == self.stride == 1 and self.steps == self.size and not self.lower


class Geometry(NamedTuple):
    """A transposed convolution has the geometry of the convolution that leads from its output to its input."""

    spans: tuple[Span, ...]
    maps: int = 1
    groups: int = 1
    transposed: bool = False
    shared: bool = True
    """False if positions have kernels of their own."""

    @property
    def source(self) -> Shape:
        return tuple(span.size for span in self.spans)

    @property
    def result(self) -> Shape:
        *rest, last = (span.steps for span in self.spans)
        return (*rest, last * self.maps)

    @property
    def positions(self) -> int:
        return math.prod(span.steps for span in self.spans)

    @property
    def window(self) -> int:
        """Elements that one output reads."""
        return math.prod(span.kernel for span in self.spans) // self.groups


def convolution(node: Node, weight: Shape, data: Shape) -> Geometry:
    rank, groups = len(data), node.get("groups", int, 1)
    if not data or not weight:
        raise InvalidNodeError("it needs a kernel and an input of one axis or more")
    given = min(len(weight), rank)
    kernel = [*weight[:given], *data[given:]]
    maps = math.prod(weight[rank:])
    if groups < 1 or maps % groups or (groups > 1 and kernel[-1] * groups != data[-1]):
        raise InvalidNodeError(f"{groups} groups do not divide its kernel and its {data[-1]} channels")
    kernel[-1] *= groups
    transposed = bool(node.get("transpose", int, 0))
    shared = all(node.each("sharing", int, (1,)))
    if maps > 1 and shared and not transposed and kernel[-1] != data[-1]:
        raise InvalidNodeError(f"its kernel takes {kernel[-1]} channels and is given {data[-1]}")
    strides = _per_axis(node.each("strides", int, (1,)), given, data)
    sizes = _transposed_size(node, data, kernel, strides, maps) if transposed else data
    geometry = Geometry(_spans(node, sizes, kernel, strides, given), maps, groups, transposed, shared)
    if transposed and geometry.result != data:
        raise InvalidNodeError(f"its output of {format_shape(sizes[::-1])} does not suit its input")
    return geometry


def pooling(node: Node, data: Shape) -> Geometry:
    window = node.each("unpoolingWindowShape" if node.op == "Unpooling" else "poolingWindowShape", int)
    if window == WHOLE:
        window = data[:-1]
    if not data or len(window) > len(data):
        raise InvalidNodeError("its window has more axes than its input")
    window = tuple(size if extent < 0 else extent for extent, size in zip(window, data, strict=False))
    ones = (1,) * len(data)
    strides = _per_axis(node.each("strides", int, (1,)), len(window), ones)
    return Geometry(_spans(node, data, [*window, *ones[len(window) :]], strides, len(window)))


def _per_axis(values: Sequence[int], given: int, defaults: Sequence[int]) -> list[int]:
    """One value serves all `given` axes of the kernel; axes beyond take their defaults."""
    values = [*values] * given if len(values) == 1 else values
    return [*values, *defaults[len(values) :]][: len(defaults)]


def _padding(node: Node, given: int, rank: int) -> list[tuple[int, int, int]]:
    """For each axis: whether it is automatic, and the lower and upper padding if not."""
    lists = (
        _per_axis(node.each(key, int, (0,)), given, (0,) * rank) for key in ("autoPadding", "lowerPad", "upperPad")
    )
    return list(zip(*lists, strict=True))


def _spans(node: Node, sizes: Shape, kernel: Sequence[int], strides: Sequence[int], given: int) -> tuple[Span, ...]:
    dilations = _per_axis(node.each("dilation", int, (1,)), given, (1,) * len(sizes))
    ceil_mode = node.get("ceilOutDim", int, 0)
    spans = []
    for size, extent, stride, dilation, (automatic, lower, upper) in zip(
        sizes, kernel, strides, dilations, _padding(node, given, len(sizes)), strict=True
    ):
        if min(size, extent, stride, dilation) < 1 or min(lower, upper) < 0:
            raise InvalidNodeError("its window, strides and dilation must be positive")
        dilated = (extent - 1) * dilation + 1
        room = size - 1 if automatic else size + lower + upper - dilated
        if room < 0:
            raise InvalidNodeError(f"its window of {dilated} is larger than its input of {format_shape(sizes[::-1])}")
        count = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
        if automatic:
            # The windows' centres sit in the middle of the input; C's division rounds towards zero.
            lower = (dilated - 1) // 2 - math.trunc((room - (count - 1) * stride) / 2)
        spans.append(Span(size, extent, stride, dilation, count, lower))
    return tuple(spans)


def _transposed_size(node: Node, data: Shape, kernel: Sequence[int], strides: Sequence[int], maps: int) -> Shape:
    stated = node.each("outputShape", int, (0,))
    if len(stated) == len(data) and min(stated) > 0:
        return stated
    counts = (*data[:-1], data[-1] // maps)
    return tuple(
        (count - 1) * stride + (1 if automatic else extent - lower - upper)
        for count, stride, extent, (automatic, lower, upper) in zip(
            counts, strides, kernel, _padding(node, len(data), len(data)), strict=True
        )
    )
