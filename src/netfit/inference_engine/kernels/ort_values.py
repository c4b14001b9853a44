"""ONNX's values as Python holds them, and one node run on them by ONNX Runtime.

A tensor is an array, of one of ml_dtypes' types where NumPy has none; a sequence is a list; an empty optional is None.
"""

from __future__ import annotations

import ctypes
import sys
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from netfit.formats.onnx.rules import constant_info, sequence_of
from netfit.formats.onnx.shapes import Info
from netfit.formats.onnx.weights import Array
from netfit.inference_engine.graph.ort_node import OrtNode, Port
from netfit.inference_engine.kernels.ort_fallback import open_session, refusing, runtime_for
from netfit.inference_engine.planning.allowances import OPEN_SESSIONS
from netfit.tiling.analysis.cuts import used_results

_ITEM_BYTES = 128
"""Python's object for an item of a sequence or a map."""


def size_of(value: Any) -> int:
    """Bytes."""
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(sys.getsizeof, value.flat)) if value.dtype.hasobject else 0)
    return sum(_ITEM_BYTES + size_of(each) for each in value) if isinstance(value, list | dict) else 0


def info_of(value: Any) -> Info:
    """The value as a shape rule takes it."""
    if isinstance(value, np.ndarray):
        return Info(ir.DataType.STRING, value.shape) if value.dtype.hasobject else constant_info(ir.Tensor(value))
    return sequence_of(list(map(info_of, value))) if isinstance(value, list) else Info()


def array_of(constant: ir.TensorProtocol) -> Array:
    """A constant's values, with text as str."""
    array = constant.numpy()
    return np.char.decode(array.astype(bytes), errors="replace").astype(object) if constant.dtype.is_string() else array


def as_declared(fed: Any, value: ir.Value) -> Any:
    """What the caller fed, with the type of element that the model declares."""
    if isinstance(fed, list):
        return [as_declared(each, value) for each in fed]
    return None if fed is None else np.asarray(fed, (value.dtype or ir.DataType.FLOAT).numpy())


class NodeRunner:
    """Keeps the sessions that were used last."""

    def __init__(self, model: ir.Model, threads: int) -> None:
        self._model, self._threads = model, threads
        self._open: OrderedDict[Hashable, Any] = OrderedDict()

    def run(self, node: ir.Node, given: Mapping[ir.Value, Any], types: Mapping[ir.Value, Info]) -> dict[ir.Value, Any]:
        """The results that are used. `types` tells the elements of an empty sequence."""
        inputs = {
            value: Port(_type_of(each, types.get(value, Info()).dtype or value.dtype), getattr(each, "shape", None))
            for value, each in given.items()
        }
        call = OrtNode(node, self._model, inputs, {}, used_results(node))
        session, runtime = self._session(call), runtime_for(node)
        with refusing(node):
            ports = dict(zip((port.name for port in session.get_inputs()), given.values(), strict=True))
            if any(_is_foreign(port.type) for port in session.get_outputs()):
                feeds = {name: _as_ort_value(runtime, each) for name, each in ports.items()}
                results: Sequence[Any] = list(map(_as_array, session.run_with_ort_values(None, feeds)))
            else:
                foreign = (port.name for port in session.get_inputs() if _is_foreign(port.type))
                results = session.run(None, ports | {name: _as_ort_value(runtime, ports[name]) for name in foreign})
        return dict(zip(call.results, results, strict=True))

    def _session(self, call: OrtNode) -> Any:
        if call.signature not in self._open:
            if len(self._open) >= OPEN_SESSIONS:
                self._open.popitem(last=False)
            self._open[call.signature] = open_session(call, self._threads)
        self._open.move_to_end(call.signature)
        return self._open[call.signature]


def _type_of(value: Any, element: ir.DataType | None) -> ir.TypeProtocol:
    if isinstance(value, list):
        return ir.SequenceType(_type_of(value[0] if value else None, element))
    if isinstance(value, np.ndarray):
        return ir.TensorType(ir.DataType.from_numpy(value.dtype))
    return ir.TensorType(element or ir.DataType.FLOAT)


def _is_foreign(kind: str) -> bool:
    """Whether ONNX Runtime's name for a type is that of a tensor which NumPy by itself cannot hold."""
    return kind.startswith(("tensor(bfloat", "tensor(float8", "tensor(float4", "tensor(float6")) or kind.endswith(
        ("int4)", "int2)")
    )


def _as_ort_value(runtime: Any, array: Array) -> Any:
    tensor = ir.Tensor(array)
    value, content = runtime.OrtValue.ortvalue_from_shape_and_type(array.shape, int(tensor.dtype)), tensor.tobytes()
    if content:
        ctypes.memmove(value.data_ptr(), content, min(len(content), value.tensor_size_in_bytes()))
    return value


def _as_array(value: Any) -> Array:
    size = value.tensor_size_in_bytes()
    content = ctypes.string_at(value.data_ptr(), size) if size else b""
    proto = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=content)
    return np.array(ir.serde.TensorProtoTensor(proto).numpy())
