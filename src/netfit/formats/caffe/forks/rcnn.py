"""The layers of Fast and Faster R-CNN, and R-FCN's pooling.

The Python ones follow lib/rpn/ and lib/roi_data_layer/ of rbgirshick/py-faster-rcnn at 781a917, with the defaults of
its lib/fast_rcnn/config.py. The others follow rbgirshick/caffe-fast-rcnn at 4115385.
"""

from __future__ import annotations

from functools import partial
from math import prod

from netfit.formats.caffe.forks import python_layers
from netfit.formats.caffe.forks.boxes import Boxes
from netfit.formats.caffe.network import LayerSpec
from netfit.formats.caffe.shapes import LayerShapes, Rule, Shapes, image_of, positive, require
from netfit.shapes import Shape

LARGEST_IMAGE = (600, 1000)
"""SCALES and MAX_SIZE: the shorter side, and the most for the longer one."""
WRITTEN_IMAGE = (224, 224)
"""What its test nets state. lib/fast_rcnn/test.py im_detect reshapes the input for each image."""

PYTHON_LAYERS = {
    "AnchorTargetLayer": ((3, 4), (4,)),
    "ProposalLayer": ((3,), (1, 2)),
    "ProposalTargetLayer": ((2,), (5,)),
    "RoIDataLayer": ((0,), (3, 6)),
}
"""By class, the numbers of bottoms and of tops that each can have."""


def is_original(layer: LayerSpec, kind: str) -> bool:
    """Whether a Python layer has the blobs and arguments of the class that it is named after."""
    bottoms, tops = PYTHON_LAYERS[kind]
    has_classes = len(layer.tops) < 5 or python_layers.argument(layer, "num_classes") is not None
    return len(layer.bottoms) in bottoms and len(layer.tops) in tops and has_classes


def brings_regions(layer: LayerSpec) -> bool:
    """Whether a RoIDataLayer brings regions, as for Fast R-CNN, and not true boxes for a proposal network."""
    return (
        layer.kind == "RoIDataLayer" and "im_info" not in layer.tops and (len(layer.tops) > 3 or "rois" in layer.tops)
    )


def images_per_batch(layer: LayerSpec) -> int:
    """TRAIN.IMS_PER_BATCH. A proposal network takes only one."""
    return 2 if brings_regions(layer) else 1


def ground_truth(layer: LayerSpec, images: Shape, boxes: Boxes) -> Shapes:
    """A RoIDataLayer's tops after the images. There is taken to be one true box."""
    if brings_regions(layer):
        return _sampled(layer, boxes)
    return (images[0], 3), *[(1, 4)] * (len(layer.tops) - 2)


def _sampled(layer: LayerSpec, boxes: Boxes) -> Shapes:
    """Regions, their labels, and their regression targets with two sets of weights."""
    targets = (boxes.sampled, 4 * (python_layers.argument(layer, "num_classes") or 1))
    return (boxes.sampled, 5), (boxes.sampled,), targets, targets, targets


def _anchors(layer: LayerSpec, bottoms: Shapes) -> Shape:
    """Anchors for each cell, then the height and width, from a map of two scores for each anchor."""
    batch, scores, height, width = image_of(layer, bottoms)
    require(layer, bottoms, batch == 1, "a batch of one image")
    require(layer, bottoms, scores % 2 == 0, "two scores for each anchor")
    return scores // 2, height, width


def _anchor_targets(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    anchors, height, width = _anchors(layer, bottoms)
    return LayerShapes(((1, 1, anchors * height, width), *[(1, 4 * anchors, height, width)] * 3))


def _proposals(boxes: Boxes, layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    count = min(boxes.proposed, prod(_anchors(layer, bottoms)))
    return LayerShapes(((count, 5), (count, 1)))


def _regions(layer: LayerSpec, bottoms: Shapes) -> int:
    require(layer, bottoms, bool(bottoms[1]), "a list of regions as its second bottom")
    return bottoms[1][0]


def _roi_pooling(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    sides = (positive(layer, "roi_pooling_param", name) for name in ("pooled_h", "pooled_w"))
    return LayerShapes(((_regions(layer, bottoms), image_of(layer, bottoms)[1], *sides),))


def _position_sensitive_pooling(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    outputs, side = (positive(layer, "psroi_pooling_param", name) for name in ("output_dim", "group_size"))
    require(layer, bottoms, image_of(layer, bottoms)[1] == outputs * side**2, f"{outputs * side**2} channels")
    return LayerShapes(((_regions(layer, bottoms), outputs, side, side),))


def _smooth_l1_loss(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    require(layer, bottoms, len(set(map(prod, bottoms))) == 1, "bottoms of one size")
    return LayerShapes(((),))


def rules(boxes: Boxes) -> dict[str, Rule]:
    return {
        "AnchorTargetLayer": Rule(_anchor_targets, 3, 4),
        "ProposalLayer": Rule(partial(_proposals, boxes), 3, 3, spare_tops=1),
        "ProposalTargetLayer": Rule(lambda layer, bottoms: LayerShapes(_sampled(layer, boxes)), 2, 2),
        "PSROIPooling": Rule(_position_sensitive_pooling, 2, 2),
        "ROIPooling": Rule(_roi_pooling, 2, 2),
        "SmoothL1Loss": Rule(_smooth_l1_loss, 2, 4, spare_tops=1),
    }
