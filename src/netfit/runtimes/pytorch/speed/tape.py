"""Writes down eager code as the graph that the compiler would see: Inductor's small operators, and nothing in place.

A value is one version of one storage, so a view is no operator, and costs what its whole storage does.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netfit.formats.pytorch.compiler_internals import decompositions
from netfit.formats.pytorch.internals import (
    Interceptor,
    current_node,
    next_node_number,
    storage_id,
    without_modes,
    written_arguments,
)
from netfit.formats.pytorch.weightless import META, map_tensors
from netfit.memory import Buffer
from netfit.runtimes.pytorch.feeding import tensors_in
from netfit.runtimes.pytorch.tracing.ledger import Origin
from netfit.runtimes.pytorch.tracing.operators import Effect, describe, signature
from netfit.runtimes.pytorch.tracing.recorder import Recorder

aten = torch.ops.aten

_OVERWRITES = {
    **dict.fromkeys(("copy_", "fill_", "zero_"), aten.clone),
    **dict.fromkeys(("uniform_", "normal_", "random_", "bernoulli_"), aten.rand_like),
}
"""Each with an operator of its kind that is not in place."""


class Step(NamedTuple):
    operator: Any
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    is_recomputed: bool = False
    """By a checkpoint, in the backward pass."""
    origin: Origin | None = None
    buffers: Sequence[Buffer] = ()
    """What the eager kernel allocated, if it is the one that runs."""


class Tape(Interceptor):  # type: ignore[no-untyped-call]
    """`storage_of` gives what identifies a tensor's storage, or None for one that does not count."""

    def __init__(self, storage_of: Callable[[Tensor], Hashable]) -> None:
        super().__init__()
        self.storage_of = storage_of
        self.steps: list[Step] = []
        self.sizes: list[int] = []
        """Bytes of each value."""
        self.latest: dict[Any, int] = {}
        """Each storage's value."""
        self.inputs: dict[Any, int] = {}
        """The first value of each storage that came from outside."""

    def value_of(self, tensor: Tensor) -> int | None:
        if (storage := self.storage_of(tensor)) is None:
            return None
        if storage not in self.latest:
            self.inputs[storage] = self._write(tensor)
        return self.latest[storage]

    def note(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, **more: Any) -> None:
        operator, read = describe(func), tensors_in([args, list(kwargs.values())])
        if operator.effect in (Effect.NONE, Effect.READS):
            return
        written = tensors_in(result)
        if changed := written_arguments(func):
            written = tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in changed])
            is_whole = all(each.nbytes == each.untyped_storage().nbytes() for each in written)
            read = read[1:] if is_whole and operator.name in _OVERWRITES else read
            func = _out_of_place(operator.name) if is_whole else aten.slice_scatter.default
        elif operator.reads_no_values and "empty" not in operator.name:
            read = []
        reads = [*more.pop("reads", ()), *map(self.value_of, read)]
        writes = tuple(self._write(each) for each in written if self.storage_of(each) is not None)
        if writes:
            self.steps.append(Step(func, tuple(dict.fromkeys(v for v in reads if v is not None)), writes, **more))

    def _write(self, tensor: Tensor) -> int:
        self.latest[self.storage_of(tensor)] = len(self.sizes)
        self.sizes.append(tensor.untyped_storage().nbytes())
        return len(self.sizes) - 1


def _out_of_place(name: str) -> Any:
    """Only its kind matters, so any overload will do."""
    packet = _OVERWRITES.get(name) or getattr(aten, name.removesuffix("_"), aten.clone)
    return getattr(packet, packet.overloads()[0])


class _Decomposing(Tape):  # type: ignore[no-untyped-call]
    """For one operator on meta tensors. They are kept, so that no two storages have one address."""

    def __init__(self) -> None:
        super().__init__(storage_id)
        self._kept: list[Any] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        own = None if func.is_view else decompositions().get(func)
        if expand := func.decompose if describe(func).is_composite else own:
            with self:
                if (result := expand(*args, **kwargs or {})) is not NotImplemented:
                    return result
        self._kept.append([args, result := func(*args, **kwargs or {})])
        self.note(aten.where.self if self._marks_a_constant(func, args) else func, args, kwargs or {}, result)
        return result

    def _marks_a_constant(self, func: Any, args: Sequence[Any]) -> bool:
        """As the gradient of a loss does. Inductor makes that elementwise (`scatter_upon_const_tensor`)."""
        if func is not aten.scatter.value:
            return False
        return any(self.value_of(args[0]) in step.writes and not step.reads for step in self.steps)


