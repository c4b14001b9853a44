"""A Darknet network and its .weights as an ONNX graph."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from netfit.errors import SettingError
from netfit.formats.darknet import heads
from netfit.formats.darknet.forward import FORWARD
from netfit.formats.darknet.network import Detection, Head, Layer, Network
from netfit.formats.darknet.nodes import Conversion, Nodes
from netfit.formats.darknet.shapes import SizedLayer, infer_shapes, input_dims
from netfit.formats.darknet.weights import StoredWeights, random_tensors
from netfit.formats.model import Lowering, Model
from netfit.formats.onnx.builder import GraphBuilder, find_weights


def lower(model: Model[Network], request: Lowering) -> ir.Model:
    """The outputs are the detection heads in layer order, or else the last layer before any [cost]."""
    network = model.network
    outputs = _output_layers(network)
    needed = _needed(network, outputs)
    for layer in network.layers:
        if layer.fork:
            raise network.error(layer, f"cannot be converted to ONNX: it is written for {layer.fork}; export it there")
        if layer.op is None or (layer.position in needed and layer.kind not in FORWARD):
            reason = "Darknet has no such layer" if layer.op is None else "it is recurrent, or only for training"
            raise network.error(layer, f"cannot be converted to ONNX: {reason}; export a network without it")
    shapes = infer_shapes(network, input_dims(network, request.input))
    for sized in shapes.layers:
        if isinstance(head := sized.layer.op, Head) and sized.input.c != head.channels:
            problem = f"cannot be converted to ONNX: it needs {head.channels} channels and gets {sized.input.c}"
            raise network.error(sized.layer, f"{problem}; set filters={head.channels} in the layer before it")
    path = find_weights(model, request, ".weights")
    graph = GraphBuilder(model.name)
    tensors = StoredWeights(path, shapes).tensors if path else random_tensors
    whole = Conversion(graph, shapes, graph.input("input", shapes.input.shape), tensors)
    for index in sorted(needed):
        sized = shapes.layers[index]
        op = Nodes(whole, sized)
        if index - 1 in sized.layer.inputs:
            op.refuse_if(network.layers[index - 1].kind == "region", "it follows a [region], which Darknet reorders")
        whole.outputs[index] = FORWARD[sized.layer.kind](op, sized.layer.op)
    ends = [shapes.layers[layer.position] for layer in outputs]
    if request.decode:
        _add_boxes(whole, ends)
    else:
        _add_outputs(whole, ends)
    return graph.build()


def _output_layers(network: Network) -> list[Layer]:
    found = [layer for layer in network.layers if isinstance(layer.op, Head)]
    return found or [next((layer for layer in reversed(network.layers) if layer.kind != "cost"), network.layers[0])]


def _needed(network: Network, outputs: Sequence[Layer]) -> set[int]:
    """The layers that the outputs depend on; a branch that serves only training is left out."""
    needed = {layer.position for layer in outputs}
    for layer in reversed(network.layers):
        if layer.position in needed:
            needed.update(layer.inputs)
    return needed


def _add_outputs(whole: Conversion, ends: Sequence[SizedLayer]) -> None:
    for sized in ends:
        value, shape = whole.outputs[sized.layer.position], sized.passed.shape
        if len(shape) == 1:
            shape = (*shape, 1, 1)
            value = Nodes(whole, sized).reshape(value, shape)
        whole.graph.output(value, sized.layer.name, shape)


def _add_boxes(whole: Conversion, ends: Sequence[SizedLayer]) -> None:
    found = [(Nodes(whole, each), each.layer.op) for each in ends if isinstance(each.layer.op, Head | Detection)]
    if not found:
        name = whole.shapes.network.source.name
        raise SettingError(f"decode: {name} has no [yolo], [region] or [detection] layer; leave --decode out")
    for op, head in found:
        op.refuse_if(
            head.classes != found[0][1].classes, "its classes differ from the first head's, so they cannot be joined"
        )
    boxes, scores = zip(*(heads.decode(op, head) for op, head in found), strict=True)
    last = found[-1][0]
    whole.graph.output(last.join(list(boxes)), "boxes")
    whole.graph.output(last.join(list(scores)), "scores")
