"""Watches a script's models and optimizers, which it makes and calls as it likes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from netfit.formats.pytorch.internals import current_node, device_interceptor
from netfit.memory import Category, Phase
from netfit.memory.trace import LIVE
from netfit.runtimes.pytorch.feeding import tensors_in
from netfit.runtimes.pytorch.pretend.patches import Patches
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.script.messages import ModelCall, Observations
from netfit.runtimes.pytorch.tracing.recorder import Recorder
from netfit.runtimes.pytorch.tracing.state import allocating, assign_state


class Observer:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.trace, self.seen = recorder, recorder.trace, Observations()
        self.steps = 0
        """Calls of whole models and backward passes so far: what makes a loop one that may be cut short."""
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_weights: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._first_buffer = self._assigned_at = 0
        self._categories: list[Category] = []

    def install(self, patches: Patches) -> None:
        hooks = nn.modules.module
        patches.enter_context(hooks.register_module_forward_pre_hook(self._before_call))
        patches.enter_context(self.recorder.layers.hooking_all())
        patches.enter_context(hooks.register_module_forward_hook(self._after_call))
        patches.enter_context(register_optimizer_step_pre_hook(self._before_update))
        patches.enter_context(register_optimizer_step_post_hook(self._after_update))
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(torch.autograd, "grad", self._backward)
        for name in ("to", "cuda", "half", "bfloat16", "float", "to_empty"):
            patches.wrap(nn.Module, name, self._move)

    def site(self) -> str | None:
        return self.recorder.origin().site

    def name_state(self) -> None:
        assign_state(self.recorder, list(self._optimizers))

    def _is_whole_model(self, module: nn.Module) -> bool:
        if self.recorder.layers.running or current_node() is not None or not device_interceptor():
            return False
        if module not in self._has_weights:
            self._has_weights[module] = next(module.parameters(), None) is not None
        return self._has_weights[module]

    def _before_call(self, module: nn.Module, _args: Any) -> None:
        if self._is_whole_model(module):
            site, calls = self.site(), self.seen.calls
            is_again = Phase.STEADY in self.trace.phase_starts or any(call.site == site for call in calls)
            self.trace.begin(Phase.STEADY if is_again else Phase.FIRST_RUN)
            calls.append(ModelCall(site, len(self.trace.events), module.training and torch.is_grad_enabled()))
            self._first_buffer = len(self.trace.buffers)
            self.steps += 1

    def _after_call(self, module: nn.Module, _args: Any, output: Any) -> None:
        if not self._is_whole_model(module):
            return
        if len(self.recorder.layers.visits) > self._assigned_at:
            self._assigned_at = len(self.recorder.layers.visits)
            self.name_state()
        call, outputs = self.seen.calls[-1], tensors_in(output)
        wanting: list[Any] = [each for each in outputs if each.grad_fn is not None]
        if wanting:
            own = set(map(self.recorder.ledger.buffer, outputs))
            made = (each for each in self.trace.buffers[self._first_buffer :] if each.end == LIVE and each not in own)
            kept = sum(each.size for each in made if each.category is Category.ACTIVATIONS)
            self.seen.calls[-1] = call._replace(graph_bytes=kept)
            for tensor in wanting:
                tensor.register_hook(lambda _gradient: self.seen.differentiated.add(call.site))

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.steps += 1
        if Phase.FIRST_RUN not in self.trace.phase_starts:
            self.trace.begin(Phase.FIRST_RUN)
        return original(*args, **kwargs)

    def _move(self, original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with allocating(self.recorder, Category.WEIGHTS):
            return original(module, *args, **kwargs)

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """A closure, as Lightning and LBFGS pass, runs the model from inside the optimizer's step."""
        self._optimizers.add(optimizer)
        self._categories.append(self.recorder.category)
        self.recorder.category = Category.OPTIMIZER

        def outside(closure: Any) -> Any:
            def run() -> Any:
                with allocating(self.recorder, Category.ACTIVATIONS):
                    return closure()

            return run if callable(closure) else closure

        return (args[0], *map(outside, args[1:])), {name: outside(each) for name, each in kwargs.items()}

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        self.recorder.category = self._categories.pop()
        if self._categories:
            return
        self.seen.updates.append(len(self.trace.events))
        self.name_state()
        for tensor in tensors_in(list(optimizer.state.values())):
            if (buffer := self.recorder.ledger.buffer(tensor)) and buffer.role is None:
                self.recorder.ledger.assign(tensor, TensorRole.OPTIMIZER_STATE, Category.OPTIMIZER)
