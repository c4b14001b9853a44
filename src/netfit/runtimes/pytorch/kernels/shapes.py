"""Outputs of the operators whose meta kernels are slow, or lay them out otherwise than the real ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from netfit.formats.pytorch.weightless import META
from netfit.runtimes.pytorch.kernels.call import layout_of


def _laid_out(like: Tensor, layout: torch.memory_format) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=META, memory_format=layout)


def _convolution(image: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    transposed, groups = rest[4], rest[6]
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    if image.shape[1] != channels:
        raise ValueError(f"the convolution takes {channels} channels, not {image.shape[1]}")
    return _laid_out(torch.convolution(image, weight, *rest), layout_of(image, weight))


def _convolution_backward(gradient: Tensor, image: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    layout = layout_of(image, weight)
    outputs = _laid_out(image, layout), _laid_out(weight, layout), weight.new_empty(gradient.shape[1])
    return tuple(output if wanted else None for output, wanted in zip(outputs, rest[-1], strict=True))


def _batch_norm(image: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    for vector in rest[:4]:
        if vector is not None and len(vector) != image.shape[1]:
            raise ValueError(f"the batch norm takes {len(vector)} channels, not {image.shape[1]}")
    statistics = torch.empty(image.shape[1] if rest[4] else 0, device=META)
    return _laid_out(image, layout_of(image)), statistics, statistics


def _batch_norm_backward(_gradient: Tensor, image: Tensor, weight: Tensor | None, *rest: Any) -> tuple[Any, ...]:
    vector = (image if weight is None else weight).new_empty(image.shape[1])
    outputs = _laid_out(image, layout_of(image)), vector, vector
    return tuple(output if wanted else None for output, wanted in zip(outputs, rest[-1], strict=True))


def _grouped_mm(left: Tensor, right: Tensor, offsets: Tensor | None = None, *_rest: Any, **_kwargs: Any) -> Tensor:
    """The experts of a mixture. The real kernels fall back on a loop for the types that the meta kernel refuses."""
    if left.dim() == right.dim():
        groups = len(left if offsets is None else offsets)
        return left.new_empty(groups, left.shape[-2], right.shape[-1])
    return left.new_empty(left.shape[-2], right.shape[-1])


def _efficient_attention_backward(*args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
    """Before 2.14 the meta kernel gives keys and values the query's number of heads."""
    query, *_, bias = torch.ops.aten._scaled_dot_product_efficient_attention_backward(*args, **kwargs)
    key, value = (each.new_empty(each.transpose(1, 2).shape).transpose(1, 2) for each in args[2:4])
    return query, key, value, bias


def _like_each(tensors: Sequence[Tensor], *_args: Any, **_kwargs: Any) -> list[Tensor]:
    """The outputs of an elementwise foreach operator."""
    return list(tensors)


OUTPUTS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_attention_backward,
    "_grouped_mm": _grouped_mm,
    **{f"_foreach_{name}": _like_each for name in ("add", "sub", "mul", "div", "neg", "sqrt", "addcmul", "addcdiv")},
}
"""Only the shape, strides and type of what they return are used."""
