"""The most that one of ONNX Runtime's CPU kernels takes beside its inputs and results. It is modelled, not exact."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from netfit.formats.onnx.folding import attribute_values
from netfit.formats.onnx.shapes import Info
from netfit.shapes import Shape

_NO_SCRATCH = {"Abs", "Add", "Cast", "Clip", "Concat", "Div", "Erf", "Exp", "Expand", "Gather", "Identity", "LeakyRelu"}
_NO_SCRATCH |= {"Mul", "Neg", "Relu", "Reshape", "Shape", "Sigmoid", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Tanh"}
_NO_SCRATCH |= {"Unsqueeze"}
"""These write their results straight from their inputs, unless they compute in another type than they store."""

_RECORD_BYTES = {"Unique": 256, "NonMaxSuppression": 16, "NonZero": 16, "TopK": 16}
"""For each value of the inputs: the nodes of a std::map, or lists of indices."""


def scratch_bytes(node: ir.Node, infos: Mapping[ir.Value, Info]) -> int:
    """As much again as it reads and makes, and what kernels of its kind are known to add."""
    given = [infos.get(value, Info()) for value in node.inputs if value is not None]
    made = [infos.get(value, Info()) for value in node.outputs]
    widened = any(info.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) for info in (*given, *made))
    if node.op_type in _NO_SCRATCH and not widened:
        return 0
    shapes = [info.shape or () for info in (*given, *made[:1])]
    if node.op_type in ("Conv", "ConvTranspose") and not widened and len(shapes) > 2 and 2 < len(shapes[0]) < 6:
        # MlasConvPrepare gathers a whole sample only if it has fewer places than there are filters.
        few = min(math.prod(shapes[-1][2:]), math.prod(shapes[1][:1]))
        places = few if node.op_type == "Conv" else math.prod(shapes[0][2:])
        return 4 * places * math.prod(shapes[1][1:]) + given[1].size
    copies = sum(info.size for info in (*given, *made)) * (2 if widened else 1)
    records = _RECORD_BYTES.get(node.op_type, 0) * sum(map(math.prod, shapes))
    return copies + records + 4 * _working_floats(node, [shape for shape in shapes if len(shape) > 2])


def _working_floats(node: ir.Node, shapes: Sequence[Shape]) -> int:
    """`shapes` are those of more than two axes, among the inputs and then the first result."""
    kind = node.op_type
    if "Conv" in kind and len(shapes) > 2:  # Every tap at every place of one sample.
        return math.prod(shapes[0 if "Transpose" in kind else -1][2:]) * math.prod(shapes[1][1:])
    if kind in ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM") and len(shapes) > 1:  # Every gate at every step.
        return 2 * math.prod(shapes[0][:2]) * shapes[1][0] * max(shapes[1][1:])
    if "Attention" in kind and shapes:  # The scores, and the mask spread out to match them.
        given = attribute_values(node)
        heads = shapes[0][1] if len(shapes[0]) == 4 else int(given.get("q_num_heads", given.get("num_heads", 1)))
        keys = max(shape[-2] for shape in shapes) + max((each[-2] for each in shapes[1:] if len(each) == 4), default=0)
        return shapes[0][0] * (heads + 1) * shapes[0][-2] * keys
    return 0


def most_result_bytes(node: ir.Node, inputs: Sequence[Info]) -> int | None:
    """The most that a node makes whose results' sizes depend on its inputs' values; None if there is no telling."""
    shapes = [info.shape or () for info in inputs]
    if node.domain or not shapes:
        return None
    if node.op_type == "NonZero":
        return 8 * max(len(shapes[0]), 1) * math.prod(shapes[0])
    if node.op_type == "NonMaxSuppression":
        return 24 * math.prod(shapes[1])
    if node.op_type in ("Compress", "Slice", "Split", "TopK", "Unique"):
        return 32 * math.prod(shapes[0])
    return None
