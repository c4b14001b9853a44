"""The workspace of each algorithm.

cuDNN's source is closed. These formulas were worked out from what cudnnGetConvolution*WorkspaceSize answered in two
public sets: rai-project/dlperf at 88ce347 (forward; cuDNN 7.6.3 on a K80, a TITAN Xp and a T4) and
Slimakanzer/cudnn-benchmark at 652d8e0 (all three directions). `python -m benchmarks.cudnn_workspace` scores them.
Which shapes an algorithm accepts follows the tables in cuDNN's API reference.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType

from netfit.devices.convolution import Algorithm, Convolution, Direction
from netfit.devices.device import Device
from netfit.units import round_up

KEPLER, VOLTA, AMPERE = 3, 7, 8

FFT_TILE = 32
_FFT_SIDES = range(16, 257)
_BACKWARD_TABLE = 2176


def generation(device: Device) -> int:
    """The major compute capability. A GPU that is no particular card is taken to be a recent one."""
    return AMPERE if device.compute_capability is None else device.compute_capability[0]


def on_tensor_cores(conv: Convolution, major: int) -> bool:
    """Volta's tensor cores take half precision, and Ampere's single too. Depthwise convolutions never use them."""
    needed = {2: VOLTA, 4: AMPERE}.get(conv.element_size)
    return conv.tensor_cores and needed is not None and major >= needed and not 1 < conv.groups >= conv.channels


def transform_side(size: int) -> int:
    """The power of two that a whole-image FFT pads `size` to."""
    return max(1 << (size - 1).bit_length(), _FFT_SIDES.start)


@lru_cache(maxsize=4096)
def algorithm_sizes(conv: Convolution, direction: Direction, device: Device) -> Mapping[Algorithm, int]:
    """Bytes for each algorithm that can run `conv`."""
    group, major = conv.one_group(), generation(device)
    per_group = {Algorithm.GEMM: _gemm(group, direction)}
    if conv.element_size == 4 and conv.dilation == (1, 1):
        per_group |= {
            Algorithm.FFT: _fft(group, direction),
            Algorithm.FFT_TILING: _fft_tiling(group, direction),
            Algorithm.WINOGRAD: _winograd(group, direction),
            Algorithm.WINOGRAD_NONFUSED: _winograd_nonfused(group, direction),
        }
    sizes = {Algorithm.IMPLICIT_GEMM: 0, Algorithm.IMPLICIT_PRECOMP_GEMM: _offsets(conv, direction, major)}
    sizes |= {algorithm: _for_groups(conv, size) for algorithm, size in per_group.items() if size is not None}
    if on_tensor_cores(conv, major):
        operands, result = _channels_last_copies(conv, direction)
        sizes[Algorithm.IMPLICIT_PRECOMP_GEMM] += operands
        sizes[Algorithm.CHANNELS_LAST] = operands + result
    return MappingProxyType(sizes)


def _for_groups(conv: Convolution, size: int, at_once: int = 2) -> int:
    """cuDNN runs a few groups at once, each with a workspace of its own."""
    return size if conv.groups == 1 else min(conv.groups, at_once) * round_up(size, 16)


def _offsets(conv: Convolution, direction: Direction, major: int) -> int:
    """Implicit GEMM's tables: an offset for each filter tap on Kepler, and for each output position since."""
    if direction is Direction.BACKWARD_FILTER:
        return _filter_gradient_offsets(conv)
    if direction is Direction.BACKWARD_DATA:
        return _position_table(conv.height * conv.width) + _BACKWARD_TABLE if conv.stride == (1, 1) else 0
    channels = max(conv.channels // conv.groups, 1)
    by_tap = major <= KEPLER or (conv.element_size == 2 and channels % 8 != 0)
    return _for_groups(conv, 4 * channels * conv.taps if by_tap else _position_table(conv.pixels), at_once=8)


def _position_table(positions: int) -> int:
    return round_up(6 * (positions + 1), 4)


def _filter_gradient_offsets(conv: Convolution) -> int:
    return 3 * (conv.taps + 1) * sum(conv.output) + _BACKWARD_TABLE


def _gemm(conv: Convolution, direction: Direction) -> int | None:
    """Forward, the whole batch unrolled by im2col."""
    if direction is Direction.FORWARD:
        return conv.element_size * conv.batch * conv.channels * conv.taps * conv.pixels
    return _filter_gradient_offsets(conv) if direction is Direction.BACKWARD_FILTER else None


def _fft(conv: Convolution, direction: Direction) -> int | None:
    """Two buffers of spectra, each for both operands or for the result, and room to flip the second operand."""
    side = transform_side(max(conv.height + 2 * conv.padding[0], conv.width + 2 * conv.padding[1]))
    if conv.stride != (1, 1) or side not in _FFT_SIDES:
        return None
    inputs, filters, outputs = conv.batch * conv.channels, conv.channels * conv.filters, conv.batch * conv.filters
    result = {Direction.FORWARD: outputs, Direction.BACKWARD_DATA: inputs}.get(direction, filters)
    planes = max(inputs + filters + outputs - result, result)
    flipped = outputs * conv.pixels if direction is Direction.BACKWARD_FILTER else filters * conv.taps
    return 2 * planes * side * _spectrum_row(side) + max(4 * flipped, 24 * side * side)


def _fft_tiling(conv: Convolution, direction: Direction) -> int | None:
    """Spectra of all filters, and of input and output for up to two tiles. A one-row filter is tiled row by row."""
    if max(conv.kernel) > FFT_TILE or max(conv.stride) > 2:
        return None
    row, filters = _spectrum_row(FFT_TILE), conv.channels * conv.filters
    by_rows = conv.output[0] == 1 and conv.padding == (0, 0)
    if direction is not Direction.BACKWARD_FILTER:
        by_rows = conv.kernel[0] == 1
    if by_rows and conv.stride == (1, 1):
        tiles = 1 if conv.width + 2 * conv.padding[1] <= FFT_TILE else 2
        rows = conv.batch * (conv.channels * conv.height + conv.filters * conv.output[0])
        return row * (filters * conv.kernel[0] + tiles * rows) + 416 * tiles
    if direction is Direction.BACKWARD_FILTER:
        return None
    tiles = 1 if max(conv.height + 2 * conv.padding[0], conv.width + 2 * conv.padding[1]) <= FFT_TILE else 2
    planes = filters + tiles * conv.batch * (conv.channels + conv.filters)
    return planes * FFT_TILE * row + tiles * 24 * FFT_TILE * FFT_TILE


def _spectrum_row(side: int) -> int:
    """A real transform keeps half its coefficients and one more, each a complex float."""
    return 8 * (side // 2 + 1)


def _winograd(conv: Convolution, direction: Direction) -> int | None:
    """F(2x2,3x3): a copy of the filters, and their 4x4 transforms padded to whole blocks."""
    if direction is Direction.BACKWARD_FILTER or conv.kernel != (3, 3) or conv.stride != (1, 1):
        return None
    summed, made = (conv.channels, conv.filters) if direction is Direction.FORWARD else (conv.filters, conv.channels)
    return 4 * (9 * summed * made + 16 * round_up(summed, 8) * round_up(made, 32) + made)


def _winograd_nonfused(conv: Convolution, direction: Direction) -> int | None:
    """Transforms of the filters and of every tile of input and output, with the batch padded to sixteens.

    Only F(4x4,3x3), forward and for the data gradient, was measured; the rest assumes the same layout.
    """
    tile = {(3, 3): 4, (5, 5): 9}.get(conv.kernel)
    if tile is None or conv.stride != (1, 1):
        return None
    height, width = (conv.height, conv.width) if direction is Direction.BACKWARD_DATA else conv.output
    tiles = round_up(height, tile) * round_up(width, tile) // (tile * tile)
    planes = conv.channels * conv.filters + tiles * round_up(conv.batch, 16) * (conv.channels + conv.filters)
    return 4 * planes * (tile + conv.kernel[0] - 1) ** 2


def _channels_last_copies(conv: Convolution, direction: Direction) -> tuple[int, int]:
    """Bytes to copy the two operands, and the result, with channels padded to 16 bytes.

    Neither set above has such rows. Copies of the operands alone account for the peak of VGG-16 under PyTorch 2.10 on
    an RTX 4080 SUPER (jinug0905/Pytorch_Static_Memory_Analyzer-Desktop_version at 25be926).
    """
    group = conv.one_group()
    channels, filters = (round_up(count * conv.element_size, 16) for count in (group.channels, group.filters))
    tensors = {
        Direction.FORWARD: conv.batch * conv.pixels * filters * conv.groups,
        Direction.BACKWARD_DATA: conv.batch * conv.height * conv.width * channels * conv.groups,
        Direction.BACKWARD_FILTER: conv.filters * conv.taps * channels,
    }
    return sum(tensors.values()) - tensors[direction], tensors[direction]
