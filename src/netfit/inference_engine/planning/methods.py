"""An algorithm and block sizes for a convolution, with the workspace they need and the time they should take."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from netfit.devices import Device, cudnn
from netfit.inference_engine.graph.operators import Convolution, Window
from netfit.inference_engine.planning import cost_model
from netfit.inference_engine.planning.request import Algorithm, Kernels, PlanRequest
from netfit.inference_engine.planning.weight_layouts import PANEL
from netfit.units import round_up

SCRATCH_BYTES = 256 << 10
"""What each thread has even with no workspace: room for the direct form's running sums."""

PACKED_PIXELS = 96
"""The most that loops/products.c gathers at a time for a packed product."""

WINOGRAD = (Algorithm.WINOGRAD, Algorithm.WINOGRAD_STORED)

_GAP, _LANES = 16, 8
"""Spare floats after a plane and after a column: GAP in loops/winograd.c, and LANES in loops/loops.h."""


class ConvProblem(NamedTuple):
    """One call of a convolution: some rows of its result, and some of its filters."""

    samples: int
    rows: int
    width: int
    channels: int
    filters: int
    """Like `channels`, of one group."""
    groups: int
    window: Window
    transposed: bool

    @classmethod
    def of(cls, op: Convolution, rows: int, filters: int) -> ConvProblem:
        extent, channels = op.primary.extent, op.inputs[0].extent.channels // op.groups
        sizes = extent.samples, min(rows, extent.height), extent.width, channels, filters // op.groups
        return cls(*sizes, op.groups, op.window, op.transposed)

    @property
    def depth(self) -> int:
        return self.window.taps * self.channels


class ConvMethod(NamedTuple):
    seconds: float
    worker_bytes: int
    """One thread's share of the workspace."""
    algorithm: Algorithm
    units: int
    """Tiles or pixels in a block."""
    filters: int
    channels: int
    library_bytes: int = 0
    """Workspace that cuDNN and torch allocate for themselves."""

    def workspace(self, workers: int) -> int:
        return workers * self.worker_bytes + self.library_bytes


