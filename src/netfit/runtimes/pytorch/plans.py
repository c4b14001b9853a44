"""For each level of memory, the blocks whose recomputation reaches it with the least work.

A checkpointed block holds nothing until the backward pass comes to it, and then as much as before. So it lowers the
peak only while later blocks, or the loss, are running. That makes a knapsack with one bound for each block.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from netfit.memory import Category
from netfit.runtimes.pytorch.blocks import CheckpointBlock
from netfit.runtimes.pytorch.recording import Recording
from netfit.runtimes.pytorch.roles import TensorRole

_LEVELS = 64
"""The most plans for one way to cut, unless it has more blocks."""
_GRAINS = 256
"""Savings closer than this fraction of the whole count as equal."""


class CheckpointPlan(NamedTuple):
    work: int
    names: tuple[str, ...]
    among: int
    """How many blocks the module was cut into."""
    left: float
    """The share of the peak of activations and their gradients that stays."""


class _Choice(NamedTuple):
    work: int
    blocks: tuple[int, ...]
    saved: int


def checkpoint_plans(cuts: Sequence[Sequence[CheckpointBlock]], recording: Recording) -> list[CheckpointPlan]:
    """Of all the ways to cut, from the least work to all the blocks, each lowering the peak but perhaps the last."""
    by_cut = [_plans_for(blocks, recording) for blocks in cuts]
    plans: list[CheckpointPlan] = []
    for plan in sorted((plan for each in by_cut for plan in each), key=lambda plan: (plan.work, plan.left)):
        if plan.left < (plans[-1].left if plans else 1):
            plans.append(plan)
    whole = min((each[-1] for each in by_cut), key=lambda plan: plan.left, default=None)
    is_last = whole and whole not in plans and all(plan.work <= whole.work for plan in plans)
    return [*plans, whole] if whole and is_last else plans


def _plans_for(blocks: Sequence[CheckpointBlock], recording: Recording) -> list[CheckpointPlan]:
    peaks = _peaks_without_a_plan(blocks, recording)
    whole = _Choice(sum(each.work for each in blocks), tuple(range(len(blocks))), sum(each.saved for each in blocks))
    peak, lowest = max(peaks), _peak(whole, blocks, peaks)
    step = max((peak - lowest) // max(_LEVELS, len(blocks) + 1), 1)
    plans: list[_Choice] = []
    while peak > lowest and (plan := _cheapest(blocks, peaks, max(peak - step, lowest), whole.saved // _GRAINS)):
        plans = [*(each for each in plans if each.work < plan.work), plan]
        peak = _peak(plan, blocks, peaks)
    return [
        CheckpointPlan(
            plan.work,
            tuple(blocks[index].name for index in plan.blocks),
            len(blocks),
            _peak(plan, blocks, peaks) / (max(peaks) or 1),
        )
        for plan in [*plans, whole]
    ]


def _peak(plan: _Choice, blocks: Sequence[CheckpointBlock], peaks: Sequence[int]) -> int:
    most = saved = 0
    for index, peak in enumerate(peaks):
        most = max(most, peak - saved)
        saved += blocks[index].saved if index in plan.blocks else 0
    return most


def _cheapest(blocks: Sequence[CheckpointBlock], peaks: Sequence[int], target: int, grain: int) -> _Choice | None:
    """Of equal plans, the one with the earliest blocks."""
    plans = [_Choice(0, (), 0)]
    for index, block in enumerate(blocks):
        plans += [_Choice(plan.work + block.work, (*plan.blocks, index), plan.saved + block.saved) for plan in plans]
        enough = sorted(plan for plan in plans if peaks[index + 1] - plan.saved <= target)
        plans = enough[:1]
        for plan in enough[1:]:
            if plan.saved > plans[-1].saved + grain or plan is enough[-1]:
                plans.append(plan)
    return plans[0] if plans else None


def _peaks_without_a_plan(blocks: Sequence[CheckpointBlock], recording: Recording) -> list[int]:
    """The most that grows with the batch, while the backward pass is at each block, and last before it reaches any."""
    names = {member: index for index, block in enumerate(blocks) for member in block.members}
    owners: dict[int | None, int] = {}
    for position, layer in enumerate(recording.layers):
        parts = layer.name.split(".")
        around = (".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
        if name := next(filter(names.__contains__, around), None):
            owners[position] = names[name]
    peaks, live, reached = [0] * (len(blocks) + 1), 0, len(blocks)
    for moment, buffer, change in recording.trace.changes():
        if (
            buffer.category not in (Category.ACTIVATIONS, Category.GRADIENTS)
            or buffer.role is TensorRole.PARAMETER_GRADIENTS
        ):
            continue
        live += change
        if moment > (recording.first_backward or 0) and change > 0:
            block = owners.get(buffer.layer, reached)
            if buffer.category is Category.ACTIVATIONS and (block > reached or reached == 0):
                break  # The next forward pass.
            reached = min(reached, block)
            peaks[reached] = max(peaks[reached], live)
    return peaks
