"""A network with its shapes inferred and its matrices shared, whatever the device, the threads and the batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from netfit.formats.cntk import axes, geometry
from netfit.formats.cntk.geometry import Geometry
from netfit.formats.cntk.network import INPUT, PARAMETER, InvalidNodeError, Network, Node, Tensor
from netfit.formats.cntk.rules import BINARY, RULES, UNARY, Minibatch
from netfit.formats.cntk.shapes import ONE_SAMPLE, Tensors, infer, with_inputs
from netfit.runtimes import Layer
from netfit.runtimes.cntk import lifetimes
from netfit.runtimes.cntk.matrix_pool import Request
from netfit.runtimes.cntk.options import CntkSettings
from netfit.shapes import InputSpec, Shape

_SPARSE_INDEX_BYTES = 8
"""A row and a column index, for the one non-zero value that a sparse sample is taken to have."""


class WindowedNode(NamedTuple):
    """A convolution or a pooling."""

    node: Node
    layer: int | None
    geometry: Geometry
    data: Tensor
    trains_kernel: bool
    trains_data: bool


@dataclass(frozen=True, eq=False)
class CompiledNetwork:
    """What CNTK knows of a network after CompileNetwork and AllocateAllMatrices."""

    network: Network
    """With a loss after each output, in training."""
    tensors: Tensors
    layer_of: Mapping[int, int]
    """By node. A weight belongs to the first layer that reads it; the loss belongs to none."""
    windowed: list[WindowedNode]
    _layers: list[tuple[Layer, Tensor | None]]
    matrices: list[list[Request]]

    def leaves(self, *ops: str) -> Iterator[tuple[int | None, Tensor]]:
        """The layer and tensor of each leaf of these kinds."""
        for index, node in enumerate(self.network.nodes):
            if node.op in ops and node.saved:
                yield self.layer_of.get(index), node.saved

    def layers(self, minibatch: Minibatch) -> list[Layer]:
        return [
            layer._replace(shape=tensor and (*minibatch[: tensor.dynamic], *tensor.shape[::-1]))
            for layer, tensor in self._layers
        ]


def size_of(tensor: Tensor, minibatch: Minibatch = ONE_SAMPLE) -> int:
    sample = tensor.element_size + _SPARSE_INDEX_BYTES if tensor.sparse else tensor.element_size * tensor.elements
    return sample * minibatch.samples(tensor.dynamic)


def minibatch_of(settings: CntkSettings) -> Minibatch:
    return Minibatch(settings.batch or 1, settings.options.sequence_length or 1)


def sized(network: Network, spec: InputSpec | None) -> Network:
    """`with_inputs`, remembered."""
    return _sized(network, tuple(spec.items()), None) if isinstance(spec, Mapping) else _sized(network, (), spec)


@functools.lru_cache(maxsize=16)
def _sized(network: Network, named: tuple[tuple[str, Shape], ...], bare: Shape | None) -> Network:
    return with_inputs(network, dict(named) or bare)


def compile_for(network: Network, settings: CntkSettings) -> CompiledNetwork:
    network, minibatch = sized(network, settings.input), minibatch_of(settings)
    if not any(node.op == "UnpackBatch" for node in network.nodes):
        minibatch = minibatch._replace(batch=1)
    return _compile(network, minibatch, settings.training)


@functools.lru_cache(maxsize=8)
def _compile(network: Network, minibatch: Minibatch, training: bool) -> CompiledNetwork:
    own = [index for index, node in enumerate(network.nodes) if not node.is_weight]
    layer_of = {index: layer for layer, index in enumerate(own)}
    for index in own:
        for read in network.nodes[index].inputs:
            layer_of.setdefault(read, layer_of[index])
    tensors = infer(network, minibatch)
    if training:
        network = _with_loss(network, tensors)
    needs = lifetimes.needs_gradient(network) if training else [False] * len(network.nodes)
    windowed = list(_windowed(network, tensors, layer_of, needs))
    parameters = [0] * len(own)
    for index, layer in layer_of.items():
        if network.nodes[index].op == PARAMETER and (tensor := tensors[index]):
            parameters[layer] += tensor.elements
    layers = [
        (Layer(node.name, node.op, None, parameters[layer], _flops(node, tensors, index)), tensors[index])
        for layer, index in enumerate(own)
        for node in [network.nodes[index]]
    ]
    matrices = lifetimes.matrices(network, tensors, needs)
    return CompiledNetwork(network, tensors, layer_of, windowed, layers, matrices)


def _with_loss(network: Network, tensors: Tensors) -> Network:
    """A saved model has no loss. Squared error stands in for it: labels, a difference and a square for each output."""
    nodes, outputs = list(network.nodes), list(network.outputs)
    for name, index in network.outputs:
        if tensor := tensors[index]:
            labels = len(nodes)
            nodes += [
                Node("labels", INPUT, saved=tensor),
                Node("error", "Minus", (index, labels)),
                Node("square", "ElementTimes", (labels + 1, labels + 1)),
                Node("loss", "SumAll", (labels + 2,)),
            ]
            tensors += [tensor, tensor, tensor, Tensor(())]
            outputs.append((f"{name} loss", labels + 3))
    return replace(network, nodes=tuple(nodes), outputs=tuple(outputs))


def _windowed(
    network: Network, tensors: Tensors, layer_of: Mapping[int, int], needs: list[bool]
) -> Iterator[WindowedNode]:
    for index, node in enumerate(network.nodes):
        inputs = [tensor for read in node.inputs if (tensor := tensors[read])]
        if node.op not in ("Convolution", "Pooling", "Unpooling") or len(inputs) < len(node.inputs):
            continue
        position = 0 if node.op == "Pooling" else 1
        data = inputs[position]
        try:
            if node.op == "Convolution":
                windows = geometry.convolution(node, inputs[0].shape, data.shape)
            else:
                windows = geometry.pooling(node, data.shape)
        except InvalidNodeError as error:
            raise network.refusal(node, error) from None
        yield WindowedNode(node, layer_of[index], windows, data, needs[node.inputs[0]], needs[node.inputs[position]])


def _flops(node: Node, tensors: Tensors, index: int) -> int | None:
    if node.is_leaf:
        return 0
    inputs = [tensor for read in node.inputs if (tensor := tensors[read])]
    result = tensors[index]
    if not result or node.op not in RULES or len(inputs) < len(node.inputs):
        return None
    match node.op:
        case "Convolution":
            windows = geometry.convolution(node, inputs[0].shape, inputs[1].shape)
            return 2 * windows.window * math.prod(windows.result)
        case "Times" | "TransposeTimes":
            inner = 1 if inputs[1].sparse else axes.product(node, inputs[0].shape, inputs[1].shape).inner
            return 2 * inner * result.elements
        case "Pooling":
            return geometry.pooling(node, inputs[0].shape).window * result.elements
        case "OptimizedRNNStack":
            return 2 * inputs[1].elements
    return result.elements * (2 if node.op == "BatchNormalization" else node.op in (*UNARY, *BINARY))
