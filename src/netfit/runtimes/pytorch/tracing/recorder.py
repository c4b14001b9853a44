"""Records what every operator would allocate, while it runs on tensors that have no memory behind them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from netfit.bounds import Bounded
from netfit.devices.context import cublas_workspace
from netfit.errors import SettingError
from netfit.formats.pytorch.internals import DeviceInterceptor, current_node, is_traced, is_wrapper
from netfit.formats.pytorch.weightless import HOST, META, map_tensors, on_meta
from netfit.memory import Buffer, Category, Role, Trace
from netfit.memory.cuda_settings import cublas_workspace_in
from netfit.runtimes.pytorch.feeding import tensors_in
from netfit.runtimes.pytorch.kernel_roles import KernelRole
from netfit.runtimes.pytorch.kernels import KernelPlan, Layout, plan_call, plan_result
from netfit.runtimes.pytorch.kernels.call import Action, KernelTarget
from netfit.runtimes.pytorch.resident import CodePages, weights_pool
from netfit.runtimes.pytorch.tracing.dependent import Assumptions, is_mask
from netfit.runtimes.pytorch.tracing.layers import LayerWatch
from netfit.runtimes.pytorch.tracing.ledger import Entry, Ledger, Origin, Place
from netfit.runtimes.pytorch.tracing.operators import Effect, Operator, describe, signature
from netfit.runtimes.pytorch.tracing.placement import Placement
from netfit.runtimes.pytorch.tracing.sites import Sites
from netfit.runtimes.pytorch.tracing.values import Values

_BLAS = "cuBLAS workspace"
_SUMS = frozenset({"add", "scatter", "scatter_add", "index_add", "index_put", "masked_scatter"})
_MOST_PLANS = 50_000
_CHECKED = KernelPlan(None, (), (), 0)
"""Stands for an operator that works in place, once its meta kernel has accepted the shapes."""
_SCALAR_BYTES = 64
"""Real tensors up to this size are step counts and the like, which are left out of the trace."""

aten = torch.ops.aten


@lru_cache(maxsize=4)
def _plans(_target: KernelTarget, _default_dtype: torch.dtype) -> dict[Any, KernelPlan]:
    """Plans by operator and signature. Most meta kernels are Python, and far slower than a look-up."""
    return {}


class Recorder(DeviceInterceptor):  # type: ignore[no-untyped-call]
    """`real_floats` is as for `Placement`. With `sites`, each buffer notes the user's line."""

    def __init__(self, trace: Trace, target: KernelTarget, real_floats: int = 0, sites: Sites | None = None) -> None:
        super().__init__()
        self.trace, self.target, self.device, self.sites = trace, target, target.device, sites
        self.ledger = Ledger(trace, Place.CARD if self.device.is_gpu else Place.HOST, weights_pool(self.device))
        self.placement = Placement(self.ledger, real_floats)
        self.values = Values(self.ledger)
        self.assumptions = Assumptions(self.values)
        self.code = CodePages(trace, self.device)
        self.layers = LayerWatch()
        self.category = Category.ACTIVATIONS
        """Of what is allocated outside the backward pass."""
        self.stream = 0
        self.generator = torch.Generator().manual_seed(0)
        """Stands for the card's."""
        self.environment: Mapping[str, str] = {}
        """The variables that the traced program has."""
        self.first_backward: int | None = None
        """The moment at which the first backward pass begins."""
        self.cards = 1
        """How many the program is told that there are. Only the first is traced."""
        self.refusal = ""
        self.is_compiling = False
        self.stand_ins: dict[str, Callable[..., Any]] = {}
        """By namespace. Each takes an operator, its arguments and its keywords, and may return NotImplemented."""
        self._searched: set[tuple[int, int]] = set()
        self.blas_users: set[tuple[bool, int]] = set()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and any(map(is_wrapper, types)):
            return NotImplemented  # A DTensor then calls the operator again, on the tensors inside it.
        operator, kwargs = describe(func), kwargs or {}
        stand_in = self.stand_ins.get(func.namespace) if self.stand_ins else None
        if stand_in and (result := stand_in(func, args, kwargs)) is not NotImplemented:
            return result
        if operator.is_composite and _skips_autograd(args):
            with self, self.placement.sending_to(self.placement.destination):  # Autograd would have taken it apart.
                return func.decompose(*args, **kwargs)
        if operator.effect is not Effect.NONE:
            return self._run(func, operator, args, kwargs)
        result = func(*args, **kwargs)
        return self._charged(result, operator) if operator.name == "lift_fresh" else result

    def origin(self) -> Origin:
        """Of what is allocated now. In backward, gradients are on only while a block is recomputed."""
        node, category = current_node(), self.category
        if node is not None:
            self.first_backward = len(self.trace.events) if self.first_backward is None else self.first_backward
            category = Category.ACTIVATIONS if torch.is_grad_enabled() else Category.GRADIENTS
        return Origin(category, self.layers.owner(node), self.stream, self.sites.current() if self.sites else None)

    def refuse(self, message: str) -> NoReturn:
        """For what cannot be modelled. The message is kept, since the program may catch the error and go on."""
        self.refusal = message
        raise SettingError(message)

    def check_card(self, device: torch.device) -> None:
        if device.index and device.index < self.cards:
            self.refuse(
                f"command: one process puts tensors on {device}, as device_map and model parallelism do, and netfit "
                "follows only the first card. Estimate it for one card, or with DDP or FSDP under torchrun"
            )
        if device.index:
            raise RuntimeError(f"CUDA error: invalid device ordinal {device.index}; netfit models one card, cuda:0")

    def scratch(self, size: Any, label: Role | str) -> None:
        """Memory that a fused kernel takes and gives back."""
        self.ledger.settle()
        self.trace.free(self.ledger.allocate(size, self.origin()._replace(category=Category.WORKSPACE), label))

    def count_flops(self, flops: int) -> None:
        self.layers.count_flops(flops)

    def use_blas(self) -> None:
        """cuBLAS has a workspace for each thread and stream; autograd has its own thread (CublasHandlePool.cpp)."""
        user = current_node() is not None, self.stream
        if self.device.is_gpu and user not in self.blas_users:
            self.blas_users.add(user)
            asked = cublas_workspace_in(self.environment)
            size = cublas_workspace(self.device) if asked is None else asked
            self.ledger.allocate(size, self.origin()._replace(category=Category.WORKSPACE, layer=None), _BLAS)

    def read(self, tensor: Tensor) -> Tensor:
        """Real values for Python. Call it where the recorder does not intercept."""
        return self.assumptions.read(tensor, steers=bool(self.layers.running))

    def _run(self, func: Any, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.ledger.settle()
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        tensors: list[Tensor] = []
        key = func, signature(args, tensors, operator.is_pointwise), *kwargs, signature(kwargs.values(), tensors, True)
        traced, origin, effect = list(filter(is_traced, tensors)), self.origin(), operator.effect
        is_computing = bool(self.layers.running) or origin.category is Category.GRADIENTS
        place = self.placement.of_call(traced, kwargs.get("device"), origin, is_computing)
        if place is Place.CARD and (device := kwargs.get("device")) is not None:
            self.check_card(device)
        if place is Place.HOST and not traced and self._runs_for_real(func, operator, tensors, args, kwargs):
            if self.placement.destination and "device" in kwargs:
                kwargs = {**kwargs, "device": HOST}
            return self._charged(func(*args, **kwargs), operator)
        if effect is Effect.NEW:
            return self._new(func, operator, args, kwargs, key, place, origin)
        if effect is Effect.IN_PLACE:
            return self._in_place(func, operator, args, kwargs, key, origin)
        if effect is Effect.RESIZES:
            return self._resize(func, operator, args, kwargs, place, origin)
        if effect is Effect.SELECTS:
            return self._select(func, operator, args, kwargs, place, origin)
        return self.read(args[0]).item() if len(args) == 1 else self.assumptions.compare(func, args, kwargs)

    def _runs_for_real(
        self, func: Any, operator: Operator, tensors: Sequence[Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> bool:
        """For a call on the host whose tensors are all real."""
        if operator.effect is not Effect.NEW or (not tensors and "device" not in kwargs):
            return True
        if kwargs.get("device") == META and not self.placement.destination:
            return False  # It is wanted traced, to stand beside tensors that are.
        if not tensors or operator.reads_no_values:
            args, kwargs = on_meta(args, kwargs)
            return self.placement.stays_real(func(*args, **kwargs))
        return self.placement.real_floats > 0 or all(map(self.placement.stays_real, tensors))

    def _charged(self, result: Any, operator: Operator) -> Any:
        """Count real tensors, if it is the host whose memory is estimated."""
        if self.ledger.home is Place.HOST:
            for tensor in tensors_in(result):
                is_dense = tensor.layout is torch.strided and not is_traced(tensor)
                if is_dense and tensor.nbytes > _SCALAR_BYTES and not self.ledger.entry(tensor):
                    self.ledger.add(tensor, Place.HOST, self.origin(), operator.label)
        return result

    def _known_plans(self) -> dict[Any, KernelPlan]:
        plans = _plans(self.target, torch.get_default_dtype())
        if len(plans) > _MOST_PLANS:
            plans.clear()
        return plans

    def _new(
        self, func: Any, operator: Operator, args: Any, kwargs: Any, key: Any, place: Place | None, origin: Origin
    ) -> Any:
        name = operator.name
        if name == "_to_copy" and place is Place.HOST and self._is_read_out(args[0], kwargs):
            return self.read(args[0]).to(kwargs.get("dtype") or args[0].dtype, copy=True)
        if name == "embedding" and self.values.is_exact(args[1]):
            _check_rows(args[0], self.values.of(args[1]))
        if name == "index" and any(map(is_mask, args[1])):
            return self._run(func, operator, (args[0], self._positions(args[1])), kwargs)
        plans = self._known_plans()
        if (plan := plans.get(key)) is None:
            try:
                plan = plans[key] = plan_call(func, *on_meta(args, kwargs), self.target)
            except NotImplementedError:
                plan = plans[key] = plan_result(func, args, self._on_values(func, args, kwargs), self.target)
        outputs, entries = self._allocate(operator, plan, args, place, origin)
        if entries and origin.category not in (Category.GRADIENTS, Category.OPTIMIZER):
            self.values.note_result(func, operator, args, kwargs, entries, self._seed(operator, place, origin))
        return plan.container(outputs) if plan.container else outputs[0]

    def _is_read_out(self, tensor: Tensor, kwargs: dict[str, Any]) -> bool:
        """Whether a copy to the host is to be real: short tables of integers are wanted there for their values."""
        dtype = kwargs.get("dtype") or tensor.dtype
        is_moved = self.placement.of(tensor) is Place.CARD or kwargs.get("device") == HOST
        return is_moved and not (dtype.is_floating_point or dtype.is_complex) and self.values.can_give(tensor)

    def _positions(self, indices: Sequence[Any]) -> list[Any]:
        """`expandTensors` in IndexingUtils.h: each mask among the indices becomes the positions that it selects."""
        nonzero = aten.nonzero.default
        found = [self._run(nonzero, describe(nonzero), (each,), {}) if is_mask(each) else None for each in indices]
        pairs = zip(indices, found, strict=True)
        return [column for index, rows in pairs for column in ([index] if rows is None else rows.unbind(1))]

    def _on_values(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Learn the outputs of an operator that has no meta kernel, from its kernel for the CPU."""
        args, kwargs = map_tensors(lambda each: self.values.of(each).contiguous(), (args, kwargs))
        return func(*args, **({**kwargs, "device": HOST} if "device" in kwargs else kwargs))

    def _seed(self, operator: Operator, place: Place | None, origin: Origin) -> int:
        """A layer gets the same made-up values each time, and random numbers follow their generator's state."""
        if not operator.is_random or "attention" in operator.name:
            return origin.layer or 0
        generator = self.generator if place is Place.CARD else None
        return int(torch.randint(1 << 62, (), generator=generator, device=HOST))

    def _in_place(self, func: Any, operator: Operator, args: Any, kwargs: Any, key: Any, origin: Origin) -> Any:
        target = args[0]
        if not isinstance(target, Tensor):  # A foreach or fused operator: it allocates nothing and returns nothing.
            for tensor in target:
                self.values.forget(tensor)
            return None
        if not is_traced(target):
            return func(target, *map_tensors(self.values.of, args[1:]), **map_tensors(self.values.of, kwargs))
        if origin.category in (Category.GRADIENTS, Category.OPTIMIZER):
            self.values.forget(target)
        else:
            seed = self._seed(operator, self.placement.of(target), origin)
            self.values.note_change(func, operator, args, kwargs, seed)
        if key not in (plans := self._known_plans()) and not operator.name.startswith("_amp"):
            args, kwargs = on_meta(args, kwargs)
            func(*args, **kwargs)
            plans[key] = _CHECKED
        return target

    def _resize(
        self, func: Any, operator: Operator, args: Any, kwargs: Any, place: Place | None, origin: Origin
    ) -> Any:
        before = {id(each): each.untyped_storage().nbytes() for each in tensors_in([args, list(kwargs.values())])}
        args, kwargs = on_meta(args, kwargs)
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            entry, size = self.ledger.entry(tensor), tensor.untyped_storage().nbytes()
            if entry is None:
                self.ledger.add(tensor, place or Place.META, origin, operator.label)
            elif operator.name != "set_" and size != before.get(id(tensor), size):
                self.ledger.charge(entry, size, origin, operator.label)
            if torch.Tag.inplace_view not in func.tags or "resize" in operator.name:
                self.values.forget(tensor)
        return result

    def _select(
        self, func: Any, operator: Operator, args: Any, kwargs: Any, place: Place | None, origin: Origin
    ) -> Any:
        result, is_exact = self.assumptions.select(func, operator.name, args, kwargs)
        plan = plan_result(func, args, result, self.target)
        outputs, entries = self._allocate(operator, plan, args, place, origin)
        for (output, entry), found in zip(entries, tensors_in(result), strict=True):
            if not is_traced(found):
                self.values.learn(output, entry, found, exact=is_exact)
        return plan.container(outputs) if plan.container else outputs[0]

    def _allocate(
        self, operator: Operator, plan: KernelPlan, args: Sequence[Any], place: Place | None, origin: Origin
    ) -> tuple[list[Any], list[tuple[Tensor, Entry]]]:
        """The outputs, and the tensors among them with their entries."""
        outputs = [
            torch.empty_strided(each.shape, each.stride, dtype=each.dtype, device=META)
            if type(each) is Layout
            else each
            for each in plan.outputs
        ]
        is_home = place is self.ledger.home
        if is_home:
            self.code.read_for(operator.name, origin.category)
        if is_home and origin.category is Category.GRADIENTS and operator.name in _SUMS:
            self.ledger.add_sum(outputs[0], args[0], origin)
            return outputs, []
        scratch: dict[int, Buffer] = {}
        entries: dict[int, Entry] = {}
        for action, slot, size, label in plan.moves:
            if action is Action.OUTPUT:
                entries[slot] = self.ledger.add(outputs[slot], place or Place.META, origin, operator.label, size)
                entries[slot].is_stray = place is None
            elif is_home and action is Action.SEARCH:
                self._search((id(plan), slot), size, origin)
            elif is_home and action is Action.TAKE:
                scratch[slot] = self.ledger.allocate(size, origin._replace(category=Category.WORKSPACE), label)
            elif is_home:
                self.trace.free(scratch[slot])
        if is_home and operator.uses_blas:
            self.use_blas()
        if plan.flops and current_node() is None:
            self.count_flops(plan.flops)
        return outputs, [(outputs[slot], entries[slot]) for slot in sorted(entries)]

    def _search(self, key: tuple[int, int], size: int | Bounded, origin: Origin) -> None:
        """Once for each convolution's shapes, and then the cache is emptied (`run_single_conv` in Conv_v8.cpp)."""
        if torch.backends.cudnn.benchmark and key not in self._searched:
            self._searched.add(key)
            workspace = origin._replace(category=Category.WORKSPACE)
            self.trace.free(self.ledger.allocate(size, workspace, KernelRole.CUDNN_SEARCH))
            self.trace.empty_cache()


def _skips_autograd(args: Sequence[Any]) -> bool:
    return torch.is_inference_mode_enabled() or any(isinstance(each, Tensor) and each.is_inference() for each in args)


def _check_rows(table: Tensor, rows: Tensor) -> None:
    """The meta kernel reads no index, so it would take a sequence longer than the model's table of positions."""
    if rows.numel() and (last := int(rows.max())) >= len(table):
        raise IndexError(f"the embedding has {len(table)} rows, and row {last} is asked for")
