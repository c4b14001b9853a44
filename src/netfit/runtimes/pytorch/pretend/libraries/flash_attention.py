"""FlashAttention for transformers, without its package.

PyTorch's flash kernel is a copy of FlashAttention 2's, and allocates as it does: the output and each row's log-sum-exp,
with a float32 gradient of the query in backward. A window or a cap on the scores changes no size. transformers' own
code around the kernel runs as it is, so a padded batch pays for its unpadded copies.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

from netfit.devices.cudnn.sizes import AMPERE
from netfit.formats.pytorch.internals import device_interceptor
from netfit.runtimes.pytorch.kernels.sdpa import HALVES, Attention
from netfit.runtimes.pytorch.pretend.patches import Patches
from netfit.runtimes.pytorch.tracing.attention import flash

_NAMES = re.compile(r"flash_attention_\d|kernels-community/(vllm-)?flash-attn.*")


def adapt_kernels(utils: Any, patches: Patches) -> None:
    def kernels(*_args: Any, **_kwargs: Any) -> tuple[Any, ...]:
        return _batched, _packed, None, utils._pad_input, utils._unpad_input

    patches.answer(utils, {"_lazy_imports": kernels})
    patches.replace(utils, "_loaded_implementation", None)


def adapt_models(modeling_utils: Any, patches: Patches) -> None:
    def accept(original: Any, model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if _NAMES.fullmatch(attn_implementation or "") and model._supports_flash_attn:
            return "flash_attention_2"
        return original(model, attn_implementation, *args, **kwargs)

    patches.wrap(modeling_utils.PreTrainedModel, "_check_and_adjust_attn_implementation", accept)


def _batched(query: Tensor, key: Tensor, value: Tensor, **_options: Any) -> Tensor:
    """`flash_attn_func`, for tensors of (batch, length, heads, width)."""
    if device_interceptor().target.capability[0] < AMPERE:
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer")
    if query.dtype not in HALVES:
        raise RuntimeError("FlashAttention only supports fp16 and bf16")
    with torch.autocast("cuda", enabled=False):
        output: Tensor = flash(Attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)))
    return output.transpose(1, 2)


def _packed(query: Tensor, key: Tensor, value: Tensor, **_options: Any) -> Tensor:
    """`flash_attn_varlen_func`, for sequences laid end to end."""
    return _batched(query[None], key[None], value[None]).squeeze(0)
