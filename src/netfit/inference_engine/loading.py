"""Reading a constant into the form in which it is held, a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from netfit.errors import SettingError
from netfit.formats.onnx.weights import Array, Weight
from netfit.inference_engine.kernels.arrays import Values
from netfit.inference_engine.kernels.context import Context
from netfit.inference_engine.kernels.convolution import FILTER_TRANSFORM
from netfit.inference_engine.kernels.views import channels_first
from netfit.inference_engine.planning.weight_layouts import PANEL, WeightLayout, WeightOrder
from netfit.shapes import Shape

_HALF_LIMIT = float(np.finfo(np.float16).max)


class HalfRangeError(SettingError):
    """A weight is too large for fp16."""


def load(layout: WeightLayout, target: Values, context: Context, filters: range | None = None) -> None:
    """Fill `target` with the constant, or with those of its filters. A file that has changed is refused."""
    source, shape = layout.tensor.source, layout.tensor.shape or (1,)
    if source is None or not math.prod(shape):
        return
    columns = filters if layout.in_columns else None
    wanted = filters if filters and not columns else range(shape[0])
    read = _reader(source, shape, columns)
    target = target[: len(filters)] if filters else target

    def move(start: int, _worker: int) -> None:
        piece = read(start, min(start + layout.piece_rows, wanted.stop))
        if layout.dtype != layout.tensor.dtype and not max(piece.max(), -piece.min()) <= _HALF_LIMIT:
            raise HalfRangeError(f"precision: {layout.tensor.name} has values that fp16 cannot hold; use fp32")
        _store(layout, target, start - wanted.start, piece, context)

    context.pool.each(move, wanted[:: layout.piece_rows])


def _reader(source: ir.TensorProtocol, shape: Shape, columns: range | None) -> Callable[[int, int], Array]:
    """What gives a range of the first axis."""
    if not (isinstance(source, Weight) and source.streams and source.dims):
        whole = source.numpy().reshape(shape)
        whole = whole[:, columns.start : columns.stop] if columns else whole
        return lambda start, stop: whole[start:stop]
    if not columns:
        return source.rows
    firsts = range(columns.start, math.prod(shape), shape[1])
    return lambda start, stop: np.stack([source.elements(each, each + len(columns)) for each in firsts[start:stop]])


def _store_panels(layout: WeightLayout, target: Array, rows: slice, piece: Array) -> None:
    """`rows` are the filters that `piece` has, or its channels if those come first in the file."""
    _, taps, channels = layout.shape
    if not layout.filters_first:
        full = len(target) // PANEL * PANEL
        panels = target[:full].reshape(-1, channels, PANEL)
        panels[:, rows] = piece[:, :full].reshape(len(piece), -1, PANEL).swapaxes(0, 1)
        target[full:].reshape(channels, -1)[rows] = piece[:, full:, 0]
        return
    for start in range(rows.start - rows.start % PANEL, rows.stop, PANEL):
        panel, first = target[start : start + PANEL].reshape(taps, channels, -1), max(start, rows.start)
        panel[..., first - start : rows.stop - start] = piece[first - rows.start : start + PANEL - rows.start].T


def _store(layout: WeightLayout, target: Values, start: int, piece: Array, context: Context) -> None:
    """`piece` has the file's axes, and begins at `start` along the first."""
    rows, place = slice(start, start + len(piece)), context.arrays.from_host
    if layout.weight_order is WeightOrder.TENSOR:
        tensor = layout.tensor
        (channels_first(target) if tensor.is_image else target.reshape(-1, *tensor.shape[1:]))[rows] = place(piece)
        return
    piece = piece.reshape(*piece.shape[:2], -1)
    if layout.weight_order is WeightOrder.DEPTHWISE:
        target[:, rows] = place(piece[:, 0].T)
    elif layout.weight_order is WeightOrder.WINOGRAD:
        target[:, rows] = place((FILTER_TRANSFORM @ piece.reshape(-1, 9).T).reshape(36, len(piece), -1))
    elif layout.weight_order is WeightOrder.PANELS:
        _store_panels(layout, target, rows, piece)
    elif layout.filters_first:
        target[rows] = place(piece.swapaxes(1, 2))
    else:
        filters, channels = piece.shape[1], layout.shape[2]
        for group in range(rows.start // channels, (rows.stop - 1) // channels + 1):
            low, high = max(rows.start, group * channels), min(rows.stop, (group + 1) * channels)
            part = target[group * filters : (group + 1) * filters, :, low - group * channels : high - group * channels]
            part[...] = place(np.moveaxis(piece[low - start : high - start], 0, 2))
