"""What a module allocates under `torch.compile`.

Each call first runs as eager code, forward and backward, onto a tape and leaving no trace. The tape is partitioned and
fused, and one autograd Function then allocates what the two compiled passes would.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from netfit.bounds import Bounded
from netfit.errors import NetfitError
from netfit.formats.pytorch.internals import (
    device_interceptor,
    id_of_storage,
    is_traced,
    node_number,
    tree_map_only,
    without_modes,
)
from netfit.formats.pytorch.weightless import META
from netfit.memory import Buffer, Category, Trace
from netfit.memory.trace import LIVE
from netfit.runtimes.pytorch.feeding import tensors_in
from netfit.runtimes.pytorch.kernel_roles import KernelRole
from netfit.runtimes.pytorch.speed.fusion import Certainty, Kernel, Kind, kind_of, schedule
from netfit.runtimes.pytorch.speed.partitioning import Ends, Passes, split
from netfit.runtimes.pytorch.speed.tape import DeviceTape, Step
from netfit.runtimes.pytorch.tracing.ledger import Entry
from netfit.runtimes.pytorch.tracing.operators import describe
from netfit.runtimes.pytorch.tracing.recorder import Recorder

_MODELLED = (
    "Under torch.compile, what is saved for the backward pass comes from PyTorch's partitioner, for one graph with no "
    "breaks. Which other tensors are fused away is modelled, with a range. Memory for compiling and autotuning is not."
)
_AS_EAGER = "torch.compile at {} is traced as eager code. Compiled, it often needs less."
_FUSED = "fused kernel's output"
_MOST_GRAPHS = 16

_known: dict[Any, Passes] = {}


def compile_in_place(recorder: Recorder, module: nn.Module) -> nn.Module:
    if not isinstance(module.forward, _CompiledForward):
        module.forward = _CompiledForward(module)
    recorder.assumptions.note(_MODELLED)
    return module


def _communicates(module: nn.Module) -> bool:
    """The compiler breaks its graph at DDP, and at each unit of FSDP."""
    wrappers: list[type] = [nn.parallel.DistributedDataParallel, nn.DataParallel]
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        wrappers.append(fsdp.FullyShardedDataParallel)
        if any(isinstance(each, fsdp.FSDPModule) for each in module.modules() if each is not module):
            return True
    return any(isinstance(each, tuple(wrappers)) for each in module.modules())


class _CompiledForward:
    """Stands in for a module's `forward`. A class, so that the module can still be copied."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.own_forward, self.is_eager = module, vars(module).get("forward"), False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Libraries read its signature."""
        return self.own_forward or type(self.module).forward.__get__(self.module)  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder = device_interceptor()
        if recorder and not self.is_eager and _communicates(self.module):
            self.is_eager = True
            _compile_parts(recorder, self.module)
        if not recorder or self.is_eager or recorder.is_compiling:
            return self.__wrapped__(*args, **kwargs)
        try:
            call = _Call(recorder, self.__wrapped__, args, kwargs)
        except NetfitError:
            raise
        except RuntimeError:  # Such as a reentrant checkpoint. A fault of the model's own comes again below.
            self.is_eager = True
            recorder.assumptions.note(_AS_EAGER)
            return self.__wrapped__(*args, **kwargs)
        return call.run()


def _compile_parts(recorder: Recorder, module: nn.Module) -> None:
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            _compile_parts(recorder, child)
        elif next(child.parameters(), None) is not None:
            compile_in_place(recorder, child)


class _Aside(Trace):
    """Takes the eager run's buffers, which are then forgotten. Those of the real trace are still freed there."""

    def __init__(self, real: Trace) -> None:
        super().__init__(real.pool)
        self.real = real

    def owns(self, buffer: Buffer) -> bool:
        return buffer.start < len(self.events) and getattr(self.events[buffer.start], "buffer", None) is buffer

    def free(self, buffer: Buffer) -> None:
        Trace.free(self if self.owns(buffer) else self.real, buffer)


@contextmanager
def _leaving_no_trace(recorder: Recorder) -> Iterator[None]:
    ledger, real = recorder.ledger, recorder.trace
    ledger.settle()
    kept = recorder.first_backward, set(recorder.blas_users), torch.is_autocast_cache_enabled()
    recorder.trace = ledger.trace = aside = _Aside(real)
    torch.set_autocast_cache_enabled(False)
    recorder.is_compiling = True
    try:
        yield
    finally:
        ledger.settle()
        for entry in list(ledger.entries.values()):
            entry.buffer = None if entry.buffer and aside.owns(entry.buffer) else entry.buffer
        recorder.trace = ledger.trace = real
        recorder.is_compiling = False
        recorder.first_backward, recorder.blas_users = kept[:2]
        torch.set_autocast_cache_enabled(kept[2])


