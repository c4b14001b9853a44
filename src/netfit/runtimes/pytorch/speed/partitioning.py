"""Asks PyTorch's own partitioner which of a tape's steps run in each pass, and so what is saved between them."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from netfit.formats.pytorch.compiler_internals import IN_BACKWARD, partition
from netfit.formats.pytorch.internals import without_modes
from netfit.formats.pytorch.weightless import META
from netfit.runtimes.pytorch.speed.tape import Step, Tape


class Ends(NamedTuple):
    """The values that go into and come out of a tape."""

    outputs: tuple[int, ...]
    tangents: tuple[int, ...]
    """The gradients of the outputs."""
    gradients: tuple[int, ...]
    weights: frozenset[int]


class Passes(NamedTuple):
    forward: Sequence[int]
    """Positions among the steps. One that is cheap to repeat may be in both passes."""
    backward: Sequence[int]
    saved: Sequence[int]


def split(tape: Tape, ends: Ends) -> Passes:
    if not ends.gradients:
        return Passes(_needed(tape.steps, ends.outputs), (), ())
    with without_modes():
        primals = [value for value in tape.inputs.values() if value not in ends.tangents]
        weights = [position for position, value in enumerate(primals) if value in ends.weights]
        forward, backward = partition(_joint_graph(tape, ends, primals), len(ends.outputs), weights)
    given = [node.meta["value"] for node in backward.nodes if node.op == "placeholder" and "value" in node.meta]
    return Passes(_steps_of(forward), _steps_of(backward), [value for value in given if value not in ends.tangents])


def _steps_of(graph: fx.Graph) -> list[int]:
    return [node.meta["step"] for node in graph.nodes if node.op == "call_function" and "step" in node.meta]


def _needed(steps: Sequence[Step], outputs: Collection[int]) -> list[int]:
    wanted, found = set(outputs), []
    for position in reversed(range(len(steps))):
        if wanted.intersection(steps[position].writes):
            wanted.update(steps[position].reads)
            found.append(position)
    return found[::-1]


def _joint_graph(tape: Tape, ends: Ends, primals: Sequence[int]) -> fx.Graph:
    """The partitioner goes by each node's operator, operands and bytes, and never runs it."""
    graph = fx.Graph()
    nodes: dict[int, fx.Node] = {}

    def holding(node: fx.Node, value: int) -> Any:
        nodes[value] = node
        node.meta |= {"value": value, "val": torch.empty(tape.sizes[value], dtype=torch.uint8, device=META)}
        return node.meta["val"]

    for name, values in (("primals", primals), ("tangents", ends.tangents)):
        for number, value in enumerate(values, 1):
            holding(graph.placeholder(f"{name}_{number}"), value)
    for position in _needed(tape.steps, [*ends.outputs, *ends.gradients]):
        step = tape.steps[position]
        node = graph.call_function(step.operator, tuple(nodes[value] for value in step.reads))
        if len(step.writes) == 1:
            holding(node, step.writes[0])
        else:
            parts = [graph.call_function(operator.getitem, (node, index)) for index in range(len(step.writes))]
            node.meta["val"] = tuple(map(holding, parts, step.writes))
        node.meta |= {"step": position, **(IN_BACKWARD if step.is_recomputed else {})}
    graph.output([nodes[value] for value in (*ends.outputs, *ends.gradients)])
    return graph
