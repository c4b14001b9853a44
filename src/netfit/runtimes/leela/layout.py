"""Leela Zero's options, and the sizes that they give its OpenCL buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from netfit.bounds import Bounded
from netfit.formats.leela.network import INPUT_PLANES, POLICY_PLANES, VALUE_PLANES, Network
from netfit.memory import Category, Role
from netfit.runtimes.options import Options, choice, count, flag, option
from netfit.runtimes.settings import Settings
from netfit.units import round_up

FILTER, TILE = 3 * 3, 6 * 6
"""Values in a filter as the file has it, and once transformed for Winograd F(4x4,3x3)."""
ELEMENT_BYTES = {"fp32": 4, "fp16": 2}
MOST_THREADS = 256  # config.h MAX_CPUS
_TUNED = "as in the leelaz_opencl_tuning file; a range if not given"


@dataclass(frozen=True)
class LeelaOptions(Options):
    threads: int | None = option(
        count(), "search threads; by default twice the batch for each GPU, or one for each core"
    )
    gpus: int = option(count(), "devices in use; each holds all the weights, and the estimate is for one", 1)
    autodetect: str = option(
        choice("in-turn", "together"), "how auto times precisions: together before 0.16", "in-turn"
    )
    selected: str | None = option(
        choice("fp32", "fp16"), "what auto settles on; fp32 if not given, or fp16 on tensor cores"
    )
    MWG: int | None = option(count(), _TUNED)
    NWG: int | None = option(count(), _TUNED)
    KWG: int | None = option(count(), _TUNED)
    VWM: int | None = option(count(), _TUNED)
    VWN: int | None = option(count(), _TUNED)
    tune: bool = option(flag, "the tuner runs first, as it does without a tuning file", False)
    visits: int = option(count(), "positions in the search tree and the cache, on the host", 1)

    @property
    def tuning(self) -> tuple[int | None, ...]:
        """In the order of `Tuning`."""
        return self.MWG, self.NWG, self.KWG, self.VWM, self.VWN


LeelaSettings: TypeAlias = Settings[LeelaOptions]


class LeelaRole(Role):
    FILTERS = "Winograd filters"


class Tuning(NamedTuple):
    """The tuner's work-group sizes and vector widths, to which matrices are padded."""

    MWG: int
    NWG: int
    KWG: int
    VWM: int
    VWN: int

    def rows(self, channels: int) -> int:
        return round_up(round_up(channels, self.MWG), self.VWM)

    def depth(self, channels: int) -> int:
        return round_up(round_up(channels, self.KWG), self.VWM)

    def columns(self, tiles: int) -> int:
        return round_up(round_up(tiles, self.NWG), self.VWN)


# The middle and the ends of the quick tuner's candidates (Tuner.cpp build_valid_params); tensor cores add more.
_CANDIDATES = (Tuning(32, 32, 32, 4, 4), Tuning(16, 16, 16, 2, 2), Tuning(64, 64, 32, 4, 4))
_TENSOR_CORE_CANDIDATES = (Tuning(32, 32, 32, 2, 2), Tuning(16, 8, 16, 2, 2), Tuning(128, 64, 32, 4, 4))


class DeviceBuffer(NamedTuple):
    elements: Bounded
    category: Category
    layer: int | None
    label: str


@dataclass(frozen=True)
class Layout:
    """What one device holds, in elements. What depends on a tuner value that was not given has a range."""

    network: Network
    settings: LeelaSettings

    @property
    def batch(self) -> int:
        return self.settings.batch or 1

    @property
    def threads(self) -> int:
        return min(self.settings.options.threads or 1, MOST_THREADS)

    @property
    def workers(self) -> int:
        """OpenCLScheduler.cpp initialize."""
        return self.threads // self.batch // (self.settings.options.gpus + 1) + 1

    @property
    def tensor_cores(self) -> bool:
        """Whether the test kernel of OpenCL.cpp's constructor compiles; its wmma instructions need sm_70."""
        return (self.settings.device.compute_capability or (0, 0)) >= (7, 0)

    @property
    def channels(self) -> int:
        return max(self.network.filters, INPUT_PLANES)

    @property
    def tiles(self) -> int:
        """4x4 tiles that cover the board (Network.h WINOGRAD_P)."""
        return math.ceil(self.network.board / 4) ** 2

    def weights(self) -> Iterator[DeviceBuffer]:
        """OpenCLScheduler.cpp push_weights. Residual filters are padded by MWG on both sides."""
        filters, tower = self.network.filters, len(self.network.tower)
        first = self._tuned(lambda tuning: TILE * tuning.rows(filters) * tuning.depth(INPUT_PLANES))
        residual = self._tuned(lambda tuning: TILE * tuning.rows(filters) ** 2)
        for layer in range(tower):
            yield DeviceBuffer(residual if layer else first, Category.WEIGHTS, layer, LeelaRole.FILTERS)
            yield DeviceBuffer(Bounded.exactly(2 * filters), Category.WEIGHTS, layer, "means and variances")
        yield DeviceBuffer(Bounded.exactly(POLICY_PLANES * filters), Category.WEIGHTS, tower, "head filters")
        yield DeviceBuffer(Bounded.exactly(VALUE_PLANES * filters), Category.WEIGHTS, tower + 2, "head filters")

    def winograd_buffer(self) -> Bounded:
        return self._tuned(lambda tuning: self.batch * TILE * tuning.rows(self.channels) * tuning.columns(self.tiles))

    def scratch(self) -> list[DeviceBuffer]:
        """What a worker allocates at its first evaluation, for a full batch (OpenCL.cpp OpenCL_Network::forward)."""
        plane, tower = Bounded.exactly(self.batch * self.network.points), len(self.network.tower)
        return [
            *[DeviceBuffer(plane * self.channels, Category.ACTIVATIONS, None, "activation buffers")] * 2,
            *[DeviceBuffer(self.winograd_buffer(), Category.WORKSPACE, None, "Winograd buffers")] * 2,
            DeviceBuffer(plane * POLICY_PLANES, Category.ACTIVATIONS, tower, "output"),
            DeviceBuffer(plane * VALUE_PLANES, Category.ACTIVATIONS, tower + 2, "output"),
        ]

    def tuner_matrices(self) -> list[DeviceBuffer]:
        """Tuner.cpp tune_sgemm."""
        sides = (self.network.filters, 64), (self.batch * self.tiles, 64), (self.network.filters, 32)
        m, n, k = (1 << (max(side) - 1).bit_length() for side in sides)
        sizes = (Bounded.exactly(TILE * size) for size in (k * m, k * n, m * n))
        return [DeviceBuffer(size, Category.WORKSPACE, None, "tuner matrices") for size in sizes]

    def _tuned(self, size: Callable[[Tuning], int]) -> Bounded:
        given = self.settings.options.tuning
        candidates = _TENSOR_CORE_CANDIDATES if self.tensor_cores else _CANDIDATES
        sizes = [size(Tuning(*(own or usual for own, usual in zip(given, each, strict=True)))) for each in candidates]
        return Bounded(sizes[0], min(sizes), max(sizes))