class _Expansion(NamedTuple):
    steps: Sequence[Step]
    sizes: Sequence[int]
    operands: Sequence[int | None]
    results: Sequence[int | None]


_expansions: dict[Any, _Expansion | None] = {}
_MOST_EXPANSIONS = 20_000


def _expansion(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Expansion | None:
    """None for an operator that Inductor leaves whole."""
    if func not in decompositions() or describe(func).effect is not Effect.NEW or "empty" in describe(func).name:
        return None
    key = func, signature(args, [], True), *kwargs, signature(kwargs.values(), [], True)
    if key not in _expansions:
        if len(_expansions) > _MOST_EXPANSIONS:
            _expansions.clear()
        with without_modes(), torch.no_grad():
            _expansions[key] = _expand(func, args, kwargs)
    return _expansions[key]


def _expand(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Expansion | None:
    def twin(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)

    args, kwargs = map_tensors(twin, (args, {**kwargs, "device": META} if "device" in kwargs else kwargs))
    tape = _Decomposing()
    operands = list(map(tape.value_of, tensors_in([args, list(kwargs.values())])))
    try:
        with tape:
            result = func(*args, **kwargs)
    except (RuntimeError, AssertionError):  # It needs values or a real device, and so Inductor would leave it too.
        return None
    returned = result if isinstance(result, list | tuple) else [result]
    results = [tape.value_of(each) if isinstance(each, Tensor) else None for each in returned]
    is_whole = [step.operator for step in tape.steps] == [func]
    return None if is_whole else _Expansion(tape.steps, tape.sizes, operands, results)


class DeviceTape(Tape):  # type: ignore[no-untyped-call]
    """Of a module on the pretend device. Its storages are the ledger's entries."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(partial(_entry_at_home, recorder))
        self.recorder = recorder
        self.outside: dict[int, Tensor] = {}
        """The tensors that it was given or has reached for, as autograd knows them."""
        self.first_node = next_node_number()
        self._caller = current_node()
        """Not None if a checkpoint around the module is recomputing it."""
        self._unpacked: tuple[Any, list[int | None]] = None, []

    def unpack(self, saved: Tensor) -> Tensor:
        """A Function that stands for a fused kernel makes its results with `empty`, from what it has saved."""
        if current_node() is not self._unpacked[0]:
            self._unpacked = current_node(), []
        self._unpacked[1].append(self.value_of(saved))
        return saved

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, made, node = kwargs or {}, self.recorder.trace.buffers, current_node()
        operands, first = tensors_in([args, list(kwargs.values())]), len(made)
        values = list(map(self.value_of, operands))
        if node is self._caller:
            self.outside |= {id(each): each for each in operands if self.storage_of(each) in self.inputs}
        result = func(*args, **kwargs)
        origin = self.recorder.origin()
        more = {"origin": origin, "is_recomputed": node is not self._caller and torch.is_grad_enabled()}
        if expansion := _expansion(func, args, kwargs):
            self._add(expansion, values, result, more)
        else:
            unpacked = self._unpacked[1] if node is self._unpacked[0] and "empty" in func.__name__ else ()
            self.note(func, args, kwargs, result, buffers=made[first:], reads=unpacked, **more)
        return result

    def _add(self, expansion: _Expansion, operands: Sequence[int | None], result: Any, more: dict[str, Any]) -> None:
        own = dict(zip(expansion.operands, operands, strict=True))
        for step in expansion.steps:
            reads = tuple(dict.fromkeys(value for each in step.reads if (value := own.get(each)) is not None))
            writes = tuple(range(len(self.sizes), len(self.sizes) + len(step.writes)))
            self.sizes += [expansion.sizes[each] for each in step.writes]
            own.update(zip(step.writes, writes, strict=True))
            self.steps.append(Step(step.operator, reads, writes, **more))
        returned = result if isinstance(result, list | tuple) else [result]
        for tensor, each in zip(returned, expansion.results, strict=False):
            if isinstance(tensor, Tensor) and (storage := self.storage_of(tensor)) is not None:
                value = own.get(each)
                if value is None or value in operands:  # Autograd was promised a tensor of its own.
                    reads = () if value is None else (value,)
                    self.steps.append(Step(aten.clone.default, reads, (self._write(tensor),), **more))
                else:
                    self.latest[storage], self.sizes[value] = value, tensor.untyped_storage().nbytes()


def _entry_at_home(recorder: Recorder, tensor: Tensor) -> Hashable:
    entry = recorder.ledger.entry(tensor)
    return entry if entry and (entry.place is recorder.ledger.home or entry.is_stray) else None
