"""The graph as ONNX Runtime holds it while it optimises: kinds, sizes and wiring, without values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import onnx_ir as ir

from netfit.formats.onnx.tensors import byte_size
from netfit.formats.onnx.weights import Array
from netfit.runtimes.ort.loading import Form, Loading
from netfit.shapes import Shape

HANDED_ON = "HandedOn"
"""The kind of an Identity that passes a Loop's input to its next trip, which copies nothing."""


class ShapeInfo(IntEnum):
    """How much of a tensor's shape ONNX Runtime knows before it runs."""

    FIXED = 0
    NAMED = 1
    """Each axis is a number or one of the inputs' named dimensions."""
    HIDDEN = 2


@dataclass(eq=False, slots=True)
class Tensor:
    shape: Shape
    dtype: ir.DataType
    sized: ShapeInfo = ShapeInfo.FIXED
    constant: bool = False
    is_output: bool = False
    values: Array | None = None
    producer: Op | None = None
    users: dict[Op, None] = field(default_factory=dict)
    """An ordered set."""
    implicit: bool = False
    """A subgraph reads it from a graph around it."""

    @property
    def size(self) -> int:
        return byte_size(self.dtype, self.shape)

    def like(self, shape: Shape | None = None, dtype: ir.DataType | None = None) -> Tensor:
        return Tensor(self.shape if shape is None else shape, dtype or self.dtype, self.sized, self.constant)

    def only_user(self, *kinds: str) -> Op | None:
        """The one node that reads it, if nothing else needs it and that node is of one of `kinds`."""
        if len(self.users) != 1 or self.is_output:
            return None
        user = next(iter(self.users))
        return user if user.kind in kinds else None

    def made_by(self, *kinds: str) -> Op | None:
        return self.producer if self.producer and self.producer.kind in kinds else None


class Body(NamedTuple):
    """A subgraph with the shapes of some successive trips through it."""

    graph: Graph
    repeats: int | None
    """None if the data decides."""


@dataclass(eq=False, slots=True)
class Op:
    kind: str
    inputs: list[Tensor]
    """Without the optional ones that are left out; then what its subgraphs read from outside."""
    outputs: list[Tensor]
    layer: int
    attributes: Mapping[str, Any] = field(default_factory=dict)
    index: int = 0
    activated: bool = False
    """An activation is fused into it."""
    bodies: Sequence[Body] = ()

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def other(self, tensor: Tensor) -> Tensor:
        """Of the first and last inputs, the one that is not `tensor`."""
        return self.inputs[-1] if self.inputs[0] is tensor else self.inputs[0]


