"""The fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoder` call in inference.

PyTorch's own Python decides when they run. The meta device lacks them, so these make the tensors that they make, after
attention.cpp, cuda/attention.cu and transformer.cpp in ATen/native/transformers. The CPU always builds the whole matrix
of scores, and so does a GPU if there is a mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from netfit.formats.pytorch.internals import forward_hooks, is_traced
from netfit.runtimes.pytorch.kernel_roles import KernelRole
from netfit.runtimes.pytorch.kernels.sdpa import MATH, Attention, choose_backend
from netfit.runtimes.pytorch.tracing.recorder import Recorder

_ALIGNMENT = 8
_LONGEST_FUSED_ROW = 1024
"""Beyond it `masked_softmax_cuda` fills a copy of the scores, and takes a plain softmax of that (cuda/SoftMax.cu)."""

_UNPADDED = "The encoder at {} drops padding. Its sequences are taken to have none, which needs the most."


@dataclass
class _Run:
    recorder: Recorder
    is_nested: bool = False
    """An encoder has packed its sequences into a nested tensor, for which a plain one stands."""


def stand_ins(recorder: Recorder) -> list[tuple[Any, str, Callable[..., Any]]]:
    """Each function's owner and name, and what takes the original and its arguments."""

    run = _Run(recorder)

    def for_traced(stand_in: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return (partial(stand_in, run) if is_traced(args[0]) else original)(*args, **kwargs)

    fused: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch, "_native_multi_head_attention", _attention),
        (torch, "_transformer_encoder_layer_fwd", _encoder_layer),
        (torch, "_nested_tensor_from_mask_left_aligned", _is_left_aligned),
        (torch, "_nested_tensor_from_mask", _without_padding),
        (Tensor, "to_padded_tensor", _padded),
    ]
    return [
        *((owner, name, partial(for_traced, stand_in)) for owner, name, stand_in in fused),
        (torch.overrides, "has_torch_function", _has_own_torch_function),
        (nn.TransformerEncoderLayer, "forward", partial(_with_own_hooks_only, recorder)),
    ]


def _has_own_torch_function(original: Callable[..., bool], values: Iterable[Any]) -> bool:
    """The pretend device's own mode must not turn the fast path off."""
    subclassed = [each for each in values if each is not None and type(each) not in (Tensor, nn.Parameter)]
    return bool(subclassed) and original(subclassed)


def _with_own_hooks_only(recorder: Recorder, forward: Any, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Nor must the hooks by which netfit follows layers. The layer looks for hooks among its `modules`."""

    def is_hooked(module: nn.Module) -> bool:
        return any(getattr(hook, "__self__", None) is not recorder.layers for hook in forward_hooks(module))

    with mock.patch.object(layer, "modules", partial(iter, list(filter(is_hooked, layer.modules())))):
        return forward(layer, *args, **kwargs)


def _is_left_aligned(_run: _Run, _source: Tensor, kept: Tensor) -> bool:
    return bool((kept[:, 1:] <= kept[:, :-1]).all())


def _without_padding(run: _Run, source: Tensor, *_mask: Any, **_options: Any) -> Tensor:
    run.recorder.assumptions.note(_UNPADDED)
    run.is_nested = True
    return source.clone()


def _padded(run: _Run, source: Tensor, *_padding: Any) -> Tensor:
    run.is_nested = False
    return source.clone()


def _attention(
    run: _Run, source: Tensor, _key: Tensor, _value: Tensor, width: int, heads: int, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    """Only self-attention takes the fast path."""
    weight, bias, out_weight, out_bias, mask, needs_weights, averages, _ = rest
    batch, length, _ = source.shape
    shape = batch, length, heads, width // heads
    if source.is_cuda and mask is None and not needs_weights and not shape[-1] % _ALIGNMENT:
        like = source.new_empty(shape[-1]).expand(shape).transpose(1, 2)
        if choose_backend(Attention(like, like, like), run.recorder.target) != MATH:
            parts: Any = [
                each.view(shape).transpose(1, 2) for each in functional.linear(source, weight, bias).chunk(3, -1)
            ]
            mixed = functional.scaled_dot_product_attention(*parts)
            return functional.linear(mixed.transpose(1, 2).reshape(source.shape), out_weight, out_bias), None
    projected = source @ weight.t()
    query, key, value = projected.new_empty(3, batch * heads, length, shape[-1])
    del projected
    scores: Any = _marked(run, torch.bmm(query, key.transpose(1, 2))).view(batch, heads, length, length)
    if mask is not None:
        scores = _masked_softmax(run, scores, mask)
    elif run.is_nested:  # Its softmax works on a copy, a sample at a time.
        scores = (_marked(run, scores.clone()), scores[0].softmax(-1))[0]
    run.recorder.count_flops(
        2 * scores.numel() * shape[-1]
    )  # Their product with the values is written over the queries.
    scores = scores if needs_weights else None
    output = functional.linear(value.new_empty(source.shape), out_weight, out_bias)
    return output, scores.sum(1) if needs_weights and averages else scores


def _masked_softmax(run: _Run, scores: Tensor, mask: Tensor) -> Tensor:
    flags = mask.to(torch.bool)
    flags = flags if scores.is_cuda else flags.contiguous()
    weights = _marked(run, torch.empty_like(scores))
    if scores.is_cuda and (scores.shape[-1] > _LONGEST_FUSED_ROW or not flags.is_contiguous()):
        weights = _marked(run, scores.clone()).softmax(-1)
    del flags
    return weights


def _marked(run: _Run, scores: Tensor) -> Tensor:
    if buffer := run.recorder.ledger.buffer(scores):
        buffer.role, buffer.label = KernelRole.ATTENTION_MATRIX, KernelRole.ATTENTION_MATRIX.value
    return scores


def _encoder_layer(run: _Run, source: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """Its activation and its sums are done in place."""
    projections, (_, norm_first), norms, (mask, mask_type) = rest[:4], rest[4:6], rest[7:11], rest[15:]
    first, second = rest[11:13], rest[13:15]

    def normed(value: Tensor, which: int, wanted: bool) -> Tensor:
        return functional.layer_norm(value, (width,), *norms[2 * which : 2 * which + 2]) if wanted else value

    value = normed(source, 0, norm_first)
    value = _attention(run, value, value, value, width, heads, *projections, mask, False, True, mask_type)[0]
    value = residual = normed(value.add_(source), 0, not norm_first)
    value = normed(value, 1, norm_first)
    value = functional.linear(functional.linear(value, *first), *second)
    return normed(value.add_(residual), 1, not norm_first)
