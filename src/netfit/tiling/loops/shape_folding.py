"""Taking a graph's arithmetic on shapes off its large tensors, which will no longer exist whole."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from netfit.tiling.analysis.cuts import used_results
from netfit.tiling.loops.emitter import Emitter, Integers, fresh_names
from netfit.tiling.loops.probes import Probes, Product


def fold_shapes(model: ir.Model, probes: Probes) -> None:
    """Give each Reshape a stored target, and work each Shape out from the inputs, wherever every probe agrees."""
    graph, emit = model.graph, Emitter(model.graph, fresh_names(model))
    inputs = {value.name: value for value in graph.inputs}
    places = {dim: (name, axis) for name, dims in probes.declared.items() for axis, dim in enumerate(dims or ())}

    @functools.cache
    def length(product: Product) -> Integers:
        dimensions = [emit.length(inputs[places[name][0]], places[name][1]) for name in product.dimensions]
        return emit.product([*dimensions, product.factor])

    nodes = [node for node in graph if not node.domain and node.inputs]
    for node in nodes:
        if node.op_type == "Reshape" and (target := _stored_target(node, probes)):
            node.replace_input_with(1, emit.value(np.array(target)))
            node.attributes.pop("allowzero", None)
    for node in nodes:
        if node.op_type == "Shape" and not node.outputs[0].is_graph_output() and (products := _products(node, probes)):
            node.outputs[0].replace_all_uses_with(emit.value(emit.vector([*map(length, products)])))
    graph.sort()
    remove_unused(graph)


def remove_unused(graph: ir.Graph) -> None:
    """Drop the nodes and the weights that nothing reads. A node with subgraphs is left."""
    for node in reversed(graph):
        if not used_results(node) and not any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values()):
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
            del graph.initializers[name]


def _stored_target(node: ir.Node, probes: Probes) -> list[int] | None:
    """In a target, 0 is the source's length at the same place, and one -1 is whatever is left."""
    source, given, result = node.inputs[0], node.inputs[-1], node.outputs[0]
    shape = probes.given.cuts.shape(result)
    if source is None or given is None or given.producer() is None or not shape or 0 in shape:
        return None
    rank, target = len(probes.given.cuts.shape(source) or ()), []
    for axis, size in enumerate(shape):
        if (lengths := probes.lengths(result, axis)) is None:
            return None
        copied = axis < rank and lengths == probes.lengths(source, axis)
        target.append(size if set(lengths) == {size} else 0 if copied else -1)
    return target if target.count(-1) < 2 else None


def _products(node: ir.Node, probes: Probes) -> list[Product] | None:
    source = node.inputs[0]
    if source is None or source.is_graph_input():
        return None
    axes = range(len(probes.given.cuts.shape(source) or ()))
    axes = axes[node.attributes.get_int("start") : node.attributes.get_int("end")]
    products = [product for axis in axes if (product := probes.product(source, axis))]
    return products if len(products) == len(axes) else None
