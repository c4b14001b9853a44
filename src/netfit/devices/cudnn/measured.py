"""Workspaces from a calibration profile, carried over to convolutions that it did not measure."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from functools import lru_cache

from netfit.bounds import Bounded
from netfit.devices.convolution import Algorithm, Convolution, Direction
from netfit.devices.cudnn.sizes import algorithm_sizes
from netfit.devices.device import Device
from netfit.devices.profile import MeasuredWorkspace, Profile
from netfit.units import KIB

_NEGLIGIBLE = 64 * KIB
"""Added to both sides of a ratio, so that tables of offsets and allocator rounding do not decide it."""


def from_measurements(
    conv: Convolution, direction: Direction, device: Device, allowed: Mapping[Algorithm, int], modelled: Bounded
) -> Bounded | None:
    """What the profile says of `conv`; None if it has nothing alike, or that ran an algorithm not in `allowed`.

    The nearest measured convolution of the same kind tells which algorithm this card's cuDNN prefers: the one whose
    formula comes closest to the measurement. Its formula, corrected by as much as it was off there, gives the size.
    """
    alike = None if device.profile is None else _by_kind(device.profile).get(_kind(conv, direction))
    if not alike:
        return None
    nearest = min(alike, key=lambda one: _distance(one.conv, conv))
    sizes = algorithm_sizes(nearest.conv, direction, device)
    ratios = {algorithm: (nearest.size + _NEGLIGIBLE) / (size + _NEGLIGIBLE) for algorithm, size in sizes.items()}
    algorithm = min(ratios, key=lambda one: abs(math.log(ratios[one])))
    if algorithm not in allowed:
        return None
    if nearest.conv == conv:
        return Bounded.exactly(nearest.size)
    likely = round(allowed[algorithm] * ratios[algorithm])
    return Bounded(likely, min(likely, modelled.low), max(likely, modelled.high))


@lru_cache(maxsize=8)
def _by_kind(profile: Profile) -> Mapping[Hashable, list[MeasuredWorkspace]]:
    kinds: dict[Hashable, list[MeasuredWorkspace]] = {}
    for one in profile.workspaces:
        kinds.setdefault(_kind(one.conv, one.direction), []).append(one)
    return kinds


def _kind(conv: Convolution, direction: Direction) -> Hashable:
    """What decides the algorithms that apply."""
    kernel = 1 if conv.taps == 1 else 3 if conv.kernel == (3, 3) else 5
    grouping = 1 if conv.groups == 1 else 2 if conv.groups < conv.channels else 3
    steps = conv.stride == (1, 1), conv.dilation == (1, 1)
    return direction, kernel, grouping, steps, conv.element_size, conv.tensor_cores


def _distance(one: Convolution, other: Convolution) -> tuple[float, bool]:
    def scales(conv: Convolution) -> list[float]:
        return [math.log(max(size, 1)) for size in (conv.batch, conv.channels, conv.filters, conv.pixels, conv.taps)]

    return math.dist(scales(one), scales(other)), one != other
