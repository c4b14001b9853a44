"""The values of traced tensors, worked out only when a program asks for them.

Programs branch on masks, lengths and positions, and the size of a selection follows from its mask. So each cheap
operator leaves a recipe for its result. Values that follow from constants alone are exact. Where weights, random
numbers or a layer's output come in, those are made up, and the program's own code works on them from there: a
detector's sampler then keeps to its cap, whatever the scores.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, UntypedStorage

from netfit.formats.pytorch.weightless import HOST, map_tensors
from netfit.runtimes.pytorch.tracing import made_up
from netfit.runtimes.pytorch.tracing.ledger import Entry, Ledger
from netfit.runtimes.pytorch.tracing.made_up import MadeUp
from netfit.runtimes.pytorch.tracing.operators import Operator
from netfit.units import MIB

MOST_BYTES = 64 * MIB
"""A larger storage has no values but made-up ones."""
_MOST_COPIED = 4 * MIB
"""Nor has a larger tensor of floats that comes from the host: it is a batch of samples."""

_OVERWRITES = frozenset({"copy_", "fill_", "zero_", "uniform_", "normal_", "random_", "bernoulli_", "exponential_"})


class Recipe:
    """How to make the storages that one call leaves, from those of earlier calls."""

    __slots__ = ("exact", "inputs", "instead", "make", "results")

    def __init__(
        self, make: Callable[[], list[UntypedStorage]], inputs: Sequence[Recipe] = (), *, exact: bool = False
    ) -> None:
        self.make: Callable[[], list[UntypedStorage]] | None = make
        self.inputs = inputs
        self.exact: bool = exact and all(each.exact for each in inputs)
        self.instead: Sequence[tuple[MadeUp, int, torch.dtype]] = ()
        """Each result's made-up values, bytes and type, for a call that the CPU cannot make."""
        self.results: list[UntypedStorage] = []

    def run(self) -> list[UntypedStorage]:
        pending = [self]
        while pending:
            recipe = pending[-1]
            if waiting := [each for each in recipe.inputs if each.make]:
                pending += waiting
            elif pending.pop().make:
                recipe._run_alone()
        return self.results

    def _run_alone(self) -> None:
        assert self.make
        try:
            self.results = self.make()
        except (RuntimeError, IndexError, ValueError):  # No kernel for the type, or a made-up index out of range.
            self.results, self.exact = [_drawn(*each)[0] for each in self.instead], False
        self.exact = self.exact and all(each.exact for each in self.inputs)
        self.make, self.inputs = None, ()


Contents: TypeAlias = tuple[Recipe, int] | MadeUp
"""One of a recipe's results, or what to make up."""


class _View(NamedTuple):
    """A tensor's values at one moment."""

    recipe: Recipe
    position: int
    dtype: torch.dtype
    offset: Any
    shape: Sequence[int]
    stride: Sequence[int]

    def over(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=HOST).set_(storage, self.offset, self.shape, self.stride)

    def tensor(self) -> Tensor:
        return self.over(self.recipe.run()[self.position])


