"""A convolution as cuDNN's descriptors give it, and the ways that cuDNN can run one."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class Direction(StrEnum):
    FORWARD = "forward"
    BACKWARD_DATA = "backward-data"
    BACKWARD_FILTER = "backward-filter"


class Algorithm(StrEnum):
    """cuDNN's forward algorithms. It numbers the backward ones; each has the name of its forward kin here."""

    IMPLICIT_GEMM = "implicit-gemm"
    """Backward: ALGO_0. It needs no workspace."""
    IMPLICIT_PRECOMP_GEMM = "implicit-precomp-gemm"
    """Backward: ALGO_1."""
    GEMM = "gemm"
    """Backward filter: ALGO_3."""
    FFT = "fft"
    FFT_TILING = "fft-tiling"
    WINOGRAD = "winograd"
    WINOGRAD_NONFUSED = "winograd-nonfused"
    CHANNELS_LAST = "channels-last"
    """The tensor-core engines of cuDNN 8 and later that work on NHWC copies of all three tensors."""


class Convolution(NamedTuple):
    """Pairs are (height, width). `channels` and `filters` count all groups."""

    batch: int
    channels: int
    height: int
    width: int
    filters: int
    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    element_size: int = 4
    tensor_cores: bool = False
    """The caller permits tensor-core math (TF32, or half) on NCHW tensors, which cuDNN must copy to NHWC for it."""

    @property
    def output(self) -> tuple[int, int]:
        """Height and width of the result."""
        return self._output(0, self.height), self._output(1, self.width)

    @property
    def pixels(self) -> int:
        """Positions in one channel of the result."""
        height, width = self.output
        return height * width

    @property
    def taps(self) -> int:
        """Positions in one channel of one filter."""
        return self.kernel[0] * self.kernel[1]

    def one_group(self) -> Convolution:
        return self._replace(
            channels=max(self.channels // self.groups, 1), filters=max(self.filters // self.groups, 1), groups=1
        )

    def _output(self, axis: int, size: int) -> int:
        dilated = self.dilation[axis] * (self.kernel[axis] - 1) + 1
        return max((size + 2 * self.padding[axis] - dilated) // self.stride[axis] + 1, 1)
