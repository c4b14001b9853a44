"""Where a tiled model keeps each weight: in its main graph, in a loop's body, or in a second file. None is copied."""

from __future__ import annotations

import onnx_ir as ir

from netfit.formats.onnx.skeleton import INLINE_BYTES
from netfit.formats.onnx.tensors import EXTERNAL
from netfit.formats.onnx.weights import Weight
from netfit.formats.onnx.writer import PROTOBUF_BYTES

_READ_LOCALLY = ("Conv", "BatchNormalization")
"""ONNX Runtime's nchwc_transformer.cc leaves a node in the slow layout unless its weights are in the node's graph."""
_MOST_MOVED = 1 << 30
"""A body is part of its node, and protobuf limits that to 2 GB."""


def has_external_weights(model: ir.Model) -> bool:
    """Whether the model keeps weights in a second file, which a runtime maps and need not read."""
    return any(value.const_value.meta.get(EXTERNAL) for value in model.graph.initializers.values() if value.const_value)


def place_weights(model: ir.Model) -> None:
    """Also marks each weight as it will be written, so that an estimate of `model` is one of its file."""
    external = has_external_weights(model)
    _move_into_bodies(model.graph)
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(weight := value.const_value, Weight):
                value.const_value = weight.reshaped(weight.dims)
                value.const_value.meta[EXTERNAL] = external and graph is model.graph


def _move_into_bodies(main: ir.Graph) -> None:
    """Matrices stay in the main graph, where a runtime packs them just as well and loads them with fewer copies."""
    total = sum(value.const_value.nbytes for value in main.initializers.values() if value.const_value)
    room = _MOST_MOVED if total <= PROTOBUF_BYTES else 0
    for node in reversed(main):
        # Between a weight and its reader, these are fused or dropped only within one graph.
        stored = all(value is None or value.is_initializer() for value in node.inputs)
        if node.op_type in ("DequantizeLinear", "Identity") and stored and (body := _sole_body(node.outputs[0], main)):
            main.remove(node)
            body.insert_before(body[0], node)
    for name, value in list(main.initializers.items()):
        body, size = _sole_body(value, main), value.const_value.nbytes if value.const_value is not None else 0
        wanted = size <= INLINE_BYTES or any(node.op_type in _READ_LOCALLY for node in value.consumers())
        if body is not None and wanted and size <= room:
            room -= size
            del main.initializers[name]
            body.register_initializer(value)


def _sole_body(value: ir.Value, main: ir.Graph) -> ir.Graph | None:
    graphs = {node.graph for node in value.consumers()}
    private = len(graphs) == 1 and main not in graphs and not (value.is_graph_input() or value.is_graph_output())
    return graphs.pop() if private else None
