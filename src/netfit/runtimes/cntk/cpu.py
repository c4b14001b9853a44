"""What convolutions and poolings allocate on the CPU (Math/ConvolutionEngine.cpp at 0a41223).

MKL has no public source. Its rules were read from the call stacks of live allocations in the cntk 2.7.post2 wheel, on
an AMD EPYC, with MKL_DEBUG_CPU_TYPE=5 for the AVX2 kernels; `python -m benchmarks.cntk_accuracy` checks their totals.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from netfit.devices.cudnn import Direction
from netfit.formats.cntk.geometry import Geometry
from netfit.memory import Category, Role, Trace
from netfit.runtimes.cntk.compiled import CompiledNetwork, WindowedNode, minibatch_of
from netfit.runtimes.cntk.options import CAP, CntkSettings

_LANES = 8
"""Channels in a block of the AVX2 kernels' layout."""


class CntkRole(Role):
    """What convolutions and poolings keep, on either device."""

    TABLES = "index tables"
    UNROLLED = "MKL unrolled input"
    COPIES = "MKL layout copies"
    SHARED = "shared workspace"
    SEARCH = "autotuning workspace"
    CHOSEN = "cuDNN workspace"


def table_bytes(geometry: Geometry) -> int:
    """Four int32 for each output of one sample, and three for each element of each way that a window is cut short.

    See Math/ConvolveGeometry.h at 00230f8.
    """
    cuts = math.prod(
        min(1 + sum(-(-max(pad, 0) // span.stride) for pad in (span.lower, span.upper)), span.steps)
        for span in geometry.spans
    )
    return 16 * math.prod(geometry.result) + 12 * cuts * geometry.window


def directions(each: WindowedNode) -> Iterator[Direction]:
    """The passes that a convolution makes. A transposed one runs its mirror's the other way round."""
    there, back = Direction.FORWARD, Direction.BACKWARD_DATA
    yield back if each.geometry.transposed else there
    if each.trains_data:
        yield there if each.geometry.transposed else back
    if each.trains_kernel:
        yield Direction.BACKWARD_FILTER


def sample_cap(each: WindowedNode, settings: CntkSettings) -> int:
    """maxTempMemSizeInSamples, from the option or else the file; 0 is no cap."""
    cap = each.node.attributes.get(CAP) if settings.options.sample_cap is None else settings.options.sample_cap
    return cap if isinstance(cap, int) and cap > 0 else 0


def mkl_takes(each: WindowedNode) -> bool:
    """MKL declines volumes, and padding that is greater after the input than before it."""
    spans = each.geometry.spans
    return len(spans) <= 3 and all(span.lower >= span.upper for span in spans) and each.data.element_size != 2


def allocate(trace: Trace, compiled: CompiledNetwork, settings: CntkSettings) -> None:
    """Nothing here is freed, and only the one workspace is shared."""
    workspace = trace.alloc(0, Category.WORKSPACE, None, CntkRole.SHARED)
    for each in compiled.windowed:
        trace.alloc(table_bytes(each.geometry), Category.WORKSPACE, each.layer, CntkRole.TABLES)
        if each.node.op != "Convolution" or not each.geometry.shared:
            continue
        for direction in directions(each):
            if mkl_takes(each):
                elements, role = _mkl_buffers(each, direction, settings)
                trace.alloc(elements * each.data.element_size, Category.WORKSPACE, each.layer, role)
            needed = _workspace(each, direction, settings) * each.data.element_size
            if needed > workspace.size:
                # CPUMatrix::Resize makes the new array before it frees the old.
                grown = trace.alloc(needed, Category.WORKSPACE, each.layer, CntkRole.SHARED)
                trace.free(workspace)
                workspace = grown


def _mkl_buffers(each: WindowedNode, direction: Direction, settings: CntkSettings) -> tuple[int, Role]:
    """The elements that one pass of one convolution keeps."""
    geometry, threads = each.geometry, settings.options.threads or 1
    kernel = geometry.window * geometry.maps
    pointwise = all(span.kernel == span.stride == 1 for span in geometry.spans[:-1])
    channels = geometry.spans[-1].size // geometry.groups if len(geometry.spans) == 3 else 1
    samples = minibatch_of(settings).samples(each.data.dynamic)
    if settings.options.mkl_kernels == "avx2" and _has_direct_kernel(each, direction, channels):
        copied = math.prod(geometry.result) + (0 if channels % _LANES else math.prod(geometry.source))
        return copied * samples + kernel, CntkRole.COPIES
    unrolled = 0 if pointwise else geometry.window * geometry.positions
    partial_sums = kernel if direction is Direction.BACKWARD_FILTER and min(threads, samples) > 1 else 0
    return threads * (unrolled + partial_sums), CntkRole.UNROLLED


def _has_direct_kernel(each: WindowedNode, direction: Direction, channels: int) -> bool:
    """Otherwise MKL falls back on its generic kernel, even with AVX2."""
    geometry = each.geometry
    if geometry.maps // geometry.groups % _LANES or each.data.element_size != 4:
        return False
    if direction is not Direction.BACKWARD_DATA:
        return channels in (1, 3) or not channels % _LANES
    return not channels % _LANES and all(
        span.stride == 1 or (span.kernel > span.stride and not span.lower) for span in geometry.spans[:-1]
    )


def _workspace(each: WindowedNode, direction: Direction, settings: CntkSettings) -> int:
    """Elements of the shared workspace: under MKL a copy of the gradient that is added to, otherwise unrolled data."""
    geometry, samples = each.geometry, minibatch_of(settings).samples(each.data.dynamic)
    kernel, source = geometry.window * geometry.maps, math.prod(geometry.source)
    if mkl_takes(each):
        return {Direction.BACKWARD_DATA: source * samples, Direction.BACKWARD_FILTER: kernel}.get(direction, 0)
    samples = min(samples, sample_cap(each, settings) or samples)
    if direction is Direction.BACKWARD_DATA:
        channels = geometry.spans[-1].kernel
        return kernel + source // channels * samples * (kernel // channels + channels * (samples > 1))
    return geometry.positions * samples * (geometry.window + geometry.maps * (samples > 1))