class _Call:
    """One call of a compiled module."""

    def __init__(self, recorder: Recorder, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.recorder, self.ledger = recorder, recorder.ledger
        self.tape = tape = DeviceTape(recorder)
        self._originals: dict[int, Tensor] = {}
        with _leaving_no_trace(recorder), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, tape.unpack):
            args, kwargs = tree_map_only(Tensor, self._cut_off, (args, kwargs))
            with tape:
                self.result = forward(*args, **kwargs)
            made = [storage for storage in tape.latest if storage not in tape.inputs]
            self._differentiate()
            self.returned = {tape.latest[each]: each for each in made if each.watch() is not None}
        weights = (tape.storage_of(each) for each in tape.outside.values() if isinstance(each, nn.Parameter))
        gradients = dict.fromkeys(each[0] for each in self.gradients if each)
        ends = Ends(tuple(self.returned), self.tangents, tuple(gradients), frozenset(tape.inputs[w] for w in weights))
        key = ends, tuple(tape.sizes), tuple(step[:4] for step in tape.steps)
        if key not in _known:
            if len(_known) > _MOST_GRAPHS:
                _known.clear()
            _known[key] = split(tape, ends)
        self.passes = _known[key]

    def _cut_off(self, argument: Tensor) -> Tensor:
        """A stand-in without the argument's hooks, which must not take the taped backward pass for the real one."""
        if argument.grad_fn is None:
            return argument
        leaf = argument.detach().requires_grad_()
        self._originals[id(leaf)], self.tape.outside[id(leaf)] = argument, leaf
        return leaf

    def _differentiate(self) -> None:
        """Tape the backward pass, and cut the result off from the eager graph."""
        tape = self.tape
        outputs = {id(each): each for each in tensors_in(self.result) if each.grad_fn or id(each) in self._originals}
        if any(tape.storage_of(each) in (None, *tape.inputs) or each.is_leaf for each in outputs.values()):
            raise NotImplementedError("a view of an input is returned")
        self.inputs = [each for each in tape.outside.values() if each.requires_grad and _is_from_outside(each, tape)]
        tangents = [torch.empty_like(each) for each in outputs.values()]
        self.tangents = tuple(value for value in map(tape.value_of, tangents) if value is not None)
        self.gradients: list[Any] = []
        if outputs and self.inputs:
            with tape, torch.autocast(self.recorder.device.kind, enabled=False):
                found = torch.autograd.grad(list(outputs.values()), self.inputs, tangents, allow_unused=True)
            self.gradients = [None if each is None else (tape.value_of(each), _layout(each)) for each in found]
        detached = {key: each.detach() for key, each in outputs.items()}
        self.outputs = list(detached.values())
        self.result = tree_map_only(Tensor, lambda each: detached.get(id(each), each), self.result)

    def run(self) -> Any:
        result, self.result, before = self.result, None, self.outputs
        inputs = [self._originals.get(id(each), each) for each in self.inputs]
        self.inputs, self._originals = [], {}
        if not any(self.gradients):
            self.forward()
            return result
        after = _Compiled.apply(self, *inputs)  # type: ignore[no-untyped-call]
        connected = dict(zip(map(id, before), after, strict=True))
        return tree_map_only(Tensor, lambda each: connected.get(id(each), each), result)

    def forward(self) -> list[Tensor]:
        """Allocate the forward pass, and return what it saves."""
        held = {value: entry.watch() for entry, value in self.tape.inputs.items()}
        self._play(self.passes.forward, held, {*self.returned, *self.passes.saved}, self.returned)
        self.tape.outside.clear()
        return [_over(held[value], (torch.uint8, 0, (0,), (1,))) for value in self.passes.saved]

    def zeros_for(self, tangent: int) -> UntypedStorage:
        with without_modes():
            storage = _new_storage(self.tape.sizes[tangent])
        entry = self.ledger.watch(storage, self.ledger.home)
        self.ledger.charge(entry, storage.nbytes(), self.recorder.origin(), "zeros for an unused output")
        return storage

    def backward(self, held: dict[int, Any]) -> list[Tensor | None]:
        self._play(self.passes.backward, held, {each[0] for each in self.gradients if each}, {})
        return [each and _over(held[each[0]], each[1]) for each in self.gradients]

    def _play(self, steps: Sequence[int], held: dict[int, Any], outputs: Collection[int], given: Any) -> None:
        """`held` has the storage of each value that is alive, and `given` the entry of each that the program has."""
        tape = self.tape
        outside = set(tape.inputs.values())
        for kernel in schedule([tape.steps[position] for position in steps], outputs):
            step, is_library = kernel.step, kind_of(kernel.step.operator) is Kind.LIBRARY
            for value in step.writes:
                spare = self._overwritten(kernel, value, held, outside)
                with without_modes():
                    storage = given[value].watch() if value in given else _new_storage(tape.sizes[value])
                entry = given.get(value) or self.ledger.watch(storage, self.ledger.home)
                self._charge(entry, kernel, value, spare)
                held[value] = storage
                del storage
            if is_library:
                self._take_scratch(step)
            for value in kernel.ends:
                held.pop(value, None)

    def _overwritten(self, kernel: Kernel, value: int, held: dict[int, Any], outside: Collection[int]) -> Entry | None:
        if kernel.certainty is not Certainty.UNLIKELY and kind_of(kernel.step.operator) is Kind.ELEMENTWISE:
            for each in kernel.ends:
                if each in held and each not in outside and self.tape.sizes[each] == self.tape.sizes[value]:
                    entry = self.ledger.entries.get(id_of_storage(held[each]))
                    is_ours = each not in self.returned and entry and entry.buffer and entry.buffer.size
                    if is_ours:
                        return entry
        return None

    def _charge(self, entry: Entry, kernel: Kernel, value: int, spare: Entry | None) -> None:
        step, size, now = kernel.step, self.tape.sizes[value], self.recorder.origin()
        origin = now._replace(layer=step.origin.layer, site=step.origin.site) if step.origin else now
        if spare:
            self.ledger.charge(spare, 0, origin, _FUSED)
        if kind_of(step.operator) is Kind.LIBRARY:
            own = next((each for each in step.buffers if each.size == size and each.category is not _SCRATCH), None)
            bounded = Bounded(size, own.low, own.high) if own else size
            self.ledger.charge(entry, bounded, origin, describe(step.operator).label)
        elif size:
            low, likely = (
                size * (kernel.certainty is Certainty.STORED),
                size * (kernel.certainty is not Certainty.UNLIKELY),
            )
            self.ledger.charge(entry, Bounded(likely, low, size), origin, _FUSED)

    def _take_scratch(self, step: Step) -> None:
        """A library's kernel takes what it does in eager code."""
        trace, origin = self.recorder.trace, self.recorder.origin()._replace(category=_SCRATCH)
        scratch = [each for each in step.buffers if each.category is _SCRATCH and each.end != LIVE]
        taken: dict[Buffer, Buffer] = {}
        for _, own in sorted((moment, each) for each in scratch for moment in (each.start, each.end)):
            if own not in taken:
                taken[own] = self.ledger.allocate(Bounded(own.size, own.low, own.high), origin, own.role or own.label)
                continue
            trace.free(taken[own])
            if own.role is KernelRole.CUDNN_SEARCH:
                trace.empty_cache()
        if describe(step.operator).uses_blas:
            self.recorder.use_blas()


