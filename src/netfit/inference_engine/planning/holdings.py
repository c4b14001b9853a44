"""The forms in which constants are kept."""

from __future__ import annotations

import math
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from netfit.formats.onnx.weights import Weight
from netfit.inference_engine.graph.operators import Convolution, Operator
from netfit.inference_engine.graph.tensors import Tensor
from netfit.memory.packing import aligned
from netfit.shapes import Shape

SMALL_BYTES = 4096
"""A constant this small is always resident, apart from the rest, since its values may depend on the input's size."""

PIECE_BYTES = 512 << 10
"""Of a file, read at a time."""

_SLOT_BYTES = 5 << 20
"""A streamed layer with more filters than this is read and run a part at a time."""


class Form(Enum):
    TENSOR = "as any tensor of its shape"
    FILTERS = "filter, tap, channel"
    DEPTHWISE = "tap, filter"
    WINOGRAD = "point, filter, channel"


class Holding(NamedTuple):
    """One constant in one form."""

    tensor: Tensor
    form: Form
    shape: Shape
    dtype: np.dtype[Any]
    groups: int = 1
    filters_first: bool = True

    @property
    def size(self) -> int:
        return aligned(math.prod(self.shape) * self.dtype.itemsize)

    @property
    def small(self) -> bool:
        return self.tensor.size <= SMALL_BYTES

    @property
    def in_pieces(self) -> bool:
        """Whether a part of it can be read without making the whole."""
        return not isinstance(self.tensor.source, Weight) or self.tensor.source.streams

    @property
    def piece_rows(self) -> int:
        """How much of the source's first axis is read at a time."""
        rows = math.prod(self.tensor.shape[:1])
        piece = PIECE_BYTES // (4 if self.form is Form.WINOGRAD else 1)
        return min(max(piece * rows // max(self.tensor.size, 1), 1), rows)

    def part(self) -> Holding:
        """As much of it as a streamed layer that runs alone holds at a time."""
        if self.form is not Form.FILTERS or self.groups > 1 or not (self.filters_first and self.in_pieces):
            return self
        fitting = max(_SLOT_BYTES * self.shape[0] // self.tensor.size, 1)
        filters = self.shape[0] if fitting >= self.shape[0] else 1 << fitting.bit_length() - 1
        return self._replace(shape=(filters, *self.shape[1:]))

    @property
    def is_part(self) -> bool:
        return math.prod(self.shape) < self.tensor.elements

    def transformed(self) -> Holding:
        return self._replace(form=Form.WINOGRAD, shape=(36, self.shape[0], self.shape[2]))


def holdings(op: Operator, *, half: bool) -> dict[int, Holding]:
    """The operator's constants in their compact forms, by their places among its inputs."""
    found = {
        position: Holding(tensor, Form.TENSOR, tuple(tensor.extent), tensor.dtype)
        for position, tensor in enumerate(op.inputs)
        if tensor.source is not None
    }
    if isinstance(op, Convolution):
        filters, taps, dtype = op.subject.extent.channels, op.window.taps, np.dtype("f2" if half else "f4")
        shape = (taps, filters) if op.depthwise else (filters, taps, op.inputs[0].extent.channels // op.groups)
        form = Form.DEPTHWISE if op.depthwise else Form.FILTERS
        found[1] = Holding(op.inputs[1], form, shape, dtype, op.groups, op.filters_first)
    return found
