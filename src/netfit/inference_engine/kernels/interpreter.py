"""Running unplanned nodes one at a time, each only once its real size is known to fit in the room that is left."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from netfit.formats.onnx.folding import attribute_values
from netfit.formats.onnx.rules import constant_info
from netfit.formats.onnx.shapes import Info
from netfit.inference_engine.graph.ort_node import name_of, reads
from netfit.inference_engine.graph.ort_scratch import most_result_bytes
from netfit.inference_engine.graph.size_operands import has_unknown_size_operand
from netfit.inference_engine.graph.unplanned import Unplanned, last_uses, peak_bytes, step_bytes
from netfit.inference_engine.kernels.context import Kernel, Operands
from netfit.inference_engine.kernels.ort_fallback import refusing
from netfit.inference_engine.kernels.ort_values import NodeRunner, array_of, as_declared, info_of, size_of
from netfit.inference_engine.malloc import trim_heap
from netfit.tiling.analysis.cuts import used_results
from netfit.units import MIB

# The nodes that ONNX Runtime's Python interface cannot be given an empty optional for.
_OPTIONALS: dict[str, Callable[[Any], Any]] = {
    "Identity": lambda value: value,
    "Optional": lambda value: value,
    "OptionalGetElement": lambda value: value,
    "OptionalHasElement": lambda value: np.array(value is not None),
}


class OutOfRoomError(Exception):
    """The node would take the unplanned nodes past their room; `needed` would do, as far as can be seen from there."""

    def __init__(self, node: ir.Node, needed: int) -> None:
        super().__init__(f"node {name_of(node)} ({node.op_type})")
        self.needed = needed


def unplanned(op: Unplanned, operands: Operands, room: int) -> Kernel:
    """`room` is the most that the nodes may hold, with their results."""
    context = operands.context
    runner = NodeRunner(op.model, context.request.threads)

    def run() -> None:
        context.pool.release()
        given = {
            value: context.arrays.to_host(view.logical) for value, view in zip(op.values, operands.inputs, strict=True)
        }
        given |= {value: as_declared(context.caller.feeds[str(value.name)], value) for value in op.fed}
        try:
            context.caller.results.update(_Interpreter(op, runner, room, given).run())
        finally:
            trim_heap()

    return operands.at_once(run)


class _Interpreter:
    def __init__(self, op: Unplanned, runner: NodeRunner, room: int, given: Mapping[ir.Value, Any]) -> None:
        self._op, self._runner, self._room = op, runner, room
        self._values, self._infos = dict(given), {value: info_of(each) for value, each in given.items()}
        self._sizes: dict[ir.Value, int] = {}
        """Of the values that were made here."""
        self._held = self._freed = 0
        self._endings: dict[ir.Graph, list[list[ir.Value]]] = {}

    def run(self) -> dict[str, Any]:
        nodes, fetched = self._op.nodes, self._op.fetched
        for index, (node, ending) in enumerate(zip(nodes, last_uses(nodes, fetched), strict=True)):
            try:
                self._node(node)
            except OutOfRoomError as error:
                error.needed = max(error.needed, self._foreseen(nodes[index:]))
                raise
            self._drop(ending)
        return {str(value.name): self._own(value) for value in fetched}

    def _own(self, value: ir.Value) -> Any:
        """An output, in memory that is not the arena's, the model's or the caller's."""
        found, maker = self._get(value), value.producer()
        if maker is not None and maker.op_type not in (*_OPTIONALS, "If", "Loop", "Scan"):
            return found
        self._claim(maker or ir.Node("", "Output", [], name=value.name), size_of(found))
        self._held += size_of(found)
        return [each.copy() for each in found] if isinstance(found, list) else None if found is None else found.copy()

    def _get(self, value: ir.Value) -> Any:
        """A constant is read afresh each time."""
        return self._values[value] if value in self._values or not value.const_value else array_of(value.const_value)

    def _set(self, values: Sequence[ir.Value], contents: Sequence[Any]) -> None:
        for value, content in zip(values, contents, strict=False):
            self._values[value], self._infos[value] = content, info_of(content)
            if isinstance(content, list) and not content:
                self._infos[value] = self._infos[value]._replace(dtype=_element_type(value))
            size = size_of(content)
            self._held += size - self._sizes.get(value, 0)
            self._sizes[value] = size

    def _drop(self, values: Collection[ir.Value]) -> None:
        """Freed memory stays in the heap, and so counts, until it is trimmed."""
        for value in values:
            if value in self._sizes:
                del self._values[value]
                self._held -= self._sizes[value]
                self._freed += self._sizes.pop(value)

    def _claim(self, node: ir.Node, size: int) -> None:
        if self._held + size > self._room:
            raise OutOfRoomError(node, self._held + size)
        if self._freed >= MIB and self._held + self._freed + 2 * size > self._room / 2:
            trim_heap()
            self._freed = 0

    def _infer(self, node: ir.Node, infos: dict[ir.Value, Info]) -> bool:
        """Put the node's results in `infos`; False if their sizes do not follow from what is there."""
        infos |= {value: constant_info(value.const_value) for value in reads(node) if value.const_value is not None}
        found = [Info()] * len(node.outputs)
        with contextlib.suppress(Exception):  # The rules fail in many ways, and ONNX Runtime will say what is wrong.
            given = tuple(infos[value] if value else None for value in node.inputs)
            if node.op_type == "Concat" and (joined := _joined_vectors(given)):
                found = [joined]
            elif not has_unknown_size_operand(node, infos):
                found = self._op.shapes.infer(node, given)
        for value, info in zip(node.outputs, found, strict=False):
            if info.complete:
                infos[value] = info
            else:
                infos.pop(value, None)
        return all(value in infos for value in used_results(node))

    def _foreseen(self, nodes: Sequence[ir.Node]) -> int:
        """The most that the rest would hold, as far as its sizes follow from what has been computed."""
        infos = dict(self._infos)
        for node in nodes:
            self._infer(node, infos)
        return peak_bytes(nodes, self._op.fetched, infos, self._sizes)

    def _node(self, node: ir.Node) -> None:
        kind = "" if node.domain else node.op_type
        if kind in _OPTIONALS:
            source = node.inputs[0] if node.inputs else None
            self._set(node.outputs, [_OPTIONALS[kind](source and self._get(source))])
        elif kind in ("If", "Loop") or (kind == "Scan" and self._op.model.opset_imports[""] > 8):
            inputs = [value and self._get(value) for value in node.inputs]
            control = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[kind]
            self._set(node.outputs, control(node, inputs))
        elif used_results(node):
            self._in_onnx_runtime(node)

    def _in_onnx_runtime(self, node: ir.Node) -> None:
        """A node with neither a shape rule nor a bound is taken to make twice what it reads, and checked afterwards."""
        known, inputs = self._infer(node, self._infos), reads(node)
        most = 0 if known else most_result_bytes(node, [self._infos[value] for value in node.inputs if value])
        size = step_bytes(node, self._infos)
        size += 2 * sum(self._infos[value].size for value in inputs) if most is None else most
        self._claim(node, size)
        results = self._runner.run(node, {value: self._get(value) for value in inputs}, self._infos)
        self._set(list(results), list(results.values()))
        self._freed += size
        self._claim(node, 0)

    def _body(self, graph: ir.Graph, inputs: Sequence[Any]) -> list[Any]:
        if graph not in self._endings:
            own = {*graph.inputs, *(value for node in graph for value in node.outputs)}
            endings = last_uses(list(graph), graph.outputs)
            self._endings[graph] = [[value for value in ending if value in own] for ending in endings]
        self._set(graph.inputs, inputs)
        for node, ending in zip(graph, self._endings[graph], strict=True):
            self._node(node)
            self._drop(ending)
        results = list(map(self._get, graph.outputs))
        self._drop([value for value in (*graph.inputs, *graph.outputs) if value.graph is graph])
        return results

    def _if(self, node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
        with refusing(node):
            branch = node.attributes["then_branch" if inputs[0].item() else "else_branch"].as_graph()
        return self._body(branch, [])

    def _loop(self, node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
        """As in ONNX Runtime, the body's condition counts even if the node is given none."""
        most, going, *carried = inputs
        with refusing(node):
            trips = itertools.count() if most is None else range(most.item())
        condition = np.array(True) if going is None else going
        stacks = _Stacks(len(node.outputs) - len(carried))
        with self._gathering(node, stacks) as add:
            for trip in trips:
                if not condition.all():
                    break
                condition, *rest = self._body(node.attributes["body"].as_graph(), [np.array(trip), condition, *carried])
                carried = rest[: len(carried)]
                add(rest[len(carried) :])
        with refusing(node):
            return [*carried, *stacks.joined(node)]

    def _scan(self, node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
        given = attribute_values(node)
        states, scanned = list(inputs[: -given["num_scan_inputs"]]), list(inputs[-given["num_scan_inputs"] :])
        with refusing(node):
            for index, (axis, backwards) in enumerate(_scan_ways(given, "input", len(scanned))):
                scanned[index] = np.moveaxis(scanned[index], axis, 0)[:: -1 if backwards else 1]
        stacks = _Stacks(len(node.outputs) - len(states))
        with self._gathering(node, stacks) as add:
            for trip in range(min(map(len, scanned))):
                results = self._body(given["body"], [*states, *(each[trip, ...] for each in scanned)])
                states = results[: len(states)]
                add(results[len(states) :])
        with refusing(node):
            return [*states, *stacks.joined(node, _scan_ways(given, "output", len(stacks.parts)))]

    @contextlib.contextmanager
    def _gathering(self, node: ir.Node, stacks: _Stacks) -> Iterator[Callable[[Sequence[Any]], None]]:
        """Counts each trip's results twice, since they are copied when they are joined."""

        def add(results: Sequence[Any]) -> None:
            size = 2 * size_of(list(results))
            self._claim(node, size)
            self._held, stacks.size = self._held + size, stacks.size + size
            for parts, result in zip(stacks.parts, results, strict=True):
                parts.append(result)

        yield add
        self._held, self._freed = self._held - stacks.size, self._freed + stacks.size


class _Stacks:
    """What the trips of a Loop or a Scan have given for each of its last outputs."""

    def __init__(self, count: int) -> None:
        self.parts: list[list[Any]] = [[] for _ in range(count)]
        self.size = 0

    def joined(self, node: ir.Node, ways: Sequence[tuple[int, int]] = ()) -> Iterator[Any]:
        """After no trip, the body's declared shape and type stand in for a part's."""
        declared = node.attributes["body"].as_graph().outputs[-len(self.parts) :]
        for parts, value, (axis, backwards) in zip(
            self.parts, declared, ways or itertools.repeat((0, 0)), strict=False
        ):
            if parts:
                yield np.stack(parts[:: -1 if backwards else 1], axis)
            else:
                shape = [size if isinstance(size, int) else 0 for size in value.shape or ()]
                yield np.moveaxis(np.empty([0, *shape], (value.dtype or ir.DataType.FLOAT).numpy()), 0, axis)


def _joined_vectors(parts: Sequence[Info | None]) -> Info | None:
    """The result of joining vectors whose values are not followed; its shape rule would make an object for each."""
    vectors = [part for part in parts if part and len(part.shape or ()) == 1]
    if len(vectors) < len(parts) or all(part.data is not None for part in vectors):
        return None
    return Info(vectors[0].dtype, (sum(sum(part.shape or ()) for part in vectors),))


def _scan_ways(given: Mapping[str, Any], side: str, count: int) -> list[tuple[int, int]]:
    """The axis of each scanned input or output, and whether it goes backwards."""
    axes, directions = (given.get(f"scan_{side}_{name}", [0] * count) for name in ("axes", "directions"))
    return list(zip(axes, directions, strict=True))


def _element_type(value: ir.Value) -> ir.DataType | None:
    """Of an empty sequence."""
    maker = value.producer()
    if maker is not None and maker.op_type == "SequenceEmpty":
        return ir.DataType(attribute_values(maker).get("dtype", ir.DataType.FLOAT))
    return value.dtype
