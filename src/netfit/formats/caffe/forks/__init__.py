"""The layers that forks of Caffe add: how to know them, and what they make of their bottoms."""

from __future__ import annotations

import functools

from netfit.formats.caffe.forks import mobile, rcnn, segmentation, ssd
from netfit.formats.caffe.forks.boxes import AT_LOAD, IN_TEST, Boxes
from netfit.formats.caffe.network import LayerSpec
from netfit.formats.caffe.shapes import Rule, Shapes
from netfit.shapes import Shape

__all__ = ["AT_LOAD", "IN_TEST", "KINDS", "Boxes", "data_tops", "recognize", "rules"]

_MOST_DATA_TOPS = {"AnnotatedData": 2, "DenseImageData": 2, "ImageSegData": 3, "VideoData": 2}


@functools.lru_cache(maxsize=8)
def rules(boxes: Boxes) -> dict[str, Rule]:
    """The rule for each type that has bottoms."""
    return ssd.rules(boxes) | rcnn.rules(boxes) | segmentation.RULES | mobile.RULES


KINDS = frozenset({*rules(IN_TEST), *_MOST_DATA_TOPS, "RoIDataLayer"})
"""A Python layer that has rules goes by the name of its class."""


def recognize(layer: LayerSpec) -> str | None:
    """The kind whose rules the layer follows, if any.

    Forks reuse one another's names, so other fields or another number of blobs are taken to mean another layer.
    """
    kind = layer.block("python_param").get("layer", "") if layer.kind == "Python" else layer.kind
    if kind in rcnn.PYTHON_LAYERS:
        return kind if rcnn.is_original(layer, kind) else None
    if layer.kind in _MOST_DATA_TOPS:
        return kind if len(layer.tops) <= _MOST_DATA_TOPS[kind] else None
    rule = rules(IN_TEST).get(layer.kind)
    if rule and rule.least_bottoms <= len(layer.bottoms) <= rule.most_bottoms and not layer.message.unknown_fields:
        return kind
    return None


def data_tops(layer: LayerSpec, images: Shape, boxes: Boxes) -> Shapes:
    """The tops of a fork's data layer, from the shape of its first."""
    if layer.kind == "RoIDataLayer":
        return images, *rcnn.ground_truth(layer, images, boxes)
    if layer.kind == "AnnotatedData":  # A row for each box, of which there is taken to be one in each image.
        return images, (1, 1, 1 if boxes == AT_LOAD else images[0], 8)
    if layer.kind in ("DenseImageData", "ImageSegData"):
        return images, (images[0], 1, *images[2:]), (images[0], 1, 1, 2)
    return (images,)
