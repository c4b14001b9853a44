"""A Caffe net in phase TEST as an ONNX graph."""

from __future__ import annotations

from math import prod

import numpy as np
import onnx_ir as ir

from netfit.errors import SettingError
from netfit.formats.caffe.caffemodel import read_weights
from netfit.formats.caffe.conversions import CONVERSIONS
from netfit.formats.caffe.conversions.context import ConversionContext
from netfit.formats.caffe.graph import Node, infer_shapes, sources_of
from netfit.formats.caffe.inputs import size_inputs
from netfit.formats.caffe.network import LayerSpec, Network
from netfit.formats.caffe.sources import SOURCE_KINDS
from netfit.formats.caffe.wiring import active_layers, wire
from netfit.formats.model import Lowering, Model
from netfit.formats.onnx.builder import GraphBuilder, Role, Weight, computed, find_weights, random
from netfit.units import format_names

_ROLES = {"Scale": Role.SCALE, "Normalize": Role.SCALE, "PReLU": Role.SLOPE, "Bias": Role.BIAS}


def lower(model: Model[Network], request: Lowering) -> ir.Model:
    """The outputs are the blobs that no layer reads, in the order they are made."""
    if request.decode:
        raise SettingError("decode: a Caffe net has no YOLO heads to decode; leave it out")
    instance = model.network.instance(training=False)
    sizes = size_inputs(sources_of(wire(instance), request.input), request.input, None)
    layers = active_layers(instance)
    for layer in layers:
        _check_convertible(layer)
    nodes = infer_shapes(layers, sizes)
    path = find_weights(model, request, ".caffemodel") if any(node.params for node in nodes) else None
    weights = read_weights(path, nodes) if path else {}
    graph = GraphBuilder(instance.net.message.get("name", model.name))
    batch = next(iter(sizes.values()), ())[:1]
    read = {name for layer in layers if layer.kind != "Silence" for name in layer.bottoms}
    values: dict[str, ir.Value] = {}
    unread: set[str] = set()
    for index, node in enumerate(nodes):
        layer = node.layer
        if layer.kind in SOURCE_KINDS:
            for top, shape in zip(layer.tops, node.tops, strict=True):
                if top in read and shape is not None:
                    free = bool(batch) and shape[:1] == batch
                    values[top] = graph.input(top, shape[1:] if free else shape, batch=free)
            continue
        if layer.kind != "Silence":
            params = [weights[index, slot] if path else _random_weight(node, slot) for slot in range(len(node.params))]
            bottoms = [values[name] for name in layer.bottoms]
            made = CONVERSIONS[layer.kind](ConversionContext(graph, node, bottoms, params))
            values.update(zip(layer.tops, [made] if isinstance(made, ir.Value) else made, strict=True))
        unread.difference_update(layer.bottoms)
        unread.update(layer.tops)
    if not unread:
        raise instance.net.message.error("no layer's top is left as an output, so there is nothing to convert")
    for name in filter(unread.__contains__, values):
        graph.output(values[name], name)
    return graph.build()


def _check_convertible(layer: LayerSpec) -> None:
    if layer.kind == "Silence" or (layer.has_rules and layer.kind in SOURCE_KINDS and layer.kind != "DummyData"):
        return
    if layer.kind.endswith(("Accuracy", "Evaluate", "Loss")):
        raise layer.error("is for training and cannot be converted; pass the deploy prototxt, which has none")
    if layer.kind not in CONVERSIONS or not layer.has_rules:
        raise layer.error("cannot be converted to ONNX; cut the net before it, and do that step in your own code")
    if layer.block("dropout_param").get("sample_weights_test"):
        raise layer.error("drops values at random in TEST too, so it cannot be converted; remove sample_weights_test")
    if unknown_fields := layer.message.unknown_fields:
        raise layer.error(
            f"cannot be converted, since what {format_names(unknown_fields, 3):.200} does is not known; "
            "remove that if it does not change the results"
        )


def _random_weight(node: Node, slot: int) -> Weight:
    seed = node.layer.param(slot).name or f"{node.layer.name}.{slot}"
    kind, shape = node.layer.kind, node.params[slot]
    if kind == "BatchNorm":
        return (
            computed(shape, lambda: np.ones(1)) if slot == 2 else random(shape, (Role.MEAN, Role.VARIANCE)[slot], seed)
        )
    if slot or kind in _ROLES:
        return random(shape, Role.BIAS if slot else _ROLES[kind], seed)
    transposed = kind == "InnerProduct" and node.layer.block("inner_product_param").get("transpose")
    fan_in = 1 if kind == "Embed" else shape[0] if transposed else prod(shape[1:])
    return random(shape, Role.KERNEL, seed, fan_in=fan_in)
