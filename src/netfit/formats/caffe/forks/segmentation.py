"""The layers of DeepLab v2, PSPNet (hszhao/PSPNet at 798bdc9) and SegNet (alexgkendall/caffe-segnet at 344c113)."""

from __future__ import annotations

from math import prod

from netfit.formats.caffe.network import LayerSpec
from netfit.formats.caffe.shapes import LayerShapes, Rule, Shapes, image_of, positive, require

_RUNNING_BN_FIELDS = ("slope_filler", "bias_filler", "momentum", "eps", "frozen", "engine")


def keeps_statistics(layer: LayerSpec) -> bool:
    """Whether a BN layer is PSPNet's, which stores a running mean and variance, or SegNet's, which does not."""
    return len(layer.params) > 2 or any(name in layer.block("bn_param") for name in _RUNNING_BN_FIELDS)


def _bn(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    require(layer, bottoms, 1 < len(bottoms[0]) <= 4, "a bottom with channels and at most four axes")
    channels = (1, bottoms[0][1], 1, 1)
    return LayerShapes((bottoms[0], channels, channels), (channels,) * (4 if keeps_statistics(layer) else 2))


def _upsample(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    """SegNet's puts values where a pooling mask says. With one bottom, as in ports of YOLO, it repeats them."""
    shape, block = image_of(layer, bottoms), layer.block("upsample_param")
    require(layer, bottoms, len(set(bottoms)) == 1, "a mask of the same shape as its first bottom")
    if "upsample_h" in block and "upsample_w" in block:
        return LayerShapes(((*shape[:2], block.get("upsample_h"), block.get("upsample_w")),))
    sides = (
        side * block.get(f"scale_{axis}", block.get("scale", 2)) - block.get(f"pad_out_{axis}", False)
        for side, axis in zip(shape[2:], "hw", strict=True)
    )
    return LayerShapes(((*shape[:2], *sides),))


def _seg_accuracy(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    scores = image_of(layer, bottoms)
    require(layer, bottoms, prod(scores) == scores[1] * prod(bottoms[1]), "one label for each pixel")
    return LayerShapes(((1, 1, 1, 3),))


def _interp(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    """Follows interp_layer.cpp Reshape of the DeepLab v2 and PSPNet forks; some take the size of a second bottom."""
    shape, block = image_of(layer, bottoms), layer.block("interp_param")
    factors = ("zoom_factor" in block) + ("shrink_factor" in block)
    if factors == 1 or (factors and "height" not in block):
        zoom, shrink = (positive(layer, "interp_param", name, 1) for name in ("zoom_factor", "shrink_factor"))
        margin = block.get("pad_beg", 0) + block.get("pad_end", 0)
        sides = tuple((side + margin - 1) // shrink * zoom + 1 for side in shape[2:])
    elif len(bottoms) > 1:
        sides = image_of(layer, bottoms[1:])[2:]
    else:
        sides = positive(layer, "interp_param", "height"), positive(layer, "interp_param", "width")
    return LayerShapes((shape[:2] + sides,))


RULES = {
    "BN": Rule(_bn, spare_tops=2),
    "Interp": Rule(_interp, 1, 2),
    "MatWrite": Rule(lambda layer, bottoms: LayerShapes(()), 1, 8),
    "SegAccuracy": Rule(_seg_accuracy, 2, 2),
    "Upsample": Rule(_upsample, 1, 2),
}
