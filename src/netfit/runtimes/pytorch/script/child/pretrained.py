"""Pretrained models from their configs alone: no weights are downloaded or read."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from netfit.formats.pytorch.weightless import META
from netfit.memory import Category
from netfit.runtimes.pytorch.pretend import PretendDevice
from netfit.runtimes.pytorch.pretend.patches import always
from netfit.runtimes.pytorch.tracing.ledger import Place
from netfit.runtimes.pytorch.tracing.state import allocating

_WEIGHT_FILES = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.msgpack", "*.h5", "*.onnx*", "*.gguf", "*.pb"]


class _NoWeights(dict[str, Any]):
    """A state dict that is not to be loaded."""


class Pretrained:
    """Each public method is given a module of the library that it is named after."""

    def __init__(self, pretend: PretendDevice) -> None:
        self.pretend, self.patches, self.recorder = pretend, pretend.patches, pretend.recorder

        def load_state_dict(original: Any, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(state_dict, _NoWeights):
                return original(module, {}, strict=False)._replace(missing_keys=[])
            return original(module, state_dict, *args, **kwargs)

        self.patches.wrap(nn.Module, "load_state_dict", load_state_dict)

    def torchvision(self, api: Any) -> None:
        self.patches.answer(api.WeightsEnum, {"get_state_dict": lambda *_args, **_kwargs: _NoWeights()})

    def timm(self, builder: Any) -> None:
        self.patches.answer(builder, dict.fromkeys(("load_pretrained", "load_custom_pretrained"), always(None)))

    def hub(self, module: Any) -> None:
        def without_weights(original: Any, *args: Any, ignore_patterns: Any = None, **kwargs: Any) -> Any:
            own = [ignore_patterns] if isinstance(ignore_patterns, str) else ignore_patterns or []
            return original(*args, ignore_patterns=[*own, *_WEIGHT_FILES], **kwargs)

        self.patches.wrap(module, "snapshot_download", without_weights)

    def diffusers(self, module: Any) -> None:
        def from_pretrained(kind: Any, /, name: Any, **kwargs: Any) -> Any:
            where = {key: kwargs[key] for key in ("subfolder", "revision", "token", "cache_dir") if key in kwargs}
            model = kind.from_config(kind.load_config(name, **where))
            dtype = kwargs.get("torch_dtype") or kwargs.get("dtype")
            device = self.pretend.device if kwargs.get("device_map") not in (None, "cpu") else None
            return nn.Module.to(model, device=device, dtype=dtype).eval()

        self.patches.replace(module.ModelMixin, "from_pretrained", classmethod(from_pretrained))

    def transformers(self, module: Any) -> None:
        """The library's own loading runs, on traced tensors in place of the files' contents."""
        if not hasattr(module, "LoadStateDictConfig"):
            self.patches.replace(module.PreTrainedModel, "from_pretrained", classmethod(self._from_config))
            return
        self.patches.answer(module, {"_get_resolved_checkpoint_files": always((None, None))})
        self.patches.wrap(module, "_get_dtype", self._dtype)
        self.patches.wrap(module, "_get_device_map", self._device_map)
        self.patches.wrap(module.PreTrainedModel, "_load_pretrained_model", self._load, static=True)

    def _from_config(self, kind: Any, /, name: Any, *args: Any, config: Any = None, **kwargs: Any) -> Any:
        """For releases before 5.1, which load in another way."""
        dtype, place = kwargs.pop("torch_dtype", kwargs.pop("dtype", None)), kwargs.pop("device_map", None)
        if kwargs.get("quantization_config") or kwargs.get("load_in_4bit") or kwargs.get("load_in_8bit"):
            raise NotImplementedError("netfit's fake CUDA card loads quantized models with transformers 5.1 or later")
        config = config or kind.config_class.from_pretrained(name, **kwargs)
        dtype = config.torch_dtype if dtype == "auto" else getattr(torch, dtype) if isinstance(dtype, str) else dtype
        attention = {key: kwargs[key] for key in ("attn_implementation",) if key in kwargs}
        model = kind._from_config(config, *args, torch_dtype=dtype, **attention)
        return model.to(self.pretend.device if place not in (None, "cpu") else "cpu").eval()

    def _dtype(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if given["dtype"] == "auto" and getattr(given["config"], "dtype", None) is None and not given["state_dict"]:
            is_quantized = getattr(given["config"], "quantization_config", None)
            given["dtype"] = torch.float16 if is_quantized else torch.float32
            self.recorder.assumptions.note(f"A config names no type, so its weights are taken as {given['dtype']}.")
        return original(**given)

    def _device_map(
        self, original: Any, model: Any, device_map: Any, max_memory: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(device_map, str) or max_memory or not self.recorder.device.is_gpu:
            return original(model, device_map, max_memory, *args, **kwargs)
        self.recorder.assumptions.note(
            f'device_map="{device_map}" is taken to put the whole model on the card. If its weights do not fit, '
            "transformers leaves some on the CPU instead, where they run slowly and cannot be trained."
        )
        return {"": 0}

    def _load(
        self, original: Any, model: Any, state_dict: Any, files: Any, config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if state_dict is None:
            tied = getattr(model, "all_tied_weights_keys", None) or {}
            with self.recorder.placement.sending_to(Place.HOST):
                state_dict = {
                    name: torch.empty(each.shape, dtype=_stored_type(each, model, config), device=META)
                    for name, each in model.state_dict().items()
                    if name not in tied and isinstance(each, torch.Tensor)
                }
        with allocating(self.recorder, Category.WEIGHTS):
            return original(model, state_dict, files, config, *args, **kwargs)


def _stored_type(tensor: torch.Tensor, model: Any, config: Any) -> Any:
    """A weight that is quantized while it is loaded is in the file at full size."""
    is_quantized_now = config.hf_quantizer is not None and not config.hf_quantizer.pre_quantized
    return model.config.dtype if is_quantized_now and tensor.dim() == 2 else tensor.dtype
