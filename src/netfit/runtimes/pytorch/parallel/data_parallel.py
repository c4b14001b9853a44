"""What `nn.DataParallel` does on its first card, which holds the most (data_parallel.py, replicate.py, _functions.py).

That card keeps the whole batch if it was there, runs its share of it, gathers every output and sums every gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from netfit.formats.pytorch.internals import tree_map_only
from netfit.runtimes.pytorch.feeding import tensors_in
from netfit.runtimes.pytorch.tracing.placement import CARD


def forward_on_first_card(wrapper: nn.DataParallel[Any], *args: Any, **kwargs: Any) -> Any:
    cards, axis = len(wrapper.device_ids), wrapper.dim
    samples = next((each.shape[axis] for each in tensors_in([args, kwargs]) if each.dim()), 1)
    share = -(-samples // cards)
    args, kwargs = tree_map_only(Tensor, lambda each: each.chunk(cards, axis)[0].to(CARD), (args, kwargs))
    if share == samples:
        return wrapper.module(*args, **kwargs)
    trained = {name: each for name, each in wrapper.module.named_parameters() if each.requires_grad}
    replicas = _Broadcast.apply(*trained.values()) if trained else ()  # type: ignore[no-untyped-call]
    output = torch.func.functional_call(wrapper.module, dict(zip(trained, replicas, strict=True)), args, kwargs)
    return tree_map_only(Tensor, lambda each: _gathered(each, axis, share, samples), output)


def _gathered(own: Tensor, axis: int, share: int, samples: int) -> Tensor:
    """The other cards' outputs are taken to be like this one's."""
    own = own if own.dim() else own.view(1)
    whole = torch.cat([own, *[own.detach()] * (-(-samples // share) - 1)], axis)
    return whole.narrow(axis, 0, samples) if own.shape[axis] == share else whole


class _Broadcast(torch.autograd.Function):
    """The first card's replica shares the weights. Its gradients all wait for the others', and the sums are new."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.view_as(each) for each in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.clone() for each in gradients)
