"""Traced copies of a user's tensors, so that a trace never runs, changes or copies the real ones."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from netfit.errors import SettingError
from netfit.formats.pytorch.internals import is_traced
from netfit.formats.pytorch.weightless import META, is_small, lazy_like, map_tensors
from netfit.memory import Category
from netfit.runtimes.pytorch.tracing.placement import DEVICES
from netfit.runtimes.pytorch.tracing.recorder import Recorder
from netfit.runtimes.pytorch.tracing.state import allocating


class TracedCopies:
    """Each tensor's one copy on the device, converted to `dtype` if that is given."""

    def __init__(self, recorder: Recorder, dtype: torch.dtype | None) -> None:
        self.recorder, self.dtype = recorder, dtype
        self.place = recorder.ledger.home
        self._made: dict[int, tuple[Tensor, Tensor]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._made

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor not in self:
            with allocating(self.recorder, Category.WEIGHTS):
                self._made[id(tensor)] = tensor, self._copy(tensor)
        return self._made[id(tensor)][1]

    def _copy(self, tensor: Tensor) -> Tensor:
        dtype = self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype
        home = self.place
        if nn.parameter.is_lazy(tensor):
            return lazy_like(tensor, DEVICES[home], dtype)
        with self.recorder.placement.sending_to(home):
            if not isinstance(tensor, nn.Parameter):
                return tensor.detach().to(META, dtype, copy=True)
            copy = nn.Parameter(torch.empty_like(tensor.detach(), dtype=dtype, device=META), tensor.requires_grad)
        vars(copy).update(vars(tensor))
        return copy


@contextmanager
def running_user_code(copies: TracedCopies) -> Iterator[None]:
    """Swap the user's tensors for copies, and keep traced tensors out of the user's own optimizer."""
    thread = threading.get_ident()

    def guard(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if threading.get_ident() == thread and any(each in copies for each in parameters):
            raise SettingError("step: it would change your own optimizer; use the model and optimizer that it is given")

    with register_optimizer_step_pre_hook(guard), _OnCopies(copies):
        yield


class _OnCopies(TorchFunctionMode):
    """For a user's code, which may reach real tensors through a closure or a global."""

    def __init__(self, copies: TracedCopies) -> None:
        self.copies = copies

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(map(self._holds_foreign, (*args, *kwargs.values()))):
            args, kwargs = map_tensors(self._swapped, (args, kwargs))
        return func(*args, **kwargs)

    def _holds_foreign(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            is_real = not is_traced(value) and (isinstance(value, nn.Parameter) or not is_small(value))
            return value in self.copies or (is_real and self.copies.recorder.ledger.entry(value) is None)
        return type(value) in (list, tuple) and any(map(self._holds_foreign, value))

    def _swapped(self, tensor: Tensor) -> Tensor:
        return self.copies(tensor) if self._holds_foreign(tensor) else tensor
