"""The forms in which constants are kept."""

from __future__ import annotations

import math
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from netfit.formats.onnx.weights import Weight
from netfit.inference_engine.graph.operators import Convolution, Operator
from netfit.inference_engine.graph.tensors import Tensor
from netfit.memory.packing import ALIGNMENT
from netfit.shapes import Shape
from netfit.units import round_up

SMALL_BYTES = 4096
"""A constant this small is always resident, apart from the rest, since its values may depend on the input's size."""

PIECE_BYTES = 512 << 10
"""Of a file, read at a time."""

PANEL = 16
"""Filters in a panel; the last may have fewer."""

_SLOT_BYTES = 5 << 20
"""A streamed layer with more filters than this is read and run a part at a time."""
_LEAST_COLUMNS = 4096
"""A part of a matrix whose filters are its columns takes a read for every row, which must not be short."""


class WeightOrder(Enum):
    TENSOR = "as any tensor of its shape"
    FILTERS = "filter, tap, channel"
    PANELS = "panel, tap, channel, filter of the panel"
    DEPTHWISE = "tap, filter"
    WINOGRAD = "point, filter, channel"


class WeightLayout(NamedTuple):
    """One constant in one form."""

    tensor: Tensor
    weight_order: WeightOrder
    shape: Shape
    dtype: np.dtype[Any]
    groups: int = 1
    filters_first: bool = True

    @property
    def size(self) -> int:
        return round_up(math.prod(self.shape) * self.dtype.itemsize, ALIGNMENT)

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
        piece = PIECE_BYTES // (4 if self.weight_order is WeightOrder.WINOGRAD else 1)
        return min(max(piece * rows // max(self.read_bytes, 1), 1), rows)

    def part(self) -> WeightLayout:
        """As much of it as a streamed layer that runs alone holds at a time."""
        separable = self.groups == 1 and self.in_pieces and (self.filters_first or len(self.tensor.shape) == 2)
        if self.weight_order is not WeightOrder.FILTERS or not separable:
            return self
        fitting = max(_SLOT_BYTES * self.shape[0] // self.tensor.size, 1 if self.filters_first else _LEAST_COLUMNS)
        filters = self.shape[0] if fitting >= self.shape[0] else 1 << fitting.bit_length() - 1
        return self._replace(shape=(filters, *self.shape[1:]))

    @property
    def is_part(self) -> bool:
        return math.prod(self.shape) < self.tensor.elements

    @property
    def in_columns(self) -> bool:
        """Whether it is some of the columns of a stored matrix."""
        return self.is_part and not self.filters_first

    @property
    def read_bytes(self) -> int:
        """Of all rows of the source, as far as one load reads them."""
        return math.prod(self.shape) * self.tensor.dtype.itemsize if self.in_columns else self.tensor.size

    def transformed(self) -> WeightLayout:
        return self._replace(weight_order=WeightOrder.WINOGRAD, shape=(36, self.shape[0], self.shape[2]))


def weight_layouts(op: Operator, *, half: bool) -> dict[int, WeightLayout]:
    """The operator's constants in their compact forms, by their places among its inputs."""
    found = {
        position: WeightLayout(tensor, WeightOrder.TENSOR, tuple(tensor.extent), tensor.dtype)
        for position, tensor in enumerate(op.inputs)
        if tensor.source is not None
    }
    if isinstance(op, Convolution):
        filters, taps, dtype = op.primary.extent.channels, op.window.taps, np.dtype("f2" if half else "f4")
        shape = (taps, filters) if op.depthwise else (filters, taps, op.inputs[0].extent.channels // op.groups)
        weight_order = WeightOrder.DEPTHWISE if op.depthwise else WeightOrder.FILTERS
        found[1] = WeightLayout(op.inputs[1], weight_order, shape, dtype, op.groups, op.filters_first)
    return found
