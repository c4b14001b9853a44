"""Really running a job, for `netfit measure`. The CUDA path has not been run on a GPU."""

from __future__ import annotations

import copy
import importlib

import torch

from netfit.errors import SettingError
from netfit.formats import Model
from netfit.formats.pytorch import Network
from netfit.formats.pytorch.huggingface import HuggingFace
from netfit.formats.pytorch.network import refusing
from netfit.runtimes import RealRun
from netfit.runtimes.pytorch.language.loading import as_loaded, quantization_of
from netfit.runtimes.pytorch.loop import Loop, converted_dtype
from netfit.runtimes.pytorch.options import PyTorchSettings


class PyTorchRun(RealRun):
    """The loop that an estimate traces, with real weights. `settings` are resolved."""

    def __init__(self, model: Model[Network], settings: PyTorchSettings) -> None:
        importlib.import_module("torch._dynamo")  # Optimizers and model libraries load it, so the baseline counts it.
        self.network, self.settings = as_loaded(model.network, settings), settings
        self.device = torch.device("cuda" if settings.device.is_gpu else "cpu")
        if settings.options.parallel:
            raise SettingError("parallel: a model is measured in one process; measure your torchrun command instead")
        if settings.device.is_gpu and not torch.cuda.is_available():
            raise SettingError("device: PyTorch finds no CUDA GPU on this machine; use --device cpu")
        if isinstance(model.network, HuggingFace) and quantization_of(model.network, settings):
            raise SettingError("quantize: made-up weights cannot really be quantized; measure your own program instead")

    def load(self) -> None:
        if threads := self.settings.options.threads:
            torch.set_num_threads(threads)
        with refusing(f"{self.network.name} could not be loaded"):
            module = self.network.build(self.settings.options.num_classes)
            module.to(device=self.device, dtype=converted_dtype(module, self.settings))
            self.loop = Loop(self.network, module, self.settings, self.device)
            self.loop.make_optimizer()

    def another_request(self) -> PyTorchRun:
        """One that shares the loaded module, and has inputs of its own."""
        other = copy.copy(self)
        other.loop = Loop(self.network, self.loop.module, self.settings, self.device)
        return other

    def step(self) -> None:
        with refusing(f"{self.network.name} failed while running"):
            self.loop.step()
            if self.settings.device.is_gpu:
                torch.cuda.synchronize()
