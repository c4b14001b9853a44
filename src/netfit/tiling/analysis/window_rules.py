"""Cuts of operators that slide over an image, whose pieces need a halo."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from netfit.tiling.analysis.dependency import Cut, Dependency, SizeOperand
from netfit.tiling.analysis.operands import Operands, Rule, require

_RESIZE_WITH_REGION = 11
"""The opset from which Resize takes a region, sizes and a way to map coordinates."""
_SHIFTING_COORDINATES = ("asymmetric", "half_pixel", "pytorch_half_pixel")


def _geometry(node: Operands, axis: int, kernel: Sequence[int]) -> tuple[int, int, int, int]:
    """Along one axis: the stride, the extent of the window, and the padding before and after."""
    spatial, place = len(node.result) - 2, axis - 2
    require(len(kernel) == spatial)
    pads = node.attribute("pads", [0] * 2 * spatial)
    extent = (kernel[place] - 1) * node.attribute("dilations", [1] * spatial)[place] + 1
    return node.attribute("strides", [1] * spatial)[place], extent, pads[place], pads[place + spatial]


def _sliding(node: Operands, axis: int, kernel: Sequence[int]) -> Dependency:
    stride, extent, pad, pad_end = _geometry(node, axis, kernel)
    if (stride, extent, pad, pad_end) == (1, 1, 0, 0):
        return Dependency(axis)
    least = most = pad
    if (mode := node.attribute("auto_pad", "NOTSET")) != "NOTSET":
        require(not pad and not pad_end)
    if mode.startswith("SAME"):
        # The padding depends on what the stride leaves of the length. This covers every case.
        require(extent == kernel[axis - 2] >= stride)
        least, most = ((total + (mode == "SAME_LOWER")) // 2 for total in (extent - stride, extent - 1))
    return Dependency.window(axis, stride, 1, most, extent - 1 - least)


def _convolution(filters: int) -> Rule:
    def rule(node: Operands, axis: int) -> Cut:
        require(axis != 1)
        return node.cut({0: _sliding(node, axis, node.shape(filters)[2:]) if axis else Dependency(0)})

    return rule


def _transposed_convolution(node: Operands, axis: int) -> Cut:
    require(axis != 1)
    if axis == 0:
        return node.cut({0: Dependency(0)})
    require(node.attribute("auto_pad", "NOTSET") in ("NOTSET", "VALID") and not node.attribute("output_shape"))
    stride, extent, pad, _ = _geometry(node, axis, node.shape(1)[2:])
    return node.cut({0: Dependency.window(axis, 1, stride, max(extent - pad - stride, -pad), pad)})


def _pool(node: Operands, axis: int) -> Cut:
    node.only_first_result()
    return node.cut({0: _sliding(node, axis, node.attribute("kernel_shape", ())) if axis > 1 else Dependency(axis)})


def _resize(node: Operands, axis: int) -> Cut:
    modern = node.node.op_type == "Resize" and node.opset >= _RESIZE_WITH_REGION
    coordinates = node.attribute("coordinate_transformation_mode", "half_pixel" if modern else "asymmetric")
    require(coordinates in (*_SHIFTING_COORDINATES, "align_corners") and not node.attribute("antialias"))
    require(node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch")
    axes = [each % len(node.result) for each in node.attribute("axes", range(len(node.result)))]
    if axis not in axes:
        return node.cut({0: Dependency(axis)})
    if node.has(3) and 0 not in node.shape(3):
        size, scale = SizeOperand(3, axes.index(axis)), Fraction(node.result[axis], node.shape()[axis])
    else:
        size, scale = None, Fraction(node.numbers(1 + modern, "scales")[axes.index(axis)])
    if scale == 1:
        return node.cut({0: Dependency(axis)}, size=size)
    require(1 in (scale.numerator, scale.denominator))
    up, stride, mode = scale.numerator, scale.denominator, node.attribute("mode", "nearest")
    reach = up * stride * (2 if mode == "cubic" else 1)
    # Only a power of two gives coordinates that round alike wherever a piece lies. Nearest pixels do not mind.
    rounds_alike = (up * stride).bit_count() == 1 or (mode == "nearest" and stride == 1)
    positional = coordinates not in _SHIFTING_COORDINATES or not rounds_alike
    return node.cut({0: Dependency.window(axis, stride, up, reach, reach)}, size=size, positional=positional)


def _pixel_shuffle(node: Operands, axis: int) -> Cut:
    require(axis != 1)
    return node.cut({0: Dependency.scaled(axis, node.shape()[axis], node.result[axis])})


def _grid_sample(node: Operands, axis: int) -> Cut:
    if axis == 0:
        return node.cut(dict.fromkeys((0, 1), Dependency(0)))
    return node.cut({0: Dependency(1)} if axis == 1 else {1: Dependency(axis - 1)})


RULES: dict[str, Rule] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("Conv", "ConvInteger"), _convolution(1)),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _pixel_shuffle),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "ConvTranspose": _transposed_convolution,
    "GridSample": _grid_sample,
    "QLinearConv": _convolution(3),
}