def divide_up(size: int, part: int) -> int:
    return -(-size // part)


def rectangle(units: int, down: int, across: int) -> tuple[int, int]:
    """The rows and columns of units that an array kernel takes as one block."""
    columns = divide_up(across, divide_up(across, units))
    return min(units // columns, down), columns


def choose_method(
    problem: ConvProblem, request: PlanRequest, limit: float, *, stored: bool = False, streamed: bool = False
) -> ConvMethod:
    """The fastest method whose workspace is within `limit`. Filters are kept transformed only if `stored`.

    Filters that are `streamed` are not worth packing.
    """
    if problem.width == 1:  # The direct form would take a pixel at a time, and every thread has this much anyway.
        limit = max(limit, request.workers * SCRATCH_BYTES)
    fitting = [
        method
        for algorithm in _algorithms(problem, request, stored, streamed)
        for method in _frontier(problem, algorithm, request.kernels, request.workers, request.half, request.device)
        if method.workspace(request.workers) <= limit
    ]
    wanted = WINOGRAD if request.algorithm in WINOGRAD else (request.algorithm,)
    return min([method for method in fitting if method.algorithm in wanted] or fitting)


def _algorithms(problem: ConvProblem, request: PlanRequest, stored: bool, streamed: bool) -> Iterator[Algorithm]:
    yield Algorithm.DIRECT
    if problem.transposed:
        return
    yield Algorithm.IM2COL
    if request.kernels is Kernels.COMPILED and problem.groups == 1 and not (request.half or streamed):
        yield Algorithm.PACKED
    if problem.window[:3] == ((3, 3), (1, 1), (1, 1)):
        yield Algorithm.WINOGRAD_STORED if stored else Algorithm.WINOGRAD
    if request.kernels is Kernels.TORCH:
        yield Algorithm.CUDNN


@functools.lru_cache(maxsize=2048)
def _frontier(
    problem: ConvProblem, algorithm: Algorithm, kernels: Kernels, workers: int, half: bool, device: Device
) -> Sequence[ConvMethod]:
    """The algorithm's block sizes, from the fastest on, each needing clearly less workspace than the one before."""
    sizer = _BlockSizer(problem, kernels is Kernels.COMPILED, workers, half, device)
    if algorithm is Algorithm.DIRECT:
        return [sizer.direct()]
    frontier: list[ConvMethod] = []
    for method in sorted(sizer.methods(algorithm)):
        if not frontier or method.workspace(workers) < 0.8 * frontier[-1].workspace(workers):
            frontier.append(method)
    return frontier


def _even_parts(size: int, limits: Sequence[int], multiple: int = 1) -> set[int]:
    """For each limit, the part that cuts `size` evenly into the fewest pieces."""
    parts = (divide_up(size, divide_up(size, limit)) for limit in limits)
    return {min(divide_up(part, multiple) * multiple, size) for part in parts}


class _BlockSizer(NamedTuple):
    problem: ConvProblem
    compiled: bool
    workers: int
    half: bool
    device: Device

    def methods(self, algorithm: Algorithm) -> Iterator[ConvMethod]:
        problem, tile = self.problem, 4 if algorithm in WINOGRAD else 1
        down, across = divide_up(problem.rows, tile), divide_up(problem.width, tile)
        total = down * across * (problem.samples if self.compiled else 1)
        limits = [16 << power for power in range(14 if self.device.is_gpu else 7)]
        units = _even_parts(total, limits) | _even_parts(divide_up(total, self.workers), limits[-3:])
        filters = _even_parts(
            problem.filters, (32, 64, 128, 256, 512), 4 * PANEL if algorithm is Algorithm.PACKED else 8
        )
        if self.compiled and algorithm in WINOGRAD:
            channels = _even_parts(problem.channels, (64, 128, 256), 8)
        else:
            channels = {min(problem.depth, 256) if self.compiled else problem.channels}
        for size, *rest in itertools.product(units, filters, channels):
            shape = (1, size) if self.compiled else rectangle(size, down, across)
            strips = divide_up(down, shape[0]) * divide_up(across, shape[1]) * problem.samples
            blocks = divide_up(total, size) if self.compiled else strips
            build = (
                self._winograd
                if algorithm in WINOGRAD
                else self._packed
                if algorithm is Algorithm.PACKED
                else self._gathered
            )
            work, floats, library = build(algorithm, shape, *rest)
            yield self._method(algorithm, blocks, work, floats, size, *rest)._replace(library_bytes=library)

    def _method(
        self, algorithm: Algorithm, blocks: int, work: float, floats: int, units: int, filters: int, channels: int
    ) -> ConvMethod:
        blocks *= self.problem.groups * divide_up(self.problem.filters, filters)
        seconds = cost_model.blocks(blocks, work, self.workers, compiled=self.compiled, gpu=self.device.is_gpu)
        return ConvMethod(
            seconds * cost_model.cache_penalty(floats, gpu=self.device.is_gpu),
            4 * floats,
            algorithm,
            units,
            filters,
            channels,
        )

    def _padded(self, rows: int, columns: int) -> int:
        """Floats in an array kernel's copy of the source under a block."""
        window = self.problem.window
        return window.span(0, rows) * window.span(1, columns) * self.problem.channels

    def _winograd(
        self, algorithm: Algorithm, shape: tuple[int, int], filters: int, channels: int
    ) -> tuple[float, int, int]:
        tiles, stored = shape[0] * shape[1], algorithm is Algorithm.WINOGRAD_STORED
        if self.compiled:
            floats = 36 * (tiles * (filters + channels) + 2 * _GAP) + (0 if stored else 6 * (filters * channels + _GAP))
        else:
            floats = self._padded(4 * shape[0], 4 * shape[1]) + tiles * (72 * channels + 68 * filters)
            floats += 0 if stored else (45 if self.half else 36) * filters * channels
        step = cost_model.winograd_step(tiles, filters, channels, floats, stored=stored, compiled=self.compiled)
        results = cost_model.moving(36 * tiles * filters, floats, compiled=self.compiled)
        return step * self.problem.channels / channels + results, floats, 0

    def _packed(
        self, _algorithm: Algorithm, shape: tuple[int, int], filters: int, _channels: int
    ) -> tuple[float, int, int]:
        """A window of one tap with no padding is read where it lies."""
        pixels, depth, window = shape[1], self.problem.depth, self.problem.window
        column = 0 if window.taps == 1 and not any(window.pad + window.pad_end) else depth + _LANES
        floats, passes = min(pixels, PACKED_PIXELS) * column, divide_up(pixels, PACKED_PIXELS)
        work = cost_model.packed_product(pixels, round_up(filters, _LANES), depth, passes)
        return work + cost_model.moving(pixels * column, floats, compiled=True), floats, 0

    def _gathered(
        self, algorithm: Algorithm, shape: tuple[int, int], filters: int, channels: int
    ) -> tuple[float, int, int]:
        pixels, depth = shape[0] * shape[1], self.problem.depth
        columns = 0 if self.compiled and self.problem.window == Window() else pixels * (depth + _LANES)
        floats, library = pixels * filters, 0
        if self.compiled:
            floats += columns + self.half * filters * channels
        elif algorithm is Algorithm.CUDNN:
            columns, library = 0, self._cudnn_bytes(shape, filters)
            floats += self._padded(*shape) + self.half * filters * depth
        else:
            floats += pixels * filters + self._padded(*shape) + columns + self.half * filters * depth
        work = cost_model.product(pixels, filters, depth) + cost_model.first_use(filters * depth)
        work += cost_model.moving(columns + pixels * filters, floats, compiled=self.compiled)
        return work * (cost_model.CUDNN_SHARE if algorithm is Algorithm.CUDNN else 1), floats, library

    def _cudnn_bytes(self, shape: tuple[int, int], filters: int) -> int:
        """The block's result and the top of cuDNN's range. On torch's CPU tensors, a full set of columns stands in."""
        problem, window, pixels = self.problem, self.problem.window, shape[0] * shape[1]
        if not self.device.is_gpu:
            return 4 * (pixels * (2 * filters + problem.depth) + filters * problem.depth + self._padded(*shape))
        height, width = window.span(0, shape[0]), window.span(1, shape[1])
        described = cudnn.Convolution(
            1, problem.channels, height, width, filters, window.kernel, window.stride, dilation=window.dilation
        )
        return 4 * pixels * filters + cudnn.workspace(described, cudnn.Direction.FORWARD, self.device).high

    def direct(self) -> ConvMethod:
        """Its sums, a second set and a panel of widened filters together make SCRATCH_BYTES."""
        problem = self.problem
        phases = problem.window.stride if problem.transposed else (1, 1)
        width = divide_up(problem.width, phases[1])
        (pixels,), (filters,) = _even_parts(width, (128,)), _even_parts(problem.filters, (128,), 8)
        taps = max(problem.window.taps / (phases[0] * phases[1]), 1)
        work = taps * (
            cost_model.product(pixels, filters, problem.channels) + cost_model.first_use(filters * problem.channels)
        )
        work += cost_model.moving(pixels * filters * (2 if self.compiled else taps + 1), 0, compiled=self.compiled)
        blocks = problem.samples * problem.rows * phases[1] * divide_up(width, pixels)
        return self._method(Algorithm.DIRECT, blocks, work, 0, pixels, filters, min(problem.channels, 256))
