"""Joining operators so that the tensors between them are never stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from netfit.inference_engine.graph.operators import Elementwise, Finish, Finishing, Operator, Pointwise
from netfit.inference_engine.graph.tensors import Tensor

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
        joined, parts = _as_finish(op, private, kept) or _as_gate(op, private) or (op, [])
        for part in parts:
            del kept[part]
        kept[joined] = position
        private |= {tensor: joined for tensor in joined.outputs if readers[tensor] == 1}
    return list(kept)


def _as_finish(
    op: Operator, private: dict[Tensor, Operator], positions: dict[Operator, int]
) -> tuple[Operator, list[Operator]] | None:
    """A sum joins the later of its two makers, so that the earlier need not wait for it."""
    if not isinstance(op, Pointwise):
        return None
    for tensor in sorted(private.keys() & op.inputs, key=lambda each: -positions.get(private[each], 0)):
        maker = private[tensor]
        if isinstance(maker, Finishing) and (finish := _extended(maker.finish, op.finish)):
            inputs = (*maker.inputs, *(each for each in op.inputs if each is not tensor))
            kind = f"{maker.kind}+{op.kind}"
            return replace(maker, kind=kind, inputs=inputs, outputs=op.outputs, finish=finish), [maker]
    return None


def _extended(finish: Finish, step: Finish) -> Finish | None:
    """`finish` and then `step`, which does one thing; None if a finish has no room for that."""
    if step.affines:
        full = finish.first or finish.residual or len(finish.affines) >= _MOST_AFFINES
        return None if full else finish._replace(affines=finish.affines + step.affines)
    if step.residual:
        return None if finish.residual else finish._replace(residual=True)
    if finish.residual:
        return None if finish.last else finish._replace(last=step.first)
    return None if finish.first else finish._replace(first=step.first)


def _as_gate(op: Operator, private: dict[Tensor, Operator]) -> tuple[Operator, list[Operator]] | None:
    if not (isinstance(op, Elementwise) and op.function == "Mul"):
        return None
    for source, gate in (op.inputs, op.inputs[::-1]):
        parts: list[Elementwise] = []
        while len(parts) < 2 and isinstance(maker := private.get(gate), Elementwise):
            parts.append(maker)
            gate = maker.inputs[0]
        if gate is source and (found := _GATES.get(tuple(part.function for part in parts))):
            return replace(op, kind=found[0], inputs=(source,), function=found[0], parameters=found[1]), [*parts]
    return None