_SCRATCH = Category.WORKSPACE


class _Compiled(torch.autograd.Function):
    """As AOTAutograd's: an unused output gets a gradient of zeros, and a saved tensor goes after its last use."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *_inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)  # Autograd would hold its zeros for the whole pass.
        ctx.save_for_backward(*call.forward())
        outputs, call.outputs = tuple(call.outputs), []
        return outputs

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        held = {value: each.untyped_storage() for value, each in zip(call.passes.saved, ctx.saved_tensors, strict=True)}
        for value, tangent in zip(call.tangents, tangents, strict=True):
            held[value] = call.zeros_for(value) if tangent is None else tangent.untyped_storage()
        ctx.maybe_clear_saved_tensors()
        return None, *call.backward(held)


def _is_from_outside(tensor: Tensor, tape: DeviceTape) -> bool:
    """And not a view of such a tensor, made on the tape."""
    return is_traced(tensor) and (tensor.grad_fn is None or node_number(tensor.grad_fn) < tape.first_node)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _new_storage(size: int) -> UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device=META).untyped_storage()


def _over(storage: UntypedStorage | None, layout: tuple[Any, ...]) -> Tensor:
    with without_modes():
        storage = _new_storage(0) if storage is None else storage
        return torch.empty(0, dtype=layout[0], device=storage.device).set_(storage, *layout[1:])
