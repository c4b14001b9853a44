"""What must be read with a verdict: the ways in which the real job could still differ from it."""

from __future__ import annotations

from collections.abc import Iterator

from netfit.analysis.job import Job
from netfit.analysis.verdict import Verdict, judge
from netfit.bounds import Bounded
from netfit.memory import Timeline
from netfit.units import MIB, format_size

DESKTOP_BYTES = 768 * MIB
"""An allowance for a desktop and a browser on the same card. Jobs with under 500 MiB to spare have failed."""
DESKTOP_FLAG = f"--in-use {DESKTOP_BYTES // MIB}MiB"


def leaves_no_room_for_a_desktop(job: Job, size: int) -> bool:
    """Whether a job of this size fits its card only if the card is idle, which the user has not said."""
    return job.assumes_idle and (job.settings.device.memory or 0) - size < DESKTOP_BYTES


def verdict_caveats(job: Job, timeline: Timeline, need: Bounded, verdict: Verdict | None) -> Iterator[str]:
    """Those that hold for any runtime."""
    device = job.settings.device
    if verdict is Verdict.FITS and leaves_no_room_for_a_desktop(job, need.high):
        shared = judge(need, (device.memory or 0) - DESKTOP_BYTES, lower_bound=False)
        yield (
            f"This takes the card to be idle, and only {format_size((device.memory or 0) - need.high)} is sure to be "
            f"spare. Beside a desktop that takes {format_size(DESKTOP_BYTES)}, it "
            f"{'is tight' if shared is Verdict.TIGHT else 'does not fit'}. Give what nvidia-smi shows as --in-use SIZE."
        )
    elif verdict is Verdict.TIGHT:
        slows = ", and some drivers slow down badly this close to full" if device.is_gpu else ""
        yield f"The range straddles the budget: it may fail{slows}."
        context = sum(each.high - each.low for each in timeline.trace.baseline if not each.pool.host)
        if device.is_gpu and 2 * context > need.high - need.low:
            yield "Most of the range is the GPU's context; --set context=SIZE settles it."
    elif verdict is Verdict.DOES_NOT_FIT and need.low <= (job.settings.budget or 0):
        yield "The bottom of the range is inside, but the likely need is more than twice what there is."
