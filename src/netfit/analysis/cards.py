"""Which cards of the catalogue would hold a job."""

from __future__ import annotations

from dataclasses import replace

from netfit.analysis.estimate import Estimate
from netfit.bounds import Bounded
from netfit.devices import Device, cards
from netfit.devices.context import context_cost
from netfit.errors import NetfitError
from netfit.units import GIB


def cards_large_enough(estimate: Estimate, *, optimistic: bool) -> list[Device]:
    """Smallest first, with no further replay: each card has its own context, but runs the kernels of this one."""
    device, stack = estimate.job.settings.device, estimate.job.runtime.stack
    if not device.is_gpu or estimate.lower_bound:
        return []

    def judged(size: Bounded) -> int:
        return size.likely if optimistic else size.high

    def context(card: Device) -> int:
        return judged(context_cost(replace(card, context=device.context), stack)) if stack else 0

    return [card for card in cards() if judged(estimate.need) - context(device) + context(card) <= (card.memory or 0)]


def cards_that_hold(estimate: Estimate, *, optimistic: bool) -> list[Device]:
    """Smallest first, each with nothing else in use.

    Contexts, workspaces and fallbacks differ by card, so the job is replayed on every card near its size. A card with
    a quarter and 1 GiB to spare over the most seen on any card is taken without a replay.
    """
    if not estimate.job.settings.device.is_gpu or estimate.lower_bound:
        return []
    floor = estimate.timeline.floor_bytes - estimate.timeline.baseline_bytes
    most = estimate.need.high
    holding: list[Device] = []
    for card in cards():
        memory = card.memory or 0
        if memory < floor:
            continue
        if holding and memory >= 1.25 * most + GIB:
            holding.append(card)
            continue
        try:
            there = Estimate(estimate.job.on(card))
        except NetfitError:
            continue
        most = max(most, there.need.high)
        if there.fits(optimistic=optimistic):
            holding.append(card)
    return holding
