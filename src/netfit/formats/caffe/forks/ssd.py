"""The layers of the SSD fork. Each rule follows its `x_layer.cpp` in weiliu89/caffe at 4817bf8."""

from __future__ import annotations

from functools import partial
from math import prod

from netfit.formats.caffe.forks.boxes import Boxes
from netfit.formats.caffe.network import LayerSpec
from netfit.formats.caffe.shapes import LayerShapes, Rule, Shapes, image_of, positive, require
from netfit.shapes import Shape

_MOST_RATIOS = 100
_SAME_RATIO = 1e-6


def axis_order(layer: LayerSpec, shape: Shape) -> list[int]:
    """A Permute's order, completed with the axes that it leaves out."""
    order = layer.block("permute_param").all("order")
    sound = len(set(order)) == len(order) and all(axis < len(shape) for axis in order)
    require(layer, (shape,), sound, "an order that names each axis at most once")
    return [*order, *(axis for axis in range(len(shape)) if axis not in order)]


def aspect_ratios(layer: LayerSpec) -> list[float]:
    """A PriorBox's ratios of width to height, 1 first."""
    block, ratios = layer.block("prior_box_param"), [1.0]
    given = block.all("aspect_ratio")
    if len(given) > _MOST_RATIOS or not all(ratio > 0 for ratio in given):
        raise layer.error(f"takes at most {_MOST_RATIOS} of aspect_ratio, each above 0")
    for ratio in given:
        if all(abs(ratio - other) >= _SAME_RATIO for other in ratios):
            ratios += [ratio, 1 / ratio] if block.get("flip", True) else [ratio]
    return ratios


def count_priors(bottoms: Shapes) -> int:
    """For each image, from the bottoms of a MultiBoxLoss or a DetectionOutput."""
    return bottoms[2][2] // 4


def _permute(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    return LayerShapes((tuple(bottoms[0][axis] for axis in axis_order(layer, bottoms[0])),))


def _normalize(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    require(layer, bottoms, 1 < len(bottoms[0]) <= 4, "a bottom with channels and at most four axes")
    return LayerShapes(bottoms, (() if layer.block("norm_param").get("channel_shared", True) else bottoms[0][1:2],))


def _prior_box(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    block = layer.block("prior_box_param")
    small, large = block.all("min_size"), block.all("max_size")
    if not small or len(large) not in (0, len(small)) or not all(0 < size < 1e9 for size in small + large):
        raise layer.error("needs a min_size above 0, and either no max_size or one for each min_size")
    if len(block.all("variance")) not in (0, 1, 4):
        raise layer.error("takes one variance or four")
    require(layer, bottoms, {len(shape) for shape in bottoms} == {4}, "a feature map and an image of four axes each")
    per_cell = len(aspect_ratios(layer)) * len(small) + len(large)
    return LayerShapes(((1, 2, 4 * per_cell * prod(image_of(layer, bottoms)[2:])),))


def _check_predictions(layer: LayerSpec, bottoms: Shapes, block: str) -> None:
    classes = positive(layer, block, "num_classes")
    locations, scores, priors = bottoms[:3]
    sound = len(priors) > 2 and bool(locations) and locations[:1] == scores[:1]
    require(layer, bottoms, sound, "locations and scores of one batch, then prior boxes")
    count, per_prior = count_priors(bottoms), 4 if layer.block(block).get("share_location", True) else 4 * classes
    require(layer, bottoms, prod(locations[1:]) == count * per_prior, f"locations for each of {count} prior boxes")
    require(layer, bottoms, prod(scores[1:]) == count * classes, f"{classes} scores for each of {count} prior boxes")


def _multibox_loss(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    _check_predictions(layer, bottoms, "multibox_loss_param")
    return LayerShapes(((),))


def most_detections(layer: LayerSpec, bottoms: Shapes) -> int:
    """How many boxes a DetectionOutput can keep in one image."""
    block, priors = layer.block("detection_output_param"), count_priors(bottoms)
    classes = block.get("num_classes") - (0 <= block.get("background_label_id", 0) < block.get("num_classes"))
    for_each_class, in_all = block.child("nms_param").get("top_k", -1), block.get("keep_top_k", -1)
    found = classes * (priors if for_each_class < 0 else min(priors, for_each_class))
    return max(found if in_all < 0 else min(found, in_all), 1)


def _detection_output(boxes: Boxes, layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    """The top is as large as it can be."""
    _check_predictions(layer, bottoms, "detection_output_param")
    return LayerShapes(((1, 1, bottoms[0][0] * most_detections(layer, bottoms) if boxes.detected else 1, 7),))


def _detection_evaluate(layer: LayerSpec, bottoms: Shapes) -> LayerShapes:
    classes = positive(layer, "detection_evaluate_param", "num_classes")
    background = layer.block("detection_evaluate_param").get("background_label_id", 0) != -1
    return LayerShapes(((1, 1, classes - background + image_of(layer, bottoms)[2], 5),))


def rules(boxes: Boxes) -> dict[str, Rule]:
    return {
        "DetectionEvaluate": Rule(_detection_evaluate, 2, 2),
        "DetectionOutput": Rule(partial(_detection_output, boxes), 3, 4),
        "MultiBoxLoss": Rule(_multibox_loss, 4, 4, spare_tops=1),
        "Normalize": Rule(_normalize),
        "Permute": Rule(_permute),
        "PriorBox": Rule(_prior_box, 2, 2),
    }
