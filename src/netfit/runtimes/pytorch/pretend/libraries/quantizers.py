"""Lets transformers load quantized models, and `Trainer` make an 8-bit AdamW, without their GPU packages.

bitsandbytes itself is used if it is installed. Every other format always gets the layers of `quantized_layers`.
"""

from __future__ import annotations

import importlib.util
from typing import Any

from netfit.formats.pytorch.internals import device_interceptor
from netfit.formats.pytorch.quantization import Quantization, read_quantization
from netfit.runtimes.pytorch.pretend.libraries.adamw8bit import TrainersAdamW8bit
from netfit.runtimes.pytorch.pretend.libraries.quantized_layers import BITSANDBYTES, LEAST_CAPABILITY, quantize
from netfit.runtimes.pytorch.pretend.patches import Patches

_8BIT_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit")


def adapt_quantizers(auto: Any, patches: Patches) -> None:
    def from_config(original: Any, config: Any, **kwargs: Any) -> Any:
        scheme = read_quantization(config if isinstance(config, dict) else config.to_dict())
        if scheme is None or getattr(config, "dequantize", False):
            return original(config, **kwargs)
        if device_interceptor().target.capability < LEAST_CAPABILITY.get(scheme.method, (0, 0)):
            return original(config, **kwargs)  # It expands the weights.
        if scheme.method in BITSANDBYTES and importlib.util.find_spec("bitsandbytes"):
            return original(config, **kwargs)
        return _quantizer(auto, scheme, config)

    patches.wrap(auto.AutoHfQuantizer, "from_config", from_config, static=True)


def _quantizer(auto: Any, scheme: Quantization, config: Any) -> Any:
    class Quantizer(auto.HfQuantizer):  # type: ignore[misc]
        """As for a checkpoint that is stored packed. transformers' bitsandbytes leaves stacked experts alone."""

        is_trainable = scheme.method not in LEAST_CAPABILITY

        def is_serializable(self, *_args: Any, **_kwargs: Any) -> bool:
            return True

        def update_device_map(self, device_map: Any) -> Any:
            return device_map or ({"": 0} if scheme.method in BITSANDBYTES else None)

        def _process_model_before_weight_loading(self, model: Any, **_kwargs: Any) -> None:
            quantize(model, scheme.without_experts() if scheme.method in BITSANDBYTES else scheme)
            self.packings = {name: vars(each).get("quant_state") for name, each in model.named_parameters()}

        def _process_model_after_weight_loading(self, model: Any, **_kwargs: Any) -> Any:
            for name, each in model.named_parameters():
                if packing := self.packings.get(name):
                    each.quant_state = packing
            # peft takes either flag for both formats, and the one for 4 bits makes transformers import bitsandbytes.
            model.is_loaded_in_8bit = scheme.method in BITSANDBYTES
            return model

    return Quantizer(auto.AutoQuantizationConfig.from_dict(config) if isinstance(config, dict) else config)


def adapt_trainer(trainer: Any, patches: Patches) -> None:
    def choose(original: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        if args.optim in _8BIT_ADAMW and not importlib.util.find_spec("bitsandbytes"):
            return TrainersAdamW8bit, {"lr": args.learning_rate}
        return original(args, *rest, **kwargs)

    patches.wrap(trainer.Trainer, "get_optimizer_cls_and_kwargs", choose, static=True)
