"""Rules for the nodes that transformers add: norms, GELU, embeddings, and the logic that makes masks."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from netfit.formats.onnx.weights import Array, Weight
from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.graph.node import Node, need
from netfit.inference_engine.graph.operators import Epilogue, Operator
from netfit.inference_engine.graph.tensors import Tensor
from netfit.units import MIB

_LOGIC = ("And", "Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual", "Not", "Or", "Where")
_LOGIC_TYPES = tuple(map(np.dtype, (np.bool_, np.int32, np.int64, np.float32)))
_LOOKUP_BYTES = MIB
"""A larger table is left in the file."""


def _normalization(node: Node) -> Iterator[Operator]:
    source = node.input()
    need(node.axis(node.get("axis", -1)) == len(source.shape) - 1)
    given = [position for position in (1, 2) if node.has(position)]
    need(given[:1] == [1] and all(node.input(position).shape == source.shape[-1:] for position in given))
    scale, *bias = map(node.constant, given)

    def affine() -> tuple[Array, Array | float]:
        return scale.numpy(), bias[0].numpy() if bias else 0.0

    yield ops.Normalize(
        **node.fields(),
        epsilon=node.get("epsilon", 1e-5),
        centred=node.node.op_type == "LayerNormalization",
        epilogue=Epilogue((affine,)),
    )


def _gelu(node: Node) -> Iterator[Operator]:
    need(node.get("approximate", "none") in ("none", "tanh"))
    yield ops.Activation(**node.fields(), function="GeluTanh" if node.get("approximate") == "tanh" else "Gelu")


def _logic(node: Node) -> Iterator[Operator]:
    kind, inputs = node.node.op_type, [node.filled(position) for position in range(len(node.node.inputs))]
    types = {each.dtype for each in inputs[kind == "Where" :]}
    need(len(types) == 1 and types <= {*_LOGIC_TYPES})
    need(kind not in ("And", "Not", "Or", "Where") or inputs[0].dtype == np.bool_)
    yield ops.Elementwise(**node.fields(*inputs), function=kind)


def _copy(node: Node) -> Iterator[Operator]:
    """Cast and Expand."""
    source, result = node.filled(0), node.result()
    need(source.dtype == result.dtype or {source.dtype, result.dtype} <= {*_LOGIC_TYPES})
    yield ops.Elementwise(**node.fields(source), function="Half" if node.get("to") == ir.DataType.FLOAT16 else "Copy")


def _triangle(node: Node) -> Iterator[Operator]:
    source, diagonal = node.filled(0), node.integers(1) or [0]
    need(len(source.shape) > 1 and source.dtype in _LOGIC_TYPES and abs(diagonal[0]) < 1 << 31)
    yield ops.Elementwise(
        **node.fields(source), function="Triu" if node.get("upper", 1) else "Tril", parameters=(diagonal[0],)
    )


def _constant_of_shape(node: Node) -> Iterator[Operator]:
    result, given = node.result(), node.get("value")
    need(given is None or given.size == 1)
    value = np.array(0 if given is None else given.numpy().item(), result.dtype)
    yield ops.Elementwise(
        **node.fields(Tensor(f"{result.name}/value", (), result.dtype, ir.Tensor(value))), function="Copy"
    )


def _gather(node: Node) -> Iterator[Operator]:
    data, indices, axis = node.filled(0), node.filled(1), node.axis(node.get("axis", 0))
    need(indices.dtype in (np.int32, np.int64))
    if axis == 0 and isinstance(data.source, Weight) and data.source.streams and data.size > _LOOKUP_BYTES:
        yield ops.Lookup(**node.fields(indices), table=data.source)
    else:
        yield ops.Gather(**node.fields(data, indices), axis=axis)


def _gather_elements(node: Node) -> Iterator[Operator]:
    data, indices, axis = node.filled(0), node.filled(1), node.axis(node.get("axis", 0))
    need(indices.dtype in (np.int32, np.int64) and len(indices.shape) == len(data.shape))
    need(all(a <= b for a, b in zip(indices.cut_to(axis, 1).shape, data.shape, strict=True)))
    yield ops.GatherElements(**node.fields(data, indices), axis=axis)


def _gather_tuples(node: Node) -> Iterator[Operator]:
    data, indices = node.filled(0), node.filled(1)
    need(indices.dtype == np.int64 and not node.get("batch_dims"))
    need(indices.shape and indices.shape[-1] <= len(data.shape))
    yield ops.GatherTuples(**node.fields(data, indices), axis=0)


def _range(node: Node) -> Iterator[Operator]:
    """Positions, as a constant. Its name says its values, since a weight of one name and shape outlives a plan."""
    result = node.result()
    need(result.dtype in (np.int32, np.int64))
    first, step = (int(node.constant(position).numpy().item()) for position in (0, 2))

    def elements(start: int, stop: int) -> Array:
        return (first + step * np.arange(start, stop)).astype(result.dtype)

    values = Weight(result.shape, elements, ir.DataType.from_numpy(result.dtype))
    constant = Tensor(f"{result.name}/{first}:{step}", result.shape, result.dtype, values)
    yield ops.Elementwise(**node.fields(constant), function="Copy")


RULES: dict[str, Callable[[Node], Iterator[Operator]]] = {
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _normalization),
    **dict.fromkeys(_LOGIC, _logic),
    **dict.fromkeys(("Cast", "Expand"), _copy),
    "ConstantOfShape": _constant_of_shape,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_tuples,
    "Gelu": _gelu,
    "Range": _range,
    "Trilu": _triangle,
}
