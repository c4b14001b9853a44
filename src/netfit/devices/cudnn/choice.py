"""Which algorithm cuDNN is likely to pick, and which others it might.

The rule describes the "prefer fastest" forward choices of cuDNN 7.6.3 on a K80, a TITAN Xp and a T4 (see `sizes`).
That set's V100 rows are kept out of it, to score it by. No backward choice is on record, so those follow the forward
rule.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from netfit.bounds import Bounded
from netfit.devices.convolution import Algorithm, Convolution, Direction
from netfit.devices.cudnn.measured import from_measurements
from netfit.devices.cudnn.sizes import FFT_TILE, KEPLER, algorithm_sizes, generation, on_tensor_cores, transform_side
from netfit.devices.device import Device

_FEW_POSITIONS = 2048
"""With no more output positions than this in a batch, implicit GEMM leaves the card idle and im2col can win."""
_HALF_A_PADDED_BATCH, _WIDE = 8, 64
"""The smallest batch and the fewest channels at which non-fused Winograd was timed fastest."""
_POSITIONS_FOR_TILING = 128
"""Input positions in a batch for each channel. FFT tiling was never picked with fewer than 196."""


@lru_cache(maxsize=8192)
def workspace(
    conv: Convolution,
    direction: Direction,
    device: Device,
    *,
    limit: int | None = None,
    exclude: tuple[Algorithm, ...] = (),
) -> Bounded:
    """The workspace of the likely pick among the algorithms that need at most `limit` bytes, and its range."""
    allowed = {
        algorithm: size
        for algorithm, size in algorithm_sizes(conv, direction, device).items()
        if algorithm not in exclude and (limit is None or size <= limit)
    }
    candidates = [allowed[one] for one in _candidates(conv, direction, generation(device)) if one in allowed] or [0]
    modelled = Bounded(candidates[0], min(candidates), max(candidates))
    measured = from_measurements(conv, direction, device, allowed, modelled)
    if measured is None or (limit is not None and measured.likely > limit):
        return modelled
    return measured


def _candidates(conv: Convolution, direction: Direction, major: int) -> Iterator[Algorithm]:
    """The algorithms that cuDNN might pick if they apply, likeliest first."""
    group = conv.one_group()
    if on_tensor_cores(conv, major):
        if conv.taps == 1 and conv.stride == (1, 1) and conv.element_size == 4:
            yield Algorithm.IMPLICIT_GEMM  # In NCHW this is a plain matrix product, with nothing to copy.
        yield Algorithm.IMPLICIT_PRECOMP_GEMM
        yield Algorithm.CHANNELS_LAST
    elif major > KEPLER and conv.groups == 1 and not (conv.batch >= 32 and conv.pixels <= 64):
        yield Algorithm.WINOGRAD
    yield from (Algorithm.IMPLICIT_PRECOMP_GEMM, Algorithm.IMPLICIT_GEMM, Algorithm.WINOGRAD)
    is_small = conv.batch * conv.pixels <= _FEW_POSITIONS or (major <= KEPLER and conv.batch == 1)
    if direction is not Direction.FORWARD or (is_small and conv.element_size == 4):
        yield Algorithm.GEMM
    if conv.taps > 1:
        yield from _transforms(group, major)


def _transforms(group: Convolution, major: int) -> Iterator[Algorithm]:
    """The hungry algorithms, where there is enough work to repay transforming every filter."""
    width = min(group.channels, group.filters)
    if group.batch >= _HALF_A_PADDED_BATCH and width >= _WIDE:
        yield Algorithm.WINOGRAD_NONFUSED
    if group.stride != (1, 1) and group.channels > 1:
        return
    if group.batch * group.height * group.width >= _POSITIONS_FOR_TILING * width:
        yield Algorithm.FFT_TILING
    fits_a_tile = transform_side(max(group.height, group.width) + 2 * max(group.padding)) <= FFT_TILE
    if fits_a_tile and group.batch >= max(width // 8, 8) and (major <= KEPLER or group.taps > 9):
        yield Algorithm.FFT
