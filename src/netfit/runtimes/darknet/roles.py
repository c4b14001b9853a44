"""What a Darknet buffer is for."""

from __future__ import annotations

from typing import Self, TypeAlias

from netfit import memory
from netfit.memory import Category

FLOAT = 4
_RESIZED = True


class Role(memory.Role):
    """`resized` marks those whose size follows the input's, so that a resize replaces them."""

    category: Category
    resized: bool

    def __new__(cls, label: str, category: Category, resized: bool = False) -> Self:
        role = str.__new__(cls, label)
        role._value_, role.category, role.resized = label, category, resized
        return role

    WEIGHTS = "weights", Category.WEIGHTS
    BIASES = "biases", Category.WEIGHTS
    STATISTICS = "batch-norm vectors", Category.WEIGHTS
    HALF_WEIGHTS = "half-precision weights", Category.WEIGHTS
    WEIGHT_COPY = "derived weights", Category.WEIGHTS

    WEIGHT_GRADIENT = "weight gradients", Category.GRADIENTS
    HALF_GRADIENT = "half-precision weight gradients", Category.GRADIENTS
    VECTOR_GRADIENT = "bias and batch-norm gradients", Category.GRADIENTS
    DELTA = "output gradient", Category.GRADIENTS, _RESIZED
    SHARED_DELTA = "shared output gradient", Category.GRADIENTS
    INNER_DELTA = "inner gradient", Category.GRADIENTS, _RESIZED
    FIXED_DELTA = "fixed gradient", Category.GRADIENTS

    MOMENTS = "Adam's moments", Category.OPTIMIZER
    VECTOR_MOMENTS = "Adam's moments of vectors", Category.OPTIMIZER
    AVERAGES = "moving averages", Category.OPTIMIZER

    OUTPUT = "output", Category.ACTIVATIONS, _RESIZED
    AVERAGED_OUTPUT = "averaged output", Category.ACTIVATIONS, _RESIZED
    NORM_INPUT = "batch-norm input", Category.ACTIVATIONS, _RESIZED
    NORMALIZED = "normalised output", Category.ACTIVATIONS, _RESIZED
    ACTIVATION_INPUT = "activation input", Category.ACTIVATIONS, _RESIZED
    INNER = "inner output", Category.ACTIVATIONS, _RESIZED
    STATE = "layer state", Category.ACTIVATIONS, _RESIZED
    KEPT_STATE = "fixed layer state", Category.ACTIVATIONS
    INPUT = "input", Category.ACTIVATIONS
    LABELS = "labels", Category.ACTIVATIONS

    SCRATCH = "layer scratch", Category.WORKSPACE
    WORKSPACE = "shared workspace", Category.WORKSPACE
    UNPACKED = "unpacked weights", Category.WORKSPACE
    STAGING = "half-precision staging", Category.WORKSPACE

    RECORD = "layer records", Category.OVERHEAD
    PINNED = "pinned buffer", Category.ACTIVATIONS, _RESIZED


Request: TypeAlias = tuple[Role, int]
"""One buffer of a layer, in bytes. A layer's per-filter vectors of one role count as one buffer."""