class Values:
    """Call it only while an operator is being handled, when tensors show their true devices."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def of(self, tensor: Tensor) -> Tensor:
        """A real tensor, which must not be written to."""
        if not tensor.is_meta:
            return tensor
        if view := self._view(tensor):
            return view.tensor()
        entry = self.ledger.entry(tensor)
        own = entry.contents if entry and isinstance(entry.contents, MadeUp) else MadeUp()
        if tensor.nbytes <= MOST_BYTES:
            return own.draw(tensor.numel(), tensor.dtype).view(tensor.shape)
        return own.draw(tensor.shape[-1], tensor.dtype).expand(tensor.shape)

    def is_exact(self, tensor: Tensor) -> bool:
        """Whether it follows from constants alone. Asked before `of`, it may say so of what then cannot be computed."""
        if not tensor.is_meta:
            return True
        entry = self.ledger.entry(tensor)
        contents = entry.contents if entry else None
        return contents is not None and not isinstance(contents, MadeUp) and contents[0].exact

    def can_give(self, tensor: Tensor) -> bool:
        return not tensor.is_meta or tensor.untyped_storage().nbytes() <= MOST_BYTES

    def learn(self, tensor: Tensor, entry: Entry, values: Tensor, *, exact: bool) -> None:
        """Give a new traced tensor the values of a real one that nothing else holds."""
        if self.can_give(tensor):
            entry.contents = Recipe(partial(_laid_out, [values], [_layout(tensor)]), exact=exact), 0

    def note_result(
        self, func: Any, operator: Operator, args: Any, kwargs: Any, outputs: Sequence[tuple[Tensor, Entry]], seed: int
    ) -> None:
        """Leave the recipe for a call's new tensors, or else say what to make up for them."""
        name, first = operator.name, outputs[0][0]
        if "empty" in name:  # Floats are weights or results to come; integers are a table about to be filled.
            if not first.is_floating_point():
                self.learn(*outputs[0], torch.zeros((), dtype=first.dtype, device=HOST), exact=True)
            return
        is_cheap = not made_up.is_dear(name) and all(self.can_give(each) for each, _ in outputs)
        call = self._call(operator, args, kwargs) if is_cheap else None
        instead = made_up.result_of(name, args, seed)
        if call and (call.exact or not made_up.is_not_worth_computing(name, call.views[0].shape, first)):
            layouts = [_layout(each) for each, _ in outputs]
            make = partial(_new_results, func, call, layouts, seed if operator.is_random else None)
            recipe = Recipe(make, call.inputs, exact=call.exact and not operator.is_random)
            recipe.instead = [(instead, size, view.dtype) for view, size in layouts]
            for position, (_, entry) in enumerate(outputs):
                entry.contents = recipe, position
        else:
            for _, entry in outputs:
                entry.contents = instead

    def note_change(self, func: Any, operator: Operator, args: Any, kwargs: Any, seed: int) -> None:
        """Leave the recipe for a call that changes its first argument."""
        target, entry = args[0], self.ledger.entry(args[0])
        if entry is None:
            return
        size = target.untyped_storage().nbytes()
        call = self._call(operator, args[1:], kwargs) if size <= MOST_BYTES else None
        if call is None:
            entry.contents = None
            return
        is_whole = operator.name in _OVERWRITES and target.nbytes == size
        before = None if is_whole else self._view(target)
        make = partial(_changed_result, func, call, _layout(target), before, seed if operator.is_random else None)
        inputs = [*call.inputs, before.recipe] if before else call.inputs
        recipe = Recipe(make, inputs, exact=call.exact and not operator.is_random)
        recipe.instead = [(MadeUp(seed), size, target.dtype)]
        entry.contents = recipe, 0

    def forget(self, tensor: Tensor) -> None:
        if entry := self.ledger.entry(tensor):
            entry.contents = None

    def _view(self, tensor: Tensor) -> _View | None:
        """None for a tensor that is too large to have values."""
        if not tensor.is_meta:
            if tensor.nbytes > (_MOST_COPIED if tensor.is_floating_point() else MOST_BYTES):
                return None
            copy = tensor.detach().to(HOST, copy=True)  # The program may change or free its own.
            return _layout(copy)[0]._replace(recipe=Recipe(partial(list, [copy.untyped_storage()]), exact=True))
        entry = self.ledger.entry(tensor)
        if entry is None or (size := tensor.untyped_storage().nbytes()) > MOST_BYTES:
            return None
        if entry.contents is None or isinstance(entry.contents, MadeUp):
            entry.contents = Recipe(partial(_drawn, entry.contents or MadeUp(entry.seed), size, tensor.dtype)), 0
        return _View(*entry.contents, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _call(self, operator: Operator, args: Any, kwargs: Any) -> _Call | None:
        views: list[Any] = []

        def view(tensor: Tensor) -> Any:
            if operator.reads_no_values:
                return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            views.append(self._view(tensor))
            return views[-1]

        args, kwargs = map_tensors(view, (args, kwargs))
        return None if any(each is None for each in views) else _Call(args, kwargs, views)


class _Call(NamedTuple):
    """Arguments, with a view in place of each tensor."""

    args: Sequence[Any]
    kwargs: dict[str, Any]
    views: Sequence[_View]

    @property
    def inputs(self) -> list[Recipe]:
        return [view.recipe for view in self.views]

    @property
    def exact(self) -> bool:
        return all(view.recipe.exact for view in self.views)

    def make(self, func: Any, seed: int | None) -> Any:
        kwargs = {name: None if name == "generator" else _real(each) for name, each in self.kwargs.items()}
        if "device" in kwargs or any(isinstance(each, Tensor) for each in self.args):
            kwargs["device"] = HOST
        if seed is None:
            return func(*_real(self.args), **kwargs)
        state = torch.default_generator.get_state()
        try:
            torch.default_generator.manual_seed(seed)
            return func(*_real(self.args), **kwargs)
        finally:
            torch.default_generator.set_state(state)


def _real(value: Any) -> Any:
    if type(value) is _View:
        return value.tensor()
    return [_real(each) for each in value] if type(value) in (list, tuple) else value


_NO_RECIPE = Recipe(list)


def _layout(tensor: Tensor) -> tuple[_View, int]:
    """How a tensor lies in its storage, and the storage's bytes."""
    view = _View(_NO_RECIPE, 0, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view, tensor.untyped_storage().nbytes()


def _drawn(values: MadeUp, size: int, dtype: torch.dtype) -> list[UntypedStorage]:
    return [values.draw(-(-size // dtype.itemsize), dtype).untyped_storage()]


def _zeros(size: int) -> UntypedStorage:
    return torch.zeros(size, dtype=torch.uint8, device=HOST).untyped_storage()


def _laid_out(results: Sequence[Tensor], layouts: Sequence[tuple[_View, int]]) -> list[UntypedStorage]:
    storages = []
    for result, (view, size) in zip(results, layouts, strict=True):
        is_laid_out = _layout(result) == (view, size) and not (result.is_conj() or result.is_neg())
        storages.append(result.untyped_storage() if is_laid_out else _zeros(size))
        if not is_laid_out:
            view.over(storages[-1]).copy_(result)
    return storages


def _tensors(result: Any) -> Iterator[Tensor]:
    return (each for each in (result if isinstance(result, list | tuple) else [result]) if isinstance(each, Tensor))


def _new_results(func: Any, call: _Call, layouts: Sequence[tuple[_View, int]], seed: int | None) -> Any:
    results = list(_tensors(call.make(func, seed)))
    if not call.exact:  # A made-up operand may lie outside the operator's domain, where a real one would not.
        results = [each.where(each == each, 1) if each.is_floating_point() else each for each in results]
    return _laid_out(results, layouts)


def _changed_result(func: Any, call: _Call, layout: tuple[_View, int], before: _View | None, seed: int | None) -> Any:
    view, size = layout
    storage = before.recipe.run()[before.position].clone() if before else _zeros(size)  # type: ignore[no-untyped-call]
    call.make(partial(func, view.over(storage)), seed)
    return [storage]
