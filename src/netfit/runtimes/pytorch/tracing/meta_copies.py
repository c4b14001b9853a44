"""Meta copies of a user's tensors, so that a trace never runs, changes or copies the real ones."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from netfit.errors import SettingError
from netfit.formats.pytorch.weightless import HOST, META, WithoutCuda, is_small, lazy_like, map_tensors
from netfit.memory import Category
from netfit.runtimes.pytorch.tracing.recorder import Recorder


class MetaCopies:
    def __init__(self, recorder: Recorder, dtype: torch.dtype | None) -> None:
        self.recorder, self.dtype = recorder, dtype
        self._made: dict[int, tuple[Tensor, Tensor]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._made

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor not in self:
            category, self.recorder.category = self.recorder.category, Category.WEIGHTS
            self._made[id(tensor)] = tensor, self._copy(tensor)
            self.recorder.category = category
        return self._made[id(tensor)][1]

    def _copy(self, tensor: Tensor) -> Tensor:
        dtype = self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype
        if nn.parameter.is_lazy(tensor):
            return lazy_like(tensor, META, dtype)
        if not isinstance(tensor, nn.Parameter):
            return tensor.detach().to(META, dtype, copy=True)
        copy = nn.Parameter(torch.empty_like(tensor.detach(), dtype=dtype, device=META), tensor.requires_grad)
        vars(copy).update(vars(tensor))
        return copy


@contextmanager
def running_user_code(copies: MetaCopies) -> Iterator[None]:
    """Swap the user's tensors for copies, wait for no GPU, and keep meta tensors out of the user's own optimizer."""
    thread, synchronize = threading.get_ident(), torch.cuda.synchronize

    def guard(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if threading.get_ident() == thread and any(each in copies for each in parameters):
            raise SettingError("step: it would change your own optimizer; use the model and optimizer that it is given")

    def wait(*args: Any, **kwargs: Any) -> None:
        if threading.get_ident() != thread:
            synchronize(*args, **kwargs)

    with (
        register_optimizer_step_pre_hook(guard),
        mock.patch.object(torch.cuda, "synchronize", wait),
        _OnMetaCopies(copies),
    ):
        yield


class _OnMetaCopies(WithoutCuda):
    """For a user's code, which may name a device, or reach real tensors through a closure or a global."""

    def __init__(self, copies: MetaCopies) -> None:
        super().__init__(META)
        self.copies = copies

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(map(self._holds_foreign, (*args, *(kwargs or {}).values()))):
            args, kwargs = map_tensors(self._swapped, (args, kwargs))
        if func is Tensor.numpy and args[0].is_meta:
            return args[0].detach().to(HOST).numpy()
        if not self.copies.recorder.device.is_gpu and func in (Tensor.cpu, Tensor.to) and not self._stays_real(args[0]):
            args = [META if isinstance(each, str | torch.device) else each for each in args]
            func = Tensor.to if func is Tensor.to else lambda tensor, **_: tensor
        return super().__torch_function__(func, types, args, kwargs)

    def _stays_real(self, tensor: Tensor) -> bool:
        """Known integers, such as the lengths of sequences, are wanted on the host for their values."""
        return not tensor.is_floating_point() and self.copies.recorder.values.knows(tensor)

    def _holds_foreign(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value in self.copies or not (
                value.is_meta or (is_small(value) and not isinstance(value, nn.Parameter))
            )
        return type(value) in (list, tuple) and any(map(self._holds_foreign, value))

    def _swapped(self, tensor: Tensor) -> Tensor:
        return self.copies(tensor) if self._holds_foreign(tensor) else tensor
