"""One node's outputs from its inputs, by onnx-shape-inference's rule for its domain and opset."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from netfit import limits
from netfit.formats.onnx.folding import attribute_values, fold
from netfit.formats.onnx.tensors import byte_size
from netfit.formats.onnx.weights import Array, Weight
from netfit.shapes import Shape

OPEN = -1
"""An axis whose size a rule cannot give."""

_MOST_INTEGERS, _MOST_FLOATS = 512, 8
_GEMM_OF_ANY_RANK = 29
_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Where", "Max", "Min", "Sum", "Mean", "PRelu", "Expand"}

# ONNX Runtime's operators that lack a right rule of their own, and the standard ones whose shapes they share.
_LIKE = {"FusedConv": "Conv", "QuantizeLinear": "QuantizeLinear", "DequantizeLinear": "DequantizeLinear"}
_LIKE |= {"DynamicQuantizeMatMul": "MatMul", "MatMulIntegerToFloat": "MatMul", "FusedGemm": "Gemm"}
_LIKE |= {"QLinearAveragePool": "AveragePool", "QLinearGlobalAveragePool": "GlobalAveragePool"}


class Info(NamedTuple):
    """What is known of a tensor without running the model."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    data: bytes | None = None
    """Its values, if it is small and does not depend on the input's values."""
    items: tuple[Info, ...] | None = None
    """The tensors of a sequence, whose `shape` then counts all their elements."""

    @property
    def size(self) -> int:
        """Bytes; 0 if unknown."""
        return 0 if self.shape is None else byte_size(self.dtype or ir.DataType.FLOAT, self.shape)

    @property
    def values(self) -> Array | None:
        if self.data is None or self.dtype is None:
            return None
        return np.frombuffer(self.data, self.dtype.numpy()).reshape(self.shape or ())

    @property
    def complete(self) -> bool:
        return self.shape is not None and OPEN not in self.shape


def constant_info(tensor: ir.TensorProtocol) -> Info:
    info = Info(tensor.dtype, tuple(tensor.shape.numpy()))
    if isinstance(tensor, Weight) or not _followed(info):
        return info
    return info._replace(data=tensor.numpy().tobytes())


def _followed(info: Info) -> bool:
    if info.shape is None or info.dtype in (None, ir.DataType.STRING) or not info.complete:
        return False
    whole = info.dtype in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
    return math.prod(info.shape) <= (_MOST_INTEGERS if whole else _MOST_FLOATS)


class Rules:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        registry.collect()

    def infer(self, node: ir.Node, inputs: Sequence[Info | None]) -> list[Info]:
        """Raises ValueError, or whatever the library does, if the inputs do not suit the node."""
        if not node.domain and "Sequence" in node.op_type and node.op_type != "ReverseSequence":
            return [_sequence_rule(node, inputs), *[Info()] * len(node.outputs)][: len(node.outputs)]
        if not node.domain and node.op_type == "Gemm" and self._opsets.get("", 0) >= _GEMM_OF_ANY_RANK:
            return [_general_product(attribute_values(node), *(info or Info() for info in inputs[:2]))]
        outputs = self._shapes(node, inputs)
        if not node.domain:
            outputs = _corrected(node, inputs, outputs)
            _check(node, inputs, outputs)
            if outputs and all(map(_followed, outputs)):
                return _with_values(node, inputs, outputs)
        return outputs

    def _shapes(self, node: ir.Node, inputs: Sequence[Info | None]) -> list[Info]:
        domain, kind, version = node.domain, node.op_type, self._opsets.get(node.domain, 1)
        if domain == "com.microsoft" and kind in _LIKE and not attribute_values(node).get("channels_last"):
            domain, kind, version = "", _LIKE[kind], 13
        if not domain and version < 10 and kind in ("Slice", "TopK"):
            given = attribute_values(node)
            moved = (given[name] for name in ("starts", "ends", "axes", "k") if name in given)
            inputs, version = (
                [*inputs, *(constant_info(ir.Tensor(np.array(each, np.int64, ndmin=1))) for each in moved)],
                10,
            )
        rule = registry.get(domain, kind, version=version if domain else max(version, 8))
        if rule is None:
            return [Info()] * len(node.outputs)
        stand_in = ir.Node(
            domain, kind, map(_as_value, inputs), node.attributes.values(), num_outputs=len(node.outputs)
        )
        rule(ShapeInferenceContext(self._opsets), stand_in)
        return [Info(value.dtype, _as_shape(value.shape)) for value in stand_in.outputs]


