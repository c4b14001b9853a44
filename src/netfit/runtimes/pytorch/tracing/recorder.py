"""Records every operator's allocations while a module runs on the meta device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from netfit.devices.context import cublas_workspace
from netfit.formats.pytorch.weightless import META, Interceptor, is_small, on_meta
from netfit.memory import Buffer, Category, Role, Trace
from netfit.runtimes.pytorch.feeding import tensors_in
from netfit.runtimes.pytorch.kernels import KernelPlan, Layout, plan_call, plan_result
from netfit.runtimes.pytorch.kernels.call import Action, KernelTarget
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.resident import CodePages, weights_pool
from netfit.runtimes.pytorch.tracing.dependent import Assumptions, is_mask
from netfit.runtimes.pytorch.tracing.layers import LayerWatch
from netfit.runtimes.pytorch.tracing.ledger import Ledger
from netfit.runtimes.pytorch.tracing.operators import Effect, Operator, describe, signature
from netfit.runtimes.pytorch.tracing.values import Values

_BLAS = "cuBLAS workspace"
_SUMS = frozenset({"add", "scatter", "scatter_add", "index_add", "index_put", "masked_scatter"})
_MOST_PLANS = 50_000
_CHECKED = KernelPlan(None, (), (), 0)
"""Stands for an operator that works in place, once its meta kernel has accepted the shapes."""

_current_node = torch._C._current_autograd_node


@lru_cache(maxsize=4)
def _plans(_target: KernelTarget, _default_dtype: torch.dtype) -> dict[Any, KernelPlan]:
    """Plans by operator and signature. Most meta kernels are Python, and far slower than a look-up."""
    return {}


class Recorder(Interceptor):
    def __init__(self, trace: Trace, settings: PyTorchSettings) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self.device = trace, settings.device
        self.target = KernelTarget(self.device, settings.options.threads or 1)
        self.values = Values()
        self.ledger = Ledger(trace, self.values, weights_pool(self.device))
        self.assumptions = Assumptions(settings.options.selected, settings.options.item)
        self.code = CodePages(trace, self.device)
        self.layers = LayerWatch(torch.nn.Module())
        self.category = Category.ACTIVATIONS
        """Of what is allocated outside the backward pass."""
        self.first_backward: int | None = None
        """The moment at which the first backward pass begins."""
        self._plans = _plans(self.target, torch.get_default_dtype())
        self._blas: dict[bool, Buffer] = {}
        if len(self._plans) > _MOST_PLANS:
            self._plans.clear()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operator, kwargs = describe(func), kwargs or {}
        if operator.is_composite and _skips_autograd(args):
            with self:  # Autograd would have taken it apart.
                return func.decompose(*args, **kwargs)
        return func(*args, **kwargs) if operator.effect is Effect.NONE else self._run(func, operator, args, kwargs)

    @property
    def running_layer(self) -> str | None:
        return self.layers.visits[self.layers.running[-1]].title if self.layers.running else None

    def scratch(self, size: Any, label: Role | str) -> None:
        """Memory that a fused kernel takes and gives back."""
        self.ledger.settle()
        self.trace.briefly(size, Category.WORKSPACE, self.layers.owner(_current_node()), label)

    def _run(self, func: Any, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.ledger.settle()
        tensors: list[Tensor] = []
        key = func, signature(args, tensors, operator.is_pointwise), *kwargs, signature(kwargs.values(), tensors, True)
        on_host = not any(tensor.is_meta for tensor in tensors) and kwargs.get("device") != META
        if on_host and _stays_on_host(func, tensors, args, kwargs):
            return func(*args, **kwargs)
        known = all(map(self.values.knows, tensors))
        if operator.effect is Effect.NEW:
            return self._new(func, operator, args, kwargs, key, known)
        if operator.effect is Effect.IN_PLACE:
            return self._in_place(func, operator, args, kwargs, key, known)
        if operator.effect is Effect.RESIZES:
            return self._resize(func, operator, args, kwargs, known)
        if operator.effect is Effect.SELECTS:
            return self._select(func, operator, args, kwargs, known)
        if known:
            return self.values.compute(func, args, kwargs)
        if operator.name == "_local_scalar_dense":
            return self.assumptions.read(args[0], "item, or a test of a tensor", self.running_layer).item()
        return bool(self.assumptions.read(torch.tensor(True), operator.name, self.running_layer))

    def _new(
        self, func: Any, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], key: Any, known: bool
    ) -> Any:
        if operator.name == "_to_copy" and args[0].is_meta and kwargs.get("device", META) != META:
            return self._copy_to_host(args[0], kwargs.get("dtype"), known)
        if operator.name == "embedding" and self.values.knows(args[1]):
            _check_rows(args[0], self.values.of(args[1]))
        if operator.name == "index" and any(map(is_mask, args[1])):
            indices = self.assumptions.without_masks(args[1], self.values, self.running_layer)
            plan = plan_call(func, *on_meta((args[0], indices), {}), self.target)
        elif (found := self._plans.get(key)) is None:
            plan = self._plans[key] = plan_call(func, *on_meta(args, kwargs), self.target)
        else:
            plan = found
        outputs = self._allocate(operator, plan, args)
        if known and operator.is_repeatable and _worth_knowing(operator, made := tensors_in(outputs)):
            self._learn(made, self.values.compute(func, args, kwargs))
        return plan.container(outputs) if plan.container else outputs[0]

    def _in_place(
        self, func: Any, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], key: Any, known: bool
    ) -> Any:
        target = args[0]
        if not isinstance(target, Tensor):
            return None  # A foreach or fused operator: it allocates nothing and returns nothing.
        if known and operator.is_repeatable:
            self.values.compute(func, args, kwargs)
            return target
        self.values.forget(target)
        if key not in self._plans:
            args, kwargs = on_meta(args, kwargs)
            func(*args, **kwargs)
            self._plans[key] = _CHECKED
        return target

    def _resize(self, func: Any, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], known: bool) -> Any:
        args, kwargs = on_meta(args, kwargs)
        result = func(*args, **kwargs)
        category, layer = self._place(_current_node())
        for tensor in tensors_in(result):
            self.ledger.update(tensor, category, layer, operator.label)
            if not known or torch.Tag.inplace_view not in func.tags or "resize" in operator.name:
                self.values.forget(tensor)
        return result

    def _select(self, func: Any, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], known: bool) -> Any:
        if known:
            result = self.values.compute(func, args, kwargs)
        elif operator.name == "masked_select" and self.values.knows(args[1]):
            result = args[0].new_empty(int(self.values.of(args[1]).expand_as(args[0]).count_nonzero()))
        else:
            result = self.assumptions.selection(operator.name, args, kwargs, self.running_layer)
        plan = plan_result(func, args, result, self.target)
        outputs = self._allocate(operator, plan, args)
        if known:
            self._learn(outputs, result)
        return plan.container(outputs) if plan.container else outputs[0]

    def _copy_to_host(self, tensor: Tensor, dtype: torch.dtype | None, known: bool) -> Tensor:
        if known:
            return self.values.of(tensor).to(dtype or tensor.dtype, copy=True)
        return self.assumptions.read(tensor.to(dtype or tensor.dtype), "tolist, numpy or cpu", self.running_layer)

    def _learn(self, outputs: Sequence[Tensor], result: Any) -> None:
        for output, values in zip(outputs, tensors_in(result), strict=False):
            if output.shape == values.shape:
                self.values.learn(output, values)

    def _place(self, node: Any) -> tuple[Category, int | None]:
        """The category and the layer of what is allocated now. Gradients are on only while a block is recomputed."""
        if node is None:
            return self.category, self.layers.owner(None)
        if self.first_backward is None:
            self.first_backward = len(self.trace.events)
        return Category.ACTIVATIONS if torch.is_grad_enabled() else Category.GRADIENTS, self.layers.owner(node)

    def _allocate(self, operator: Operator, plan: KernelPlan, args: Sequence[Any]) -> list[Any]:
        node = _current_node()
        category, layer = self._place(node)
        outputs = [
            torch.empty_strided(each.shape, each.stride, dtype=each.dtype, device=META)
            if type(each) is Layout
            else each
            for each in plan.outputs
        ]
        self.code.read_for(operator.name, category)
        if category is Category.GRADIENTS and operator.name in _SUMS:
            self.ledger.add_sum(outputs[0], args[0], layer)
            return outputs
        scratch: dict[int, Buffer] = {}
        for action, slot, size, label in plan.moves:
            if action is Action.OUTPUT:
                self.ledger.add(outputs[slot], category, layer, operator.label, size)
            elif action is Action.TAKE:
                scratch[slot] = self.trace.alloc(size, Category.WORKSPACE, layer, label)
            else:
                self.trace.free(scratch[slot])
        if operator.uses_blas:
            self.use_blas()
        if plan.flops and node is None:
            self.count_flops(plan.flops)
        return outputs

    def count_flops(self, flops: int) -> None:
        if self.layers.in_first_pass and self.layers.running:
            self.layers.visits[self.layers.running[-1]].flops += flops

    def use_blas(self) -> None:
        """Each thread's cuBLAS handle keeps a workspace, and autograd has its own thread (CublasHandlePool.cpp)."""
        in_backward = _current_node() is not None
        if self.device.is_gpu and in_backward not in self._blas:
            self._blas[in_backward] = self.trace.alloc(cublas_workspace(self.device), Category.WORKSPACE, None, _BLAS)


def _worth_knowing(operator: Operator, outputs: Sequence[Tensor]) -> bool:
    """Uninitialised numbers are weights or results to come; uninitialised integers are a table about to be filled."""
    return all(is_small(each) and not ("empty" in operator.name and each.is_floating_point()) for each in outputs)


def _skips_autograd(args: Sequence[Any]) -> bool:
    return torch.is_inference_mode_enabled() or any(isinstance(each, Tensor) and each.is_inference() for each in args)


def _check_rows(table: Tensor, rows: Tensor) -> None:
    """The meta kernel reads no index, so it would take a sequence longer than the model's table of positions."""
    if rows.numel() and (last := int(rows.max())) >= len(table):
        raise IndexError(f"the embedding has {len(table)} rows, and row {last} is asked for")


def _stays_on_host(func: Any, tensors: Sequence[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Scalars and short integer tables, such as step counts and lengths, are really computed; the rest is traced."""
    if tensors or "device" not in kwargs:
        return all(map(is_small, tensors))
    made = func(*args, **{**kwargs, "device": META})
    return bool(made.numel() <= 1 or (is_small(made) and not made.is_floating_point()))
