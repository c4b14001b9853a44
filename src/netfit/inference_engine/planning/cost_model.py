"""How long work should take, in seconds on one thread.

The figures rank plans and promise no time. They come from timings on an AMD EPYC (Zen 3, AVX2) with OpenBLAS 0.3.31;
`python -m benchmarks.engine_kernels` prints them beside measured times. The packed product was timed on Zen 4.
Those for a GPU have not been measured.
"""

from __future__ import annotations

CUDNN_SHARE = 0.2
"""Of the time of a plain product: cuDNN is taken to be the fastest wherever its workspace fits."""

_NANO = 1e-9
_CACHED_FLOATS, _NEAR_FLOATS = 1 << 17, 1 << 20
"""What a core's own cache holds, and its share of the last level."""


def product(rows: int, columns: int, depth: int) -> float:
    """The BLAS's arithmetic, its packing of both sides, and the call."""
    return _NANO * (rows * columns * (depth / 47 + 0.15) + depth * (0.3 * columns + 0.2 * rows) + 400)


def packed_product(rows: int, columns: int, depth: int, passes: int) -> float:
    """The arithmetic, the source's way into the cache, and the weights' way in each of several passes over them."""
    again = 0 if columns * depth <= _CACHED_FLOATS else 0.05 * (passes - 1)
    return _NANO * (rows * columns * (depth / 47 + 0.05) + depth * (0.05 * rows + (0.15 + again) * columns) + 100)


def paired_products(flops_per_row: float, rows: int, workers: int) -> float:
    """One call for rows of attention or of a batched product, which packs the other factors anew for every few."""
    return _NANO * flops_per_row / 2 * (rows / 47 + 0.3 * -(-rows // 96)) / workers


def first_use(weights: int) -> float:
    """Bringing weights in from main memory."""
    return _NANO * 0.25 * weights


def moving(floats: float, working_floats: int, *, compiled: bool) -> float:
    """Gathering or transforming values, within a working set of the given size."""
    each = 0.2 if working_floats <= _CACHED_FLOATS else 0.25 if working_floats <= _NEAR_FLOATS else 0.4
    return _NANO * floats * (each if compiled else each + 1)


def winograd_step(
    tiles: int, filters: int, channels: int, working_floats: int, *, stored: bool, compiled: bool
) -> float:
    """The input transform and the 36 products for one block of channels."""
    weights = filters * channels
    inputs = moving(36 * tiles * channels, working_floats, compiled=compiled)
    transform = 0 if stored else 0.7 * moving(36 * weights, 15 * weights, compiled=compiled)
    return 36 * product(tiles, filters, channels) + inputs + transform + first_use((36 if stored else 9) * weights)


def cache_penalty(working_floats: int, *, gpu: bool) -> float:
    """How much longer a block takes for pushing everything else out of the caches."""
    return 1 if gpu else 1 + working_floats / _NEAR_FLOATS / 50


def blocks(count: int, each: float, workers: int, *, compiled: bool, gpu: bool) -> float:
    """Blocks shared among threads, with the Python that starts them."""
    if gpu:
        return count * (each / 100 + 200e-6)
    return -(-count // workers) * each + (5e-6 if compiled else 50e-6 * (count + 1))


def other_call(elements: int, workers: int) -> float:
    """One call of any other kernel."""
    return 15e-6 + _NANO * 0.5 * elements / workers


def streaming(size: int, *, in_pieces: bool, half: bool) -> float:
    """Reading `size` bytes of weights from the file's cached pages, or decoding them if they are not plain values."""
    return _NANO * size * ((0.4 if in_pieces else 20) + half)