def _as_value(info: Info | None) -> ir.Value | None:
    if info is None:
        return None
    values = info.values
    return ir.Value(
        shape=None if info.shape is None else ir.Shape(info.shape),
        type=None if info.dtype is None else ir.TensorType(info.dtype),
        const_value=None if values is None else ir.Tensor(values, info.dtype),
    )


def _as_shape(shape: ir.Shape | None) -> Shape | None:
    if shape is None:
        return None
    dims = tuple(shape)
    sizes = [dim for dim in dims if isinstance(dim, int)]
    if len(dims) > limits.RANK:
        raise ValueError(f"its output would have {len(dims)} axes, past the limit of {limits.RANK}")
    if min(sizes, default=0) < 0:
        raise ValueError(f"its output would be {shape}")
    if math.prod(size or 1 for size in sizes) > limits.SIZE_BYTES:
        raise ValueError(f"its output would have over {limits.SIZE_BYTES:.0e} values, which is past netfit's limit")
    return tuple(dim if isinstance(dim, int) else OPEN for dim in dims)


def _general_product(given: Mapping[str, Any], left: Info, right: Info) -> Info:
    """The library's rule for Gemm takes matrices alone."""
    if left.shape is None or right.shape is None:
        return Info(left.dtype)
    *rows, inner = (*left.shape[:-2], *left.shape[-2:][::-1]) if given.get("transA") else left.shape
    depth, columns = right.shape[::-1] if given.get("transB") else right.shape
    if inner != depth:
        raise ValueError("their inner sizes differ")
    return Info(left.dtype, (*rows, columns))