class Graph:
    """The main graph, or a subgraph of the `owner` node of another.

    A subgraph has a graph for each set of shapes that it runs with. Only the first has an owner, and loads weights.
    """

    def __init__(self, source: ir.Graph, owner: tuple[Graph, Op] | None = None) -> None:
        self.source, self.owner = source, owner
        self.ops: dict[Op, None] = {}
        """An ordered set, by index."""
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.borrowed: dict[Tensor, Tensor] = {}
        """For each tensor that stands for one of the graph around it, that one."""
        self.has_pattern = False
        """Whether it gets a memory pattern: the main graph does, if the rank of each input is declared."""
        self.weights: dict[Tensor, int | None] = {}
        """Each weight that is held, with its layer."""
        self.loading: Loading = owner[0].loading if owner else Loading()
        self._count = 0

    def add(self, op: Op) -> Op:
        op.index = self._count = self._count + 1
        self.ops[op] = None
        self.rewire(op, op.inputs, op.outputs)
        return op

    def remove(self, *ops: Op) -> None:
        for op in ops:
            self.rewire(op, [], [])
            self.ops.pop(op, None)

    def rewire(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None) -> None:
        for tensor in op.inputs:
            tensor.users.pop(op, None)
        op.inputs = list(inputs)
        for tensor in inputs:
            tensor.users[op] = None
        if outputs is not None:
            for tensor in op.outputs:
                if tensor.producer is op:
                    tensor.producer = None
            op.outputs = list(outputs)
            for tensor in outputs:
                tensor.producer = op

    def absorb(self, op: Op, follower: Op) -> None:
        """`op` makes what `follower` made, and keeps its place."""
        outputs = follower.outputs
        self.remove(follower)
        self.rewire(op, op.inputs, outputs)

    def fuse(self, kind: str, ops: Sequence[Op], inputs: Sequence[Tensor]) -> Op:
        """A new node in place of a chain."""
        fused = Op(kind, list(inputs), ops[-1].outputs, ops[0].layer, ops[0].attributes)
        self.remove(*ops)
        return self.add(fused)

    def bypass(self, op: Op, source: Tensor) -> None:
        """Remove `op`; its readers take `source` instead."""
        for user in list(op.output.users):
            self.rewire(user, [source if tensor is op.output else tensor for tensor in user.inputs])
        self.remove(op)

    def add_weight(self, weight: Tensor, layer: int, form: Form, copies: Sequence[tuple[int, bool]] = ()) -> Tensor:
        """A weight made while loading, by way of `copies`: the size of each, and whether it is aligned."""
        weight.constant = True
        self.weights[weight] = layer
        self.loading.derive(weight, weight.size, layer, form, copies)
        return weight

    def sweep(self, among: Iterable[Tensor] | None = None) -> None:
        """Free the weights that nothing reads any more, as `Graph::Resolve` does after each pass."""
        candidates = self.weights if among is None else dict.fromkeys(among)
        unread = [weight for weight in candidates if weight in self.weights and not (weight.users or weight.is_output)]
        for weight in unread:
            del self.weights[weight]
        self.loading.free(unread)
        if self.owner and (returned := [self.borrowed[weight] for weight in unread if weight in self.borrowed]):
            outer, op = self.owner
            inputs = list(op.inputs)
            for weight in filter(op.inputs.__contains__, returned):
                inputs.remove(weight)  # It is listed once for each subgraph that reads it.
            outer.rewire(op, inputs)
            outer.sweep(returned)

    def page_in(self, weight: Tensor) -> None:
        """Read a weight, which may be mapped from its file."""
        if self.owner and weight in self.borrowed:
            self.owner[0].page_in(self.borrowed[weight])
        self.loading.page_in(weight)

    def with_subgraphs(self) -> Iterator[Graph]:
        """This graph, then every one inside it."""
        yield self
        for op in list(self.ops):
            for body in op.bodies:
                yield from body.graph.with_subgraphs()

    def loaded_weights(self) -> dict[Tensor, int | None]:
        """Each weight that the session holds, those of subgraphs included, with its layer."""
        graphs = (graph for graph in self.with_subgraphs() if graph.loading is self.loading)
        return {each: layer for graph in graphs for each, layer in graph.weights.items() if each not in graph.borrowed}

    def order(self) -> list[Op]:
        """The running order. `GraphViewer` walks back from the last nodes, visiting the newest input first."""
        order: list[Op] = []
        seen: set[Op] = set()
        stack = [(op, False) for op in self.ops if not any(tensor.users for tensor in op.outputs)]
        while stack:
            op, leaving = stack.pop()
            if leaving:
                order.append(op)
            elif op not in seen:
                seen.add(op)
                stack.append((op, True))
                makers = [tensor.producer for tensor in op.inputs if tensor.producer and tensor.producer not in seen]
                stack += [(maker, False) for maker in sorted(makers, key=lambda maker: maker.index)]
        return order

    def visit(self, *kinds: str) -> Iterator[Op]:
        """The nodes of `kinds` in running order, less those removed meanwhile."""
        if any(op.kind in kinds for op in self.ops):
            yield from (op for op in self.order() if op.kind in kinds and op in self.ops)
