"""The layers of the SSD fork. Each follows its `x_layer.cpp`, and util/bbox_util.cpp, in weiliu89/caffe at 4817bf8."""

from __future__ import annotations

from math import inf, sqrt

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from netfit.formats.caffe.conversions.context import ConversionContext
from netfit.formats.caffe.forks.ssd import aspect_ratios, axis_order, count_priors
from netfit.formats.caffe.graph import Node
from netfit.formats.caffe.prototxt import Message
from netfit.formats.onnx.builder import computed

_FLOAT = ir.DataType.FLOAT
_LEAST_FLOAT = float(np.finfo(np.float32).min)


def permute(ctx: ConversionContext) -> ir.Value:
    return ctx.op("Transpose", ctx.bottom, perm=axis_order(ctx.layer, ctx.shape))


def normalize(ctx: ConversionContext) -> ir.Value:
    block, rank = ctx.layer.block("norm_param"), len(ctx.shape)
    axes = [*range(1, rank)] if block.get("across_spatial", True) else [1]
    squares = ctx.op("ReduceSumSquare", ctx.bottom, axes=axes)
    unit = ctx.op("Div", ctx.bottom, ctx.op("Sqrt", ctx.op("Add", squares, block.get("eps", 1e-10))))
    scale = ctx.params[0].reshaped((*ctx.node.params[0], *[1] * (rank - 2)))
    return ctx.op("Mul", unit, ctx.weight(scale, "weight"))


def prior_box(ctx: ConversionContext) -> ir.Value:
    """The boxes follow from the shapes alone, so they are a constant."""
    node = ctx.node
    return ctx.weight(computed(ctx.top_shape, lambda: _priors(node)), "boxes")


def _pair(block: Message, both: str, stem: str) -> NDArray[np.float64] | None:
    """A width and a height, given apart or as one."""
    pair = np.array([block.get(f"{stem}_{axis}", block.get(both, 0)) for axis in "wh"], np.float64)
    return pair if pair.all() else None


def _priors(node: Node) -> NDArray[np.float32]:
    block, (features, image) = node.layer.block("prior_box_param"), node.bottoms
    size = _pair(block, "img_size", "img")
    size = np.array(image[:1:-1], np.float64) if size is None else size
    step = _pair(block, "step", "step")
    step = size / features[:1:-1] if step is None else step
    sides: list[tuple[float, float]] = []
    for place, small in enumerate(map(int, block.all("min_size"))):  # The fork drops the sizes' fractions.
        large = [sqrt(small * int(each)) for each in block.all("max_size")[place : place + 1]]
        sides += [(side, side) for side in (small, *large)]
        sides += [(small * sqrt(ratio), small / sqrt(ratio)) for ratio in aspect_ratios(node.layer)[1:]]
    cells = np.stack(np.meshgrid(np.arange(features[3]), np.arange(features[2])), -1).reshape(-1, 1, 2)
    centres, halves = (cells + block.get("offset", 0.5)) * step, np.array(sides) / 2
    corners = np.concatenate([(centres - halves) / size, (centres + halves) / size], -1)
    if block.get("clip"):
        corners = corners.clip(0, 1)
    variances = np.broadcast_to(block.all("variance") or [0.1], corners.shape)
    return np.stack([corners, variances]).reshape(1, 2, -1).astype(np.float32)


def detection_output(ctx: ConversionContext) -> ir.Value:
    """Rows of image, class, score and four corners: by image, then by class, then best first."""
    block = ctx.layer.block("detection_output_param")
    suppression = block.child("nms_param")
    if not block.get("share_location", True) or suppression.get("eta", 1) != 1:
        raise ctx.layer.error("cannot be converted with share_location: false or an eta below 1; cut the net before it")
    boxes, scores = _decoded(ctx, block), _candidates(ctx, block)
    thresholds = [suppression.get("nms_threshold", 0.3)], [block.get("confidence_threshold", _LEAST_FLOAT)]
    low, high = _halves(ctx, boxes)
    uncrossed = ctx.op("Concat", low, ctx.op("Max", low, high), axis=2)  # Crossed corners overlap nothing in Caffe.
    chosen = ctx.op("NonMaxSuppression", uncrossed, scores, [count_priors(ctx.node.bottoms)], *thresholds)
    columns = (
        ctx.op("Cast", ctx.cut(chosen, {1: (0, 2)}), to=_FLOAT),
        ctx.op("Unsqueeze", ctx.op("GatherND", scores, chosen), [1]),
        ctx.op("GatherND", boxes, ctx.op("Gather", chosen, [0, 2], axis=1)),
    )
    rows = _best_of_each_image(ctx, ctx.op("Concat", *columns, axis=1), block.get("keep_top_k", -1))
    top = ctx.op("Unsqueeze", rows, [0, 1])
    top.shape, top.dtype = ir.Shape([1, 1, f"{ctx.layer.tops[0]}_rows", 7]), _FLOAT
    return top


