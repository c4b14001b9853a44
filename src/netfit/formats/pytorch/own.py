"""A user's own module, given as an object or as `file.py:factory` or `package.module:factory`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from netfit.errors import SettingError
from netfit.formats.pytorch.internals import submodules
from netfit.formats.pytorch.libraries import without_downloads
from netfit.formats.pytorch.network import Network
from netfit.formats.pytorch.references import import_object
from netfit.formats.pytorch.weightless import HOST, copy_with, lazy_like


class Instance(Network):
    """A module that the user has built."""

    runs_user_code = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.module = _unwrapped(module, self.name)
        if self.module is not module:
            self.warnings += (
                f"The module inside {self.name} is what is estimated. For its wrapper, use the option `compile`, or "
                "`parallel` and `gpus`.",
            )

    def template(self, classes: int | None = None) -> nn.Module:
        _refuse_classes(self.name, classes)
        return self.module

    def build(self, classes: int | None) -> nn.Module:
        return copy_with(self.template(classes), _real_copy)


class Factory(Network):
    """A function or class of the user's that builds a module."""

    runs_user_code = takes_arguments = True

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.factory = import_object(source, "model")

    def build(self, classes: int | None) -> nn.Module:
        _refuse_classes(self.name, classes)
        with without_downloads():
            module = self.factory if isinstance(self.factory, nn.Module) else self.factory()
        if not isinstance(module, nn.Module):
            raise SettingError(f"{self.name} gave a {type(module).__name__}; it must return a torch.nn.Module")
        return _unwrapped(module, self.name)


def _unwrapped(module: nn.Module, name: str) -> nn.Module:
    """The plain module inside those that `torch.compile` and the data-parallel wrappers return."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module, name)
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        raise SettingError(f"{name} is TorchScript, which cannot be traced; pass the module that it was made from")
    return submodules(module).get("_orig_mod") or module


def _refuse_classes(name: str, classes: int | None) -> None:
    if classes is not None:
        raise SettingError(f"num_classes: {name} builds its own head; change it there, and leave the option out")


def _real_copy(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        return lazy_like(tensor, HOST, tensor.dtype)
    values = torch.zeros_like(tensor, device=HOST) if tensor.is_meta else tensor.detach().clone()
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
