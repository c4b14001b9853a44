"""Whether a need is inside a budget."""

from __future__ import annotations

from enum import StrEnum

from netfit.bounds import Bounded


class Verdict(StrEnum):
    FITS = "fits"
    """The top of the range is inside the budget."""
    TIGHT = "tight"
    """The range straddles the budget."""
    DOES_NOT_FIT = "does not fit"
    """Even the bottom of the range is over, or the likely need is more than twice the budget."""
    UNKNOWN = "unknown"
    """What is known may fit, but something could not be counted."""


def judge(need: Bounded, budget: int, *, lower_bound: bool) -> Verdict:
    """The verdict on a need. Of a lower bound, only the bottom of the range counts."""
    if need.low > budget:
        return Verdict.DOES_NOT_FIT
    if lower_bound:
        return Verdict.UNKNOWN
    if need.high <= budget:
        return Verdict.FITS
    return Verdict.TIGHT if need.likely <= 2 * budget else Verdict.DOES_NOT_FIT