def _decoded(ctx: ConversionContext, block: Message) -> ir.Value:
    """Each prior box moved by its offsets, as batch x priors x corners. Follows DecodeBBox."""
    count = count_priors(ctx.node.bottoms)
    first = ctx.op("Reshape", ctx.cut(ctx.bottoms[2], {0: (0, 1)}), [2, count, 4])
    priors, offsets = ctx.cut(first, {0: (0, 1)}), ctx.op("Reshape", ctx.bottom, [0, count, 4])
    if not block.get("variance_encoded_in_target"):
        offsets = ctx.op("Mul", offsets, ctx.cut(first, {0: (1, 2)}))
    code = block.get("code_type", "CORNER")
    if code == "CORNER":
        return ctx.op("Add", priors, offsets)
    low, high = _halves(ctx, priors)
    sides = ctx.op("Sub", high, low)
    if code == "CORNER_SIZE":
        return ctx.op("Add", priors, ctx.op("Mul", offsets, ctx.op("Concat", sides, sides, axis=2)))
    shift, growth = _halves(ctx, offsets)
    centres = ctx.op("Add", ctx.op("Mul", shift, sides), ctx.affine(ctx.op("Add", low, high), 0.5))
    reach = ctx.op("Mul", ctx.op("Exp", growth), ctx.affine(sides, 0.5))
    return ctx.op("Concat", ctx.op("Sub", centres, reach), ctx.op("Add", centres, reach), axis=2)


def _halves(ctx: ConversionContext, boxes: ir.Value) -> tuple[ir.Value, ir.Value]:
    return ctx.cut(boxes, {2: (0, 2)}), ctx.cut(boxes, {2: (2, 4)})


def _candidates(ctx: ConversionContext, block: Message) -> ir.Value:
    """Scores as batch x classes x priors, with minus infinity for the background and past each class's top_k."""
    count, classes = count_priors(ctx.node.bottoms), block.get("num_classes")
    scores = ctx.op("Transpose", ctx.op("Reshape", ctx.bottoms[1], [0, count, classes]), perm=[0, 2, 1])
    background = block.get("background_label_id", 0)
    penalty = computed((classes, 1), lambda: np.where(np.arange(classes) == background, -inf, 0))
    scores = ctx.op("Add", scores, ctx.weight(penalty, "background"))
    most = block.child("nms_param").get("top_k", -1)
    if not 0 <= most < count:
        return scores
    best, places = ctx.graph.ops("TopK", 2, scores, ctx.graph.constant([most]), name=ctx.layer.name)
    return ctx.op("ScatterElements", ctx.op("Min", scores, -inf), places, best, axis=2)


def _best_of_each_image(ctx: ConversionContext, found: ir.Value, most: int) -> ir.Value:
    """At most `most` rows of each image, in their order. With none at all, each image gets a row of -1."""
    batch = ctx.op("Cast", ctx.op("Squeeze", ctx.op("Shape", ctx.bottom, end=1)), to=_FLOAT)
    images = ctx.op("Unsqueeze", ctx.op("Range", 0.0, batch, 1.0), [1])
    rows = ctx.op("Concat", found, ctx.op("Pad", images, [0, 0, 0, 6], -1.0), axis=0)
    owners, labels, scores = (ctx.op("Gather", rows, column, axis=1) for column in range(3))
    wanted = ctx.op("Xor", ctx.op("Less", labels, 0.0), ctx.op("Greater", ctx.op("Size", found), 0))
    if most >= 0:
        own = ctx.op("And", ctx.op("Equal", images, owners), wanted)  # images x rows
        ranked = ctx.op("Where", own, scores, -inf)
        count = ctx.op("Min", ctx.op("Shape", rows, end=1), [max(most, 1)])
        best, places = ctx.graph.ops("TopK", 2, ranked, count, name=ctx.layer.name)
        kept = ctx.op("ScatterElements", ctx.op("Min", ranked, -inf), places, best, axis=1)
        wanted = ctx.op("Greater", ctx.op("ReduceMax", kept, axes=[0], keepdims=0), -inf)
    return ctx.op("Compress", rows, wanted, axis=0)
