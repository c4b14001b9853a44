"""Detection heads as ONNX nodes: their outputs as Darknet leaves them, and the boxes that those stand for."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from netfit.formats.darknet.network import Detection, Head
from netfit.formats.darknet.nodes import Nodes
from netfit.formats.onnx.builder import Weight, computed
from netfit.formats.onnx.weights import Array

_DEFAULT_ANCHOR = 0.5
_TO_CENTRE = {"left_top": 0.5, "right_bottom": -0.5}
"""The share of a box's size that lies between the point given and its centre."""


def yolo(op: Nodes, head: Head) -> ir.Value:
    """`forward_yolo_layer` and `forward_gaussian_yolo_layer`: the logistic of all but w and h, then x and y scaled."""
    apart = head.box_values // 4  # a Gaussian head has an uncertainty after each of x, y, w and h
    centres, sizes = (0, apart), (2 * apart, 3 * apart)
    x, scale = op.input, head.scale_x_y
    if not head.new_coords:
        squashed = op("Mul", op("Sigmoid", x), _per_channel(head, 1, dict.fromkeys(sizes, 0)))
        x = op("Add", squashed, op("Mul", x, _per_channel(head, 0, dict.fromkeys(sizes, 1))))
    if scale != 1:
        x = op("Mul", x, _per_channel(head, 1, dict.fromkeys(centres, scale)))
        x = op("Add", x, _per_channel(head, 0, dict.fromkeys(centres, (1 - scale) / 2)))
    return x


def _per_channel(head: Head, usual: float, others: Mapping[int, float]) -> Weight:
    """One value for each channel; `others` by their position within an anchor."""

    def values() -> Array:
        table = np.full((len(head.mask), head.channels // len(head.mask)), float(usual))
        table[:, list(others)] = list(others.values())
        return table

    return computed((head.channels, 1, 1), values)


def region(op: Nodes, head: Head) -> ir.Value:
    """`forward_region_layer`, without its reordering to channels last."""
    op.refuse_if(head.tree, "its softmax follows a tree of classes")
    op.refuse_if(head.box_values != 4 or not head.classes, "Darknet runs it only with coords=4 and some classes")
    output = op.sized.output
    x = op.reshape(op.input, (head.anchor_count, 5 + head.classes, output.h * output.w))
    classes = op.slice(x, 5, 5 + head.classes, axis=2)
    classes = op("Softmax", classes, axis=2) if head.softmax else classes
    parts = [op.slice(x, 0, 4, axis=2), op("Sigmoid", op.slice(x, 4, 5, axis=2)), classes]
    return op.reshape(op.join(parts, axis=2), output.shape)


def detection(op: Nodes, head: Detection) -> ir.Value:
    """`forward_detection_layer`: each cell's classes come first."""
    size, cells = op.sized.output.size, head.side**2
    op.refuse_if(size != cells * ((1 + head.coords) * head.boxes + head.classes), "its input has the wrong size")
    x = op("Flatten", op.input)
    if not head.softmax or not head.classes:
        return x
    classes = op("Softmax", op.reshape(op.slice(x, 0, cells * head.classes), (cells, head.classes)), axis=2)
    return op.join([op("Flatten", classes), op.slice(x, cells * head.classes, size)])


def decode(op: Nodes, head: Head | Detection) -> tuple[ir.Value, ir.Value]:
    """Boxes (centre x, y, width, height, as shares of the input) and class scores, by cell and then by anchor."""
    op.refuse_if(not head.classes, "it has no classes to score")
    output = op.whole.outputs[op.sized.layer.position]
    if isinstance(head, Detection):
        centre, size, scores = _decode_detection(op, head, output)
        rows, columns, anchors = head.side, head.side, head.boxes
    else:
        centre, size, scores = _decode_anchored(op, head, output)
        rows, columns, anchors = op.sized.output.h, op.sized.output.w, len(head.mask)
    cells = computed((rows * columns, 1, 2), lambda: np.stack(np.meshgrid(range(columns), range(rows)), axis=-1))
    centre = op("Div", op("Add", centre, cells), [float(columns), float(rows)])
    if isinstance(head, Head) and head.point in _TO_CENTRE:
        centre = op("Add", centre, op("Mul", size, _TO_CENTRE[head.point]))
    count = rows * columns * anchors
    return op.reshape(op.join([centre, size], axis=3), (count, 4)), op.reshape(scores, (count, head.classes))


def _decode_anchored(op: Nodes, head: Head, output: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """`get_yolo_box`, `get_gaussian_yolo_box` and `get_region_box`. Each result is batch, cell, anchor, value."""
    op.refuse_if(not 0 <= min(head.mask) <= max(head.mask) < head.anchor_count, "its mask goes past its num= anchors")
    dims, kind, box, apart = op.sized.output, op.sized.layer.kind, head.box_values, head.box_values // 4
    x = op.reshape(op("Transpose", output, perm=[0, 2, 3, 1]), (dims.h * dims.w, len(head.mask), -1))
    centre, size = op.slice(x, 0, box // 2, 3, apart), op.slice(x, box // 2, box, 3, apart)
    scores = op("Mul", op.slice(x, box + 1, box + 1 + head.classes, 3), op.slice(x, box, box + 1, 3))
    if kind == "gaussian_yolo":
        scores = op("Mul", scores, op("Sub", 1.0, op("ReduceMean", op.slice(x, 1, box, 3, 2), axes=[3])))
    unit = dims if kind == "region" else op.whole.shapes.input

    def anchors() -> Array:
        given = dict(enumerate(head.anchors))
        pairs = [[given.get(2 * index + side, _DEFAULT_ANCHOR) for side in (0, 1)] for index in head.mask]
        return np.asarray(np.divide(pairs, (unit.w, unit.h)) * (4 if head.new_coords else 1))

    size = op("Mul", size, size) if head.new_coords else op("Exp", size)
    centre = op("Sigmoid", centre) if kind == "region" else centre
    return centre, op("Mul", size, computed((len(head.mask), 2), anchors)), scores


def _decode_detection(op: Nodes, head: Detection, output: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """`get_detection_detections`: classes, then confidences, then boxes."""
    op.refuse_if(head.coords != 4 or not head.boxes, "boxes are decoded only with coords=4")
    cells = head.side**2
    first, second = cells * head.classes, cells * (head.classes + head.boxes)
    classes = op.reshape(op.slice(output, 0, first), (cells, 1, head.classes))
    confidence = op.reshape(op.slice(output, first, second), (cells, head.boxes, 1))
    boxes = op.reshape(op.slice(output, second, op.sized.output.size), (cells, head.boxes, 4))
    size = op.slice(boxes, 2, 4, axis=3)
    return op.slice(boxes, 0, 2, axis=3), op("Mul", size, size) if head.sqrt else size, op("Mul", classes, confidence)