def _corrected(node: ir.Node, inputs: Sequence[Info | None], outputs: list[Info]) -> list[Info]:
    """Where ONNX's own node tests show the library's rule to be wrong. Each case concerns the last output."""
    kind, given = node.op_type, attribute_values(node)
    shape = outputs[-1].shape if outputs else None
    if shape is None:
        return outputs
    if kind == "MelWeightMatrix":  # The library gives its first two inputs, the mel bins and the transform's length.
        shape = (OPEN if shape[1] == OPEN else shape[1] // 2 + 1, shape[0])
    elif kind == "CausalConvWithState" and len(outputs) == 2 and shape[-1] != OPEN:
        shape = (*shape[:-1], shape[-1] * given.get("dilation", 1))
    elif kind == "Resize" and given.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        shape = _in_proportion(given, inputs) or shape
    return [*outputs[:-1], outputs[-1]._replace(shape=shape)]


def _in_proportion(given: Mapping[str, Any], inputs: Sequence[Info | None]) -> Shape | None:
    """One scale for all the resized axes. The results round to the nearest, where the library rounds down."""
    data, target = inputs[0], inputs[3] if len(inputs) > 3 else None
    if data is None or data.shape is None or target is None or target.values is None:
        return None
    axes = [axis % len(data.shape) for axis in given.get("axes", range(len(data.shape)))]
    pick = min if given["keep_aspect_ratio_policy"] == "not_larger" else max
    scale = pick(size / data.shape[axis] for axis, size in zip(axes, target.values.tolist(), strict=True))
    return tuple(int(scale * size + 0.5) if axis in axes else size for axis, size in enumerate(data.shape))


def _check(node: ir.Node, inputs: Sequence[Info | None], outputs: Sequence[Info]) -> None:
    """Mismatches that the library passes over, and that a wrong input size commonly causes."""
    kind, shapes = node.op_type, [info.shape for info in inputs if info and info.shape is not None]
    if len(shapes) < 2 or not outputs:
        return
    result, given = outputs[0].shape, attribute_values(node)
    if kind in _BROADCASTING and result is None and (kind != "Expand" or (inputs[1] and inputs[1].data is not None)):
        raise ValueError("they cannot be broadcast together")
    if result is None or OPEN in result:
        return
    if kind == "Concat":
        axis = given["axis"] % len(result)
        if len({shape[:axis] + shape[axis + 1 :] for shape in shapes if math.prod(shape)}) > 1:
            raise ValueError("they differ along an axis that is not joined")
    elif kind == "Reshape" and math.prod(result) != math.prod(shapes[0]):
        raise ValueError(f"it cannot be reshaped to {list(result)}")
    elif kind == "Conv" and (shapes[0][1] != shapes[1][1] * given.get("group", 1) or 0 in result[1:]):
        raise ValueError("the input has other channels than the kernel, or is smaller than it")
    elif kind in ("Gemm", "MatMul"):
        rows = shapes[1][-1] if given.get("transB") else shapes[1][-2:][0]
        if shapes[0][0 if given.get("transA") else -1] != rows:
            raise ValueError("their inner sizes differ")


def _with_values(node: ir.Node, inputs: Sequence[Info | None], outputs: list[Info]) -> list[Info]:
    values: Sequence[object] | None = None
    if node.op_type in ("Shape", "Size") and inputs[0] and inputs[0].shape is not None:
        given = attribute_values(node)
        shape = inputs[0].shape[given.get("start") : given.get("end")]
        values = [shape if node.op_type == "Shape" else math.prod(shape)]
    elif all(info is None or info.data is not None for info in inputs[: 1 if node.op_type == "CastLike" else None]):
        with np.errstate(all="ignore"):
            values = fold(node, [info and info.values for info in inputs], [info.shape or () for info in outputs])
    if values is None:
        return outputs
    return [holding(info, each) for info, each in zip(outputs, values, strict=True)]


def holding(info: Info, values: object) -> Info:
    """`info` with its values known."""
    with np.errstate(all="ignore"):
        array = np.asarray(values).astype((info.dtype or ir.DataType.FLOAT).numpy())
    return info._replace(data=array.reshape(info.shape or ()).tobytes())


def sequence_of(items: Sequence[Info]) -> Info:
    dtype = items[0].dtype if items else ir.DataType.FLOAT
    return Info(dtype, (sum(math.prod(item.shape or ()) for item in items),), items=tuple(items))


def _sequence_rule(node: ir.Node, inputs: Sequence[Info | None]) -> Info:
    """The library knows a sequence's type but not its tensors' shapes."""
    kind, given, present = node.op_type, attribute_values(node), [info for info in inputs if info]
    if kind in ("SequenceEmpty", "SequenceConstruct"):
        return sequence_of(present)
    if kind == "SplitToSequence":
        return _split(present, given.get("axis", 0), given.get("keepdims", 1))
    items, last = present[0].items, present[-1].values
    if items is None:
        return Info(present[0].dtype)
    if kind == "SequenceLength":
        return holding(Info(ir.DataType.INT64, ()), len(items))
    if kind == "SequenceAt":
        return max(items, key=lambda item: item.size)._replace(data=None) if last is None else items[last.item()]
    if kind == "SequenceInsert":
        at = last.item() if len(present) > 2 and last is not None else len(items)
        return sequence_of([*items[:at], present[1], *items[at:]])
    if kind == "ConcatFromSequence":
        shape, axis = list(items[0].shape or ()), given["axis"]
        if given.get("new_axis"):
            shape.insert(axis % (len(shape) + 1), len(items))
        else:
            shape[axis] = sum((item.shape or ())[axis] for item in items)
        return Info(items[0].dtype, tuple(shape))
    return Info(present[0].dtype)


def _split(inputs: Sequence[Info], axis: int, keep: int) -> Info:
    data, split = inputs[0], inputs[1].values if len(inputs) > 1 else np.array(1)
    shape = data.shape or ()
    if split is None or shape[axis] > limits.LAYERS:
        return Info(data.dtype)
    axis %= len(shape)
    sizes = split.tolist() if split.ndim else [min(int(split), shape[axis] - at) for at in range(0, shape[axis], split)]
    if min(sizes, default=0) < 0:
        raise ValueError("a part would have a negative size")
    kept = keep or len(inputs) > 1
    return sequence_of([Info(data.dtype, (*shape[:axis], *[size] * kept, *shape[axis + 1 :])) for size in sizes])
