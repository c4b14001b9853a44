"""The latest traces of each network, since a search comes back to the same settings."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from netfit.devices import Device
from netfit.formats.pytorch import Network
from netfit.runtimes.pytorch.loop_driver import record
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.recording import Recording

_EVENTS_KEPT = 400_000
"""About 50 MiB, or a whole search of a network of some hundred layers."""

_recent: WeakKeyDictionary[Network, dict[Hashable, tuple[PyTorchSettings, Recording]]] = WeakKeyDictionary()


def recording_of(network: Network, settings: PyTorchSettings, steps: int = 2) -> Recording:
    recent = _recent.setdefault(network, {})
    shared, own = (_key(replace(settings, device=_generation_of(settings.device))), steps), (_key(settings), steps)
    found = recent.pop(own, None) or recent.pop(shared, None) or (settings, record(network, settings, steps))
    key = own if found[1].is_for_one_card else shared
    # The settings are kept too, so that no other object can take the id of one among their options.
    recent[key] = found
    while len(recent) > 1 and sum(len(each.trace.events) for _, each in recent.values()) > _EVENTS_KEPT:
        del recent[next(iter(recent))]
    return recent[key][1]


def _generation_of(device: Device) -> Device:
    """All that the choice of kernels and workspaces goes by, so that cards alike in that share a recording."""
    return Device(device.kind, device.kind, compute_capability=device.compute_capability, profile=device.profile)


def _key(settings: PyTorchSettings) -> Hashable:
    shape = tuple(settings.input.items()) if isinstance(settings.input, Mapping) else settings.input
    options = frozenset((name, _identity(value)) for name, value in settings.options.to_dict().items())
    return settings.device, settings.mode, settings.batch, shape, settings.precision, settings.optimizer, options


def _identity(value: Any) -> Hashable:
    is_names = isinstance(value, tuple) and all(isinstance(each, str) for each in value)
    return value if is_names or isinstance(value, str | int | float) else (id(value),)
