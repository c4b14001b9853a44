"""Every node's output, for the inputs as saved or at another size."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from netfit import limits
from netfit.errors import FileError, SettingError, suggestion
from netfit.formats.cntk import geometry
from netfit.formats.cntk.network import INPUT, SECOND_OUTPUT, InvalidNodeError, Network, Node, Tensor
from netfit.formats.cntk.rules import RULES, Minibatch, output
from netfit.shapes import InputSpec, Shape
from netfit.units import format_shape

Tensors: TypeAlias = list[Tensor | None]
"""By node; None where an unknown op hides the shape."""

ONE_SAMPLE = Minibatch()
_LOOP_PASSES = 16
_CHECK_IN_CNTK = "; check that CNTK itself can evaluate the model"


def inputs_of(network: Network) -> dict[str, int]:
    """The input nodes by name, which is made unique."""
    found: dict[str, int] = {}
    for index, node in enumerate(network.nodes):
        if node.op == INPUT:
            found[f"{node.name}_{index}" if node.name in found else node.name] = index
    return found


def declared(node: Node) -> Tensor:
    """A leaf's tensor."""
    assert node.saved is not None
    return node.saved


def has_free_input(network: Network) -> bool:
    """Whether the file leaves the size of an input open."""
    return any(min(declared(network.nodes[index]).shape, default=1) < 1 for index in inputs_of(network).values())


def with_inputs(network: Network, spec: InputSpec | None) -> Network:
    """The network as it would be built for other input sizes. A pooling over the whole image stays so."""
    nodes = list(network.nodes)
    for index, shape in _given_shapes(network, spec).items():
        nodes[index] = replace(nodes[index], saved=declared(nodes[index])._replace(shape=shape))
    for name, index in inputs_of(network).items():
        shape = declared(nodes[index]).shape
        if min(shape, default=1) < 1:
            free = format_shape(size if size > 0 else "?" for size in shape[::-1])
            raise SettingError(f"input: {name} of {network.source} has the free shape {free}; give it with --input")
    if all(new.saved == old.saved for new, old in zip(nodes, network.nodes, strict=True)):
        return network
    for index in _global_poolings(network):
        nodes[index] = replace(
            nodes[index], attributes={**nodes[index].attributes, "poolingWindowShape": geometry.WHOLE}
        )
    for index in set(range(len(nodes))).difference(*network.loops):
        if not nodes[index].is_leaf:
            nodes[index] = replace(nodes[index], saved=None)
    resized = replace(network, nodes=tuple(nodes))
    try:
        infer(resized)
    except FileError as error:
        problem = error.problem.removesuffix(_CHECK_IN_CNTK)
        raise SettingError(f"input: {network.source} cannot take that size: {problem}; leave it out") from None
    return resized


def _given_shapes(network: Network, spec: InputSpec | None) -> dict[int, Shape]:
    if spec is None:
        return {}
    known, given = inputs_of(network), {}
    if not isinstance(spec, Mapping):
        if not known:
            raise SettingError(f"input: {network.source} has no input; leave it out")
        # A bare shape is for the first input with the most axes.
        index = max(known.values(), key=lambda index: len(declared(network.nodes[index]).shape))
        saved = declared(network.nodes[index]).shape
        shape = spec[::-1] + saved[2:] if len(spec) == 2 and len(saved) == 3 else spec[::-1]
        return {index: _checked(network.nodes[index], shape, "without the batch")}
    for name, full in spec.items():
        if name not in known:
            raise SettingError(f"input: {network.source} has no input {name!r}. {suggestion(name, known)}")
        node = network.nodes[known[name]]
        given[known[name]] = _checked(node, full[bool(declared(node).dynamic) :][::-1], "after the batch")
    return given


def _checked(node: Node, shape: Shape, where: str) -> Shape:
    saved = declared(node).shape
    if len(shape) != len(saved):
        like = format_shape(size if size > 0 else "N" for size in saved[::-1])
        raise SettingError(f"input: {node.name} has {len(saved)} axes {where}; write it like {like}")
    return shape


def _global_poolings(network: Network) -> list[int]:
    """CNTK saves a global pooling with the size of its input as the window."""
    if has_free_input(network):
        return []
    tensors = infer(network)
    return [
        index
        for index, node in enumerate(network.nodes)
        if node.op == "Pooling"
        and node.inputs
        and (data := tensors[node.inputs[0]])
        and node.attributes.get("poolingWindowShape") == data.shape[:-1]
        and (result := tensors[index])
        and result.elements == data.shape[-1]
    ]


def infer(network: Network, minibatch: Minibatch = ONE_SAMPLE) -> Tensors:
    """Where a rule cannot be applied, the shape that the file holds stands in, if it holds one."""
    tensors = [node.saved for node in network.nodes]
    loops = {loop.start: loop for loop in network.loops}
    for index, node in enumerate(network.nodes):
        if index in loops:
            _enter_loop(network, loops[index], tensors, minibatch)
        try:
            tensors[index] = _output(network, node, tensors, minibatch) or tensors[index]
        except InvalidNodeError as error:
            raise network.refusal(node, f"{error}{_CHECK_IN_CNTK}") from None
    return tensors


def _enter_loop(network: Network, loop: range, tensors: Tensors, minibatch: Minibatch) -> None:
    """Carry the shapes that the file holds round the loop, to its delays."""
    for _ in range(_LOOP_PASSES):
        for index in loop:
            with contextlib.suppress(InvalidNodeError):
                tensors[index] = tensors[index] or _output(network, network.nodes[index], tensors, minibatch)
        if all(tensors[index] for index in loop):
            return


def _output(network: Network, node: Node, tensors: Tensors, minibatch: Minibatch) -> Tensor | None:
    inputs = [tensor for index in node.inputs if (tensor := tensors[index])]
    if node.op not in RULES or len(inputs) < len(node.inputs):
        return None
    if node.op == SECOND_OUTPUT and network.nodes[node.inputs[0]].op != "TopK":
        is_mask = network.nodes[node.inputs[0]].op == "UnpackSequence"
        return inputs[0]._replace(shape=(minibatch.steps,)) if is_mask else None
    tensor = output(node, inputs, minibatch)
    if len(tensor.shape) > limits.RANK or not all(0 < size <= limits.DIMENSION for size in tensor.shape):
        raise InvalidNodeError(f"its output of {format_shape(tensor.shape[::-1]):.80} is empty or past netfit's limits")
    if tensor.elements > limits.SIZE_BYTES:
        raise InvalidNodeError("its output is past netfit's limit on sizes")
    return tensor
