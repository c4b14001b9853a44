"""The layers that ports of MobileNet and ShuffleNet add.

DepthwiseConvolution follows yonghenglh6/DepthwiseConvolution at 2b9cf52, ConvolutionDepthwise the conv_dw_layer.cpp
that many forks share, and ShuffleChannel farmingyard/ShuffleNet at b962444.
"""

from __future__ import annotations

from math import prod

from netfit.formats.caffe import geometry
from netfit.formats.caffe.network import LayerSpec
from netfit.formats.caffe.shapes import (
    LayerShapes,
    Rule,
    Shapes,
    convolution,
    convolved,
    image_of,
    positive,
    require,
    same_shape,
    with_bias,
)


def _filter_for_each_channel(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    """It reads neither num_output nor group."""
    shape = image_of(layer, bottoms)
    window = geometry.convolution_window(layer, shape)[1]
    top, weights = (*shape[:2], *convolved(shape[2:], window)), (shape[1], 1, *window.kernel)
    flops = 2 * prod(top) * prod(window.kernel)
    return LayerShapes((top,), with_bias(layer, "convolution_param", weights, shape[1]), flops)


def _shuffle_channel(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    group = positive(layer, "shuffle_channel_param", "group", 1)
    require(layer, bottoms, image_of(layer, bottoms)[1] % group == 0, f"channels that divide into {group} groups")
    return LayerShapes(bottoms)


RULES = {
    "ConvolutionDepthwise": Rule(_filter_for_each_channel),
    "DepthwiseConvolution": Rule(convolution),
    "ReLU6": Rule(same_shape),
    "ShuffleChannel": Rule(_shuffle_channel),
}
