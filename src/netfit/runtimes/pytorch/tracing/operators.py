"""What the recorder needs to know of an operator, read once from its schema."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netfit.formats.pytorch.internals import is_composite, written_arguments
from netfit.runtimes.pytorch.kernels.common import MATRIX_PRODUCTS
from netfit.runtimes.pytorch.roles import TensorRole

_SELECTIONS = frozenset(
    {"nonzero", "masked_select", "_unique2", "unique_consecutive", "unique_dim", "bincount", "repeat_interleave", "nms"}
)
_READS = frozenset({"_local_scalar_dense", "equal", "allclose"})
_WITHOUT_MEMORY = frozenset({"profiler", "c10d", "prim"})
"""Namespaces."""
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh"})
_BLAS = frozenset({*MATRIX_PRODUCTS, "mv", "addmv", "dot", "_grouped_mm"})
_ROLES = {
    **dict.fromkeys(("_softmax", "_safe_softmax"), TensorRole.SOFTMAX),
    "_log_softmax": TensorRole.LOG_SOFTMAX,
    **dict.fromkeys(
        ("_log_softmax_backward_data", "nll_loss_backward", "nll_loss2d_backward"), TensorRole.LOSS_GRADIENT
    ),
}


class Effect(Enum):
    NONE = auto()
    """It returns a view, or has no tensors to speak of."""
    NEW = auto()
    IN_PLACE = auto()
    RESIZES = auto()
    """It may grow what it writes to, as `out=` does."""
    SELECTS = auto()
    """The size of its output depends on its input's values."""
    READS = auto()
    """It hands a value to Python."""


class Operator(NamedTuple):
    name: str
    effect: Effect
    label: str
    is_composite: bool
    is_pointwise: bool
    is_random: bool
    reads_no_values: bool
    """It takes only the shape and type from its tensor, as `zeros_like` does."""
    uses_blas: bool


@cache
def describe(func: Any) -> Operator:
    name = func.overloadpacket.__name__
    return Operator(
        name,
        _effect(func, name),
        _ROLES.get(name) or f"{name.strip('_').removeprefix('native_')} output",
        is_composite(func),
        torch.Tag.pointwise in func.tags,
        torch.Tag.nondeterministic_seeded in func.tags,
        name.endswith("_like") or name.startswith("new_"),
        name in _BLAS,
    )


def _effect(func: Any, name: str) -> Effect:
    if func.is_view or name in _UNDECLARED_VIEWS or func.namespace in _WITHOUT_MEMORY:
        return Effect.NONE
    if name in _SELECTIONS:
        return Effect.SELECTS
    if name in _READS:
        return Effect.READS
    if not written_arguments(func):
        return Effect.NEW
    return Effect.IN_PLACE if name.endswith("_") and torch.Tag.inplace_view not in func.tags else Effect.RESIZES


def signature(values: Iterable[Any], tensors: list[Tensor], any_float: bool) -> tuple[Any, ...]:
    """What of some arguments decides an operator's outputs, as a key. Their tensors are added to `tensors`."""
    key: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.dtype))
        elif type(value) in (list, tuple):
            key.append(signature(value, tensors, any_float))
        elif type(value) is float:
            key.append(float if any_float else (value,))
        else:
            key.append(str(value) if type(value) is bool else value)
    return tuple(key)
