"""Refusing a budget."""

from __future__ import annotations

import math

from netfit.errors import BudgetError
from netfit.units import MIB, format_size


class ShortfallError(BudgetError):
    """The message rounds up, so that its size does when typed back."""

    def __init__(self, budget: int | None, least: int, *, open_ended: bool = False, stopped_at: str = "") -> None:
        """`budget` is None for no budget but the free memory.

        `open_ended` says that sizes depend on the data, so that `least` may not do; `stopped_at` names the node before
        which a run was stopped.
        """
        problem = "too little memory is free" if budget is None else f"budget: {format_size(budget)} is too little"
        size = f"{math.ceil(least / MIB)}MiB"
        if stopped_at:
            way = f" for this input, so the run stopped at {stopped_at}; give at least {size}"
        elif open_ended:
            way = f"; give {size} and more for the tensors whose sizes depend on the data"
        else:
            way = f"; the least that would do is {size}"
        super().__init__(f"{problem}{way}, or use a smaller input or batch", least)
        self._open_ended, self._stopped_at = open_ended, stopped_at

    def __reduce__(self) -> tuple[type[BudgetError], tuple[str, int]]:
        return BudgetError, (str(self), self.least_bytes)

    def restated(self, budget: int | None, least: int) -> ShortfallError:
        """The same refusal, for a budget that covers more than the engine."""
        return ShortfallError(budget, least, open_ended=self._open_ended, stopped_at=self._stopped_at)
