"""Where a tensor is believed to be. The card's tensors are meta tensors, and so are the host's large ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from netfit.formats.pytorch.internals import default_device, is_traced
from netfit.formats.pytorch.weightless import HOST, META
from netfit.runtimes.pytorch.tracing.ledger import Ledger, Origin, Place
from netfit.runtimes.pytorch.tracing.values import MOST_BYTES

CARD = torch.device("cuda", 0)
DEVICES = {Place.CARD: CARD, Place.HOST: HOST, Place.META: META}
_PLACES = {device.type: place for place, device in DEVICES.items()}


def place_named(device: torch.device) -> Place:
    if device.type not in _PLACES:
        raise RuntimeError(f"there is no {device.type} device; netfit models one CUDA card, and the CPU")
    return _PLACES[device.type]


class Placement:
    """`real_floats` is the most bytes of a new tensor of floats that is really made on the host."""

    def __init__(self, ledger: Ledger, real_floats: int) -> None:
        self.ledger, self.real_floats = ledger, real_floats
        self.destination: Place | None = None
        """What the meta device stands for, while a tensor is being moved."""
        self.last = ledger.home
        """Where the latest operator on traced tensors ran."""

    def of(self, tensor: Tensor) -> Place:
        if not is_traced(tensor):
            return Place.HOST
        entry = self.ledger.entry(tensor)
        return entry.place if entry else Place.META

    @contextmanager
    def sending_to(self, place: Place | None) -> Iterator[None]:
        before, self.destination = self.destination, place
        try:
            yield
        finally:
            self.destination = before

    def of_call(self, traced: Sequence[Tensor], device: Any, origin: Origin, is_computing: bool) -> Place | None:
        """Where an operator runs, given its traced operands and its `device` argument. None for a stray result."""
        if device is not None and device.type != "meta":
            return place_named(device)
        if device is not None and self.destination:
            return self.destination
        if not traced:
            if device is None:
                return Place.HOST
            return Place.META if default_device() == META else self.last if is_computing else None
        entries = [self.ledger.entry(tensor) for tensor in traced]
        places = {entry.place if entry else Place.META for entry in entries if not (entry and entry.is_stray)}
        if not places:
            return None
        place = Place.CARD if Place.CARD in places else Place.META if Place.META in places else Place.HOST
        if place is not Place.META:
            self.last = place
            for tensor, entry in zip(traced, entries, strict=True):
                if entry and entry.is_stray:
                    entry.place, entry.is_stray = place, False
                    self.ledger.charge(entry, tensor.untyped_storage().nbytes(), origin, "temporary")
        return place

    def stays_real(self, tensor: Tensor) -> bool:
        """Of a tensor on the host. Integers are tables and lengths, which C++ reads; scalars are step counts."""
        if tensor.is_floating_point() or tensor.is_complex():
            return not tensor.dim() or 0 < self.real_floats >= tensor.nbytes
        return tensor.nbytes <= MOST_BYTES
