"""Convolution on arrays, a block of the result at a time, inside one thread's share of the workspace."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netfit.inference_engine.graph.operators import Convolution, Window
from netfit.inference_engine.kernels.arrays import Scratch, Values
from netfit.inference_engine.kernels.context import Operands, Task
from netfit.inference_engine.kernels.views import Strip, channels_first, channels_last, strips
from netfit.inference_engine.planning.methods import WINOGRAD, ConvMethod, divide_up, rectangle
from netfit.inference_engine.planning.request import Algorithm


def _on_both_axes(rows: list[list[float]]) -> np.ndarray:
    return np.kron(rows, rows).astype(np.float32)


# F(4x4, 3x3) from Lavin and Gray (arXiv:1509.09308, section 4.3), each transform as one matrix product.
INPUT_TRANSFORM = _on_both_axes(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
FILTER_TRANSFORM = _on_both_axes(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
OUTPUT_TRANSFORM = _on_both_axes([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def taps(padded: Values, window: Window, rows: int, columns: int) -> Iterator[Values]:
    """What each tap of the window sees of a padded block, for a result of that many rows and columns."""
    (stride_y, stride_x), (dilation_y, dilation_x) = window.stride, window.dilation
    for i, j in itertools.product(*map(range, window.kernel)):
        yield padded[i * dilation_y :: stride_y, j * dilation_x :: stride_x][:rows, :columns]


class _WorkItem(NamedTuple):
    strip: Strip
    columns: range
    filters: slice
    """Among the weights that are held."""
    first_result: int
    first_channel: int


class Convolver:
    def __init__(self, op: Convolution, operands: Operands, method: ConvMethod) -> None:
        self.op, self.operands, self.method, self.xp = op, operands, method, operands.xp
        self.source, self.weights = operands.inputs[0], operands.inputs[1].array
        self.channels = op.inputs[0].extent.channels // op.groups
        matrices = (INPUT_TRANSFORM, FILTER_TRANSFORM, OUTPUT_TRANSFORM) if method.algorithm in WINOGRAD else ()
        self.transforms = [operands.context.arrays.from_host(matrix) for matrix in matrices]

    def __call__(self, task: Task) -> None:
        context = self.operands.context
        run = {Algorithm.IM2COL: self._im2col, Algorithm.DIRECT: self._direct, Algorithm.CUDNN: self._cudnn}.get(
            self.method.algorithm, self._winograd
        )
        context.pool.each(lambda block, worker: run(block, Scratch(context.scratch[worker])), self._blocks(task))

    def _blocks(self, task: Task) -> Iterator[_WorkItem]:
        op, method, width = self.op, self.method, self.op.primary.extent.width
        tile, step = 4 if method.algorithm in WINOGRAD else 1, op.window.stride[1] if op.transposed else 1
        down = 1 if method.algorithm is Algorithm.DIRECT else divide_up(task.bottom - task.top, tile)
        rows, columns = rectangle(method.units, down, divide_up(width, tile * step))
        covered = columns * tile * step
        lefts = (left + phase for left in range(0, width, covered) for phase in range(min(step, width - left)))
        spans = [range(left, min(left + covered, width), step) for left in lefts]
        held = task.filters or range(op.primary.extent.channels)
        each = len(held) // op.groups
        for strip, span, group, first in itertools.product(
            strips(self.operands.row_views(op), task.top, task.bottom, rows * tile),
            spans,
            range(op.groups),
            range(0, each, method.filters),
        ):
            filters = slice(group * each + first, group * each + min(first + method.filters, each))
            yield _WorkItem(strip, span, filters, held.start + filters.start, group * self.channels)

    def _padded(self, block: _WorkItem, scratch: Scratch, rows: int, columns: int) -> Values:
        """The source under that many results. Rows that no real result needs are not made yet, so they are zeros."""
        window, strip = self.op.window, block.strip
        padded = scratch.take(window.span(0, rows), window.span(1, columns), self.channels)
        real = window.span(0, strip.bottom - strip.top)
        corner = strip.top * window.stride[0] - window.pad[0], block.columns.start * window.stride[1] - window.pad[1]
        self.source.copy_padded(padded[:real], strip.sample, corner, block.first_channel, 0)
        padded[real:] = 0
        return padded

    def _widened(self, weights: Values, scratch: Scratch) -> Values:
        if not self.operands.context.request.half:
            return weights
        wide = scratch.take(*weights.shape)
        wide[...] = weights
        return wide

    def _store(self, block: _WorkItem, sums: Values, spare: Values) -> None:
        self.operands.store(self.op, sums, block.strip, block.columns, block.first_result, spare)

    def _winograd(self, block: _WorkItem, scratch: Scratch) -> None:
        matmul, channels, filters = self.xp.matmul, self.channels, block.filters.stop - block.filters.start
        rows, columns = block.strip.bottom - block.strip.top, len(block.columns)
        down, across = divide_up(rows, 4), divide_up(columns, 4)
        padded, patches = self._padded(block, scratch, 4 * down, 4 * across), scratch.take(36, down, across, channels)
        for point, values in enumerate(taps(padded, Window((6, 6), (4, 4)), down, across)):
            patches[point] = values
        inputs = matmul(self.transforms[0], patches.reshape(36, -1), out=scratch.take(36, down * across * channels))
        if self.method.algorithm is Algorithm.WINOGRAD_STORED:
            weights = self.weights[:, block.filters]
        else:
            compact = self._widened(self.weights[block.filters], scratch)
            weights = matmul(self.transforms[1], compact, out=scratch.take(filters, 36, channels)).swapaxes(0, 1)
        sums = scratch.take(36, down * across, filters)
        matmul(inputs.reshape(36, -1, channels), weights.swapaxes(1, 2), out=sums)
        points = matmul(self.transforms[2], sums.reshape(36, -1), out=scratch.take(16, down * across * filters))
        tiles = scratch.take(down, 4, across, 4, filters)
        tiles[...] = self.xp.moveaxis(points.reshape(4, 4, down, across, filters), (0, 1), (1, 3))
        result, spare = (each.reshape(4 * down, 4 * across, filters)[:rows, :columns] for each in (tiles, points))
        self._store(block, result, spare)

    def _im2col(self, block: _WorkItem, scratch: Scratch) -> None:
        window, rows, columns = self.op.window, block.strip.bottom - block.strip.top, len(block.columns)
        gathered = padded = self._padded(block, scratch, rows, columns)
        if window.taps > 1 or window.stride != (1, 1):
            gathered = scratch.take(rows, columns, window.taps, self.channels)
            for tap, values in enumerate(taps(padded, window, rows, columns)):
                gathered[:, :, tap] = values
        weights = self._widened(self.weights[block.filters], scratch)
        sums, spare = scratch.take(2, rows, columns, len(weights))
        flat = gathered.reshape(rows * columns, -1)
        self.xp.matmul(flat, weights.reshape(len(weights), -1).T, out=sums.reshape(rows * columns, -1))
        self._store(block, sums, spare)

    def _cudnn(self, block: _WorkItem, scratch: Scratch) -> None:
        """Torch hands channels-last tensors to cuDNN without copying them."""
        window = self.op.window
        padded = self._padded(block, scratch, block.strip.bottom - block.strip.top, len(block.columns))
        weights = self._widened(self.weights[block.filters], scratch).reshape(-1, *window.kernel, self.channels)
        result = self.xp.nn.functional.conv2d(
            channels_first(padded[None]), channels_first(weights), stride=window.stride, dilation=window.dilation
        )
        sums = channels_last(result[0])
        self._store(block, sums, scratch.take(*sums.shape))

    def _direct(self, block: _WorkItem, scratch: Scratch) -> None:
        weights = self.weights[block.filters]
        sums, part = scratch.take(2, 1, len(block.columns), len(weights))
        panel = scratch.take(len(weights) * self.method.channels)
        sums[...] = 0
        for tap, pixels, results in self._taps_inside(block):
            for first in range(0, self.channels, self.method.channels):
                some = slice(first, first + self.method.channels)
                matrix = self._widened(weights[:, tap, some], Scratch(panel))
                sums[0, results] += self.xp.matmul(pixels[:, some], matrix.T, out=part[0, results])
        self._store(block, sums, part)

    def _taps_inside(self, block: _WorkItem) -> Iterator[tuple[int, Values, slice]]:
        """Each tap that reads the source, with the pixels it reads and the block's results that they are for."""
        window, (_, height, width, _) = self.op.window, self.op.inputs[0].extent
        advance = 1 if self.op.transposed else window.stride[1]
        for tap, (i, j) in enumerate(itertools.product(*map(range, window.kernel))):
            y, x = self._source_of(0, block.strip.top, i), self._source_of(1, block.columns.start, j)
            if y is None or x is None or not 0 <= y < height:
                continue
            first, stop = divide_up(max(-x, 0), advance), min(len(block.columns), divide_up(width - x, advance))
            if first < stop:
                row = self.source.rows(Strip(block.strip.sample, y, y + 1))[0, x + first * advance :: advance]
                channels = slice(block.first_channel, block.first_channel + self.channels)
                yield tap, row[: stop - first, channels], slice(first, stop)

    def _source_of(self, axis: int, position: int, tap: int) -> int | None:
        """None if a transposed convolution skips this tap here."""
        window = self.op.window
        offset = tap * window.dilation[axis] - window.pad[axis]
        if not self.op.transposed:
            return position * window.stride[axis] + offset
        source, rest = divmod(position - offset, window.stride[axis])
        return None if rest else source
