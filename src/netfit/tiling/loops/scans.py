"""Writing a recipe as a Scan over the starts of its windows.

Every trip has the same shapes, so a runtime writes each result straight into a stack of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from netfit.tiling.loops.emitter import Emitter, Integers
from netfit.tiling.loops.recipes import Recipe, Tensor, input_at
from netfit.tiling.loops.windows import Along

_INDEX = ir.TensorType(ir.DataType.INT64)


class ScanWriter:
    """Moves `members` out of `graph` into the body of a new Scan. `graph` is to be sorted afterwards."""

    def __init__(self, graph: ir.Graph, members: Sequence[ir.Node], recipe: Recipe, names: Iterator[str]) -> None:
        self._members, self._recipe, self._names = members, recipe, names
        self._start = ir.Value(name=next(names), type=_INDEX, shape=ir.Shape([]))
        self.body = ir.Graph([self._start], [], nodes=[], name=next(names))
        self._outer, self._inner = Emitter(graph, names), Emitter(self.body, names)

        # Counted in grains: by how much a window is shorter than the whole, and where each one starts.
        emit, self._stride = self._outer, recipe.step // recipe.grain
        key, along = next(iter(recipe.wiring.slices.items()))
        spare = emit.excess(self._length(input_at(members, key), recipe.sources[key], along.axis), recipe.window)
        self._dropped = emit.divide(spare, self._per_grain(along))
        self._last_trip = emit.divide(emit.add(self._dropped, self._stride - 1), self._stride)

    def write(self) -> None:
        emit, members = self._outer, self._members
        self._slice_sources()
        self._shorten_sizes()
        results = {key: members[key[0]].outputs[key[1]] for key in self._recipe.results}
        stacks = [ir.Value(name=next(self._names)) for _ in results]
        for (key, piece), stack in zip(results.items(), stacks, strict=True):
            self._replace(piece, self._join(stack, self._recipe.results[key], self._recipe.wiring.results[key]))
        emit.graph.remove(members)
        self.body.extend(members)
        for value in (value for node in members for value in node.outputs):
            value.shape = None
        for key, piece in results.items():
            tensor = self._recipe.results[key]
            piece.type, piece.shape = ir.TensorType(tensor.dtype), ir.Shape([None] * len(tensor.lengths))
            self.body.outputs.append(piece)
        starts = emit.value(self._start_of(emit.count_to(emit.add(self._last_trip, 1))))
        scan = ir.node("Scan", [starts], {"body": self.body, "num_scan_inputs": 1}, outputs=stacks, name=self.body.name)
        emit.graph.append(scan)

    def _per_grain(self, along: Along) -> int:
        return int(self._recipe.grain * along.rate)

    def _start_of(self, trips: Integers) -> Integers:
        """The last window is moved back to end with the tensor."""
        return self._outer.least(self._outer.multiply(trips, self._stride), self._dropped)

    def _length(self, value: ir.Value, tensor: Tensor, axis: int) -> Integers:
        return tensor.fixed(axis) or self._outer.length(value, axis)

    def _slice_sources(self) -> None:
        """Gather, unlike Slice, leaves shape inference all the other axes."""
        outer, inner, recipe = self._outer, self._inner, self._recipe
        indices: dict[object, ir.Value] = {}
        windows: dict[tuple[ir.Value, Along], ir.Value] = {}
        for key, along in recipe.wiring.slices.items():
            source, tensor, unit = input_at(self._members, key), recipe.sources[key], self._per_grain(along)
            alike = tensor.lengths[along.axis] or (source, along.axis), unit
            if alike not in indices:
                length = outer.subtract(self._length(source, tensor, along.axis), outer.multiply(self._dropped, unit))
                from_zero = self._through_a_sequence(outer.count_to(length))
                rows = indices[alike] = inner.op("Add", from_zero, inner.multiply(self._start, unit))
                rows.type, rows.shape = _INDEX, ir.Shape([rows.name if isinstance(length, ir.Value) else int(length)])
            if (source, along) not in windows:
                windows[source, along] = inner.op("Gather", source, indices[alike], axis=along.axis)
            self._members[key[0]].replace_input_with(key[1], windows[source, along])

    def _through_a_sequence(self, given: Integers) -> ir.Value:
        """Hands a tensor to the body in a way that halves the loop's memory in ONNX Runtime.

        A graph whose feeds are all tensors gets a memory pattern (core/framework/execution_frame.cc): from its second
        trip it takes one more block for all its tensors, beside the arena's regions that the first trip left.
        """
        return self._inner.op("SequenceAt", self._outer.op("SequenceConstruct", given), 0)

    def _shorten_sizes(self) -> None:
        for key, along in self._recipe.wiring.sizes.items():
            given, entry = input_at(self._members, key), np.zeros(self._recipe.sizes[key], np.int64)
            entry[along.axis] = self._per_grain(along)
            stored = given.const_value.numpy() if given.const_value is not None else given
            shorter = self._outer.subtract(stored, self._outer.multiply(self._dropped, entry))
            self._members[key[0]].replace_input_with(key[1], self._inner.value(shorter))

    def _join(self, stack: ir.Value, tensor: Tensor, along: Along) -> ir.Value:
        """One Gather picks each row from the window in which it is right. Single samples need only a Reshape."""
        emit, recipe, axis, unit = self._outer, self._recipe, along.axis, self._per_grain(along)
        dropped, axes = emit.multiply(self._dropped, unit), range(len(tensor.lengths))
        shape: list[Integers] = [tensor.fixed(each) or emit.length(stack, each + 1) for each in axes]
        shape[axis] = tensor.fixed(axis) or emit.add(shape[axis], dropped)
        if not (axis == 0 and recipe.step == recipe.window == unit == 1 and recipe.halo == (0, 0)):
            rows, window = emit.count_to(shape[axis]), emit.subtract(shape[axis], dropped)
            past_halo = emit.excess(rows, recipe.halo[0] // recipe.grain * unit)
            trips = emit.least(emit.divide(past_halo, self._stride * unit), self._last_trip)
            within = emit.subtract(rows, emit.multiply(self._start_of(trips), unit))
            planes = emit.product(shape[:axis])
            picked = emit.add(emit.multiply(trips, emit.multiply(planes, window)), within)
            offsets = emit.op("Reshape", emit.multiply(emit.count_to(planes), window), np.array([-1, 1]))
            stack = emit.op("Gather", emit.op("Flatten", stack, axis=axis + 2), emit.op("Add", offsets, picked))
        whole = emit.op("Reshape", stack, emit.vector(shape))
        # No shape is declared: ONNX Runtime would keep dead buffers for later tensors of that shape, and hold more.
        whole.type = ir.TensorType(tensor.dtype)
        return whole

    def _replace(self, piece: ir.Value, whole: ir.Value) -> None:
        """`whole` takes the name of `piece`, and its readers outside the loop."""
        inside, outputs = set(self._members), self._outer.graph.outputs
        for node, position in list(piece.uses()):
            if node not in inside:
                node.replace_input_with(position, whole)
        for position, output in enumerate(list(outputs)):
            if output is piece:
                outputs[position], whole.shape = whole, piece.shape
        piece.name, whole.name = whole.name, piece.name
