"""Joining operators so that the tensors between them are never stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from netfit.inference_engine.graph.operators import (
    Activation,
    Elementwise,
    Epilogue,
    Operator,
    Pointwise,
    WithEpilogue,
    same_slices,
)
from netfit.inference_engine.graph.tensors import Tensor
from netfit.tiling.analysis import Dependency

# x * f(x) as one function, by f's functions from the last to the first.
_GATES = {("Sigmoid",): ("Swish", (1.0,)), ("Tanh", "Softplus"): ("Mish", ())}
_MOST_AFFINES = 8


def fuse(operators: Sequence[Operator]) -> list[Operator]:
    """A joined operator takes the place of its last part, where all of its inputs are ready."""
    readers = Counter(tensor for op in operators for tensor in op.inputs)
    kept: dict[Operator, int] = {}
    private: dict[Tensor, Operator] = {}
    """The maker of each tensor that has one reader."""
    for position, op in enumerate(operators):
        joined, parts = _as_epilogue(op, private, kept) or _as_gate(op, private) or (op, [])
        for part in parts:
            del kept[part]
        kept[joined] = position
        private |= {tensor: joined for tensor in joined.outputs if readers[tensor] == 1}
    return list(kept)


def _as_epilogue(
    op: Operator, private: dict[Tensor, Operator], positions: dict[Operator, int]
) -> tuple[Operator, list[Operator]] | None:
    """A sum joins the later of its two makers, so that the earlier need not wait for it."""
    if not isinstance(op, Pointwise):
        return None
    for tensor in sorted(private.keys() & op.inputs, key=lambda each: -positions.get(private[each], 0)):
        maker = private[tensor]
        if isinstance(maker, WithEpilogue) and (epilogue := _extended(maker.epilogue, op.epilogue)):
            inputs = (*maker.inputs, *(each for each in op.inputs if each is not tensor))
            kind = f"{maker.kind}+{op.kind}"
            cuts = {
                axis: cut._replace(reads=(*cut.reads, *[Dependency(axis)] * (len(inputs) - len(maker.inputs))))
                for axis, cut in maker.cuts.items()
                if axis in op.cuts
            }
            joined = replace(maker, kind=kind, inputs=inputs, outputs=op.outputs, epilogue=epilogue, cuts=cuts)
            return replace(joined, nodes=(*maker.nodes, *op.nodes)), [maker]
    return None


def _extended(epilogue: Epilogue, step: Epilogue) -> Epilogue | None:
    """`epilogue` and then `step`, which does one thing; None if an epilogue has no room for that."""
    if step.affines:
        full = epilogue.first or epilogue.residual or len(epilogue.affines) >= _MOST_AFFINES
        return None if full else epilogue._replace(affines=epilogue.affines + step.affines)
    if step.residual:
        return None if epilogue.residual else epilogue._replace(residual=True)
    if epilogue.residual:
        return None if epilogue.last else epilogue._replace(last=step.first)
    return None if epilogue.first else epilogue._replace(first=step.first)


def _as_gate(op: Operator, private: dict[Tensor, Operator]) -> tuple[Operator, list[Operator]] | None:
    if not (isinstance(op, Elementwise) and op.function == "Mul"):
        return None
    for source, gate in (op.inputs, op.inputs[::-1]):
        parts: list[Elementwise] = []
        while len(parts) < 2 and isinstance(maker := private.get(gate), Elementwise):
            parts.append(maker)
            gate = maker.inputs[0]
        if gate is source and (found := _GATES.get(tuple(part.function for part in parts))):
            same_layout = source.is_image == op.primary.is_image
            joined = (Activation if found[0] == "Swish" and same_layout else Elementwise)(
                op.name,
                found[0],
                (source,),
                op.outputs,
                nodes=[node for each in (*parts[::-1], op) for node in each.nodes],
                cuts=same_slices(source, 1),
                function=found[0],
                parameters=found[1],
            )
            return joined, [*parts]
    return None
