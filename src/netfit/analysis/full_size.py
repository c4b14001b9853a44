"""Before `fit` cuts a resolution: whether anything else would run the job at its full size."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from netfit.analysis.estimate import Estimate
from netfit.analysis.job import Job
from netfit.errors import NetfitError
from netfit.runtimes import Settings, find_runtime
from netfit.units import format_size

if TYPE_CHECKING:
    from netfit.analysis.fit import Fit


def full_size_notes(job: Job, turning: Callable[[str], Fit], *, optimistic: bool) -> Iterator[str]:
    """A sentence for each way that the runtime names. `turning` searches one knob alone."""
    offered = {knob.name for knob in job.runtime.knobs(job.model, job.settings)}
    for name in offered.intersection(job.runtime.full_size_knobs):
        found = turning(name)
        needs = format_size(found.best.need.likely)
        if found.fits:
            yield f"With {name} the full size would fit: --vary {name} needs {needs}."
        else:
            yield f"With {name} alone the full size would not fit: it needs {needs} at the least."
    for name in job.runtime.full_size_runtimes:
        runtime, given = find_runtime(name), job.settings
        if given.device.kind not in runtime.devices:
            continue
        try:
            settings = Settings(
                given.device, runtime.options(), given.mode, given.batch, given.input, budget=given.budget
            )
            estimate = Estimate(Job(job.model, runtime, runtime.resolve(job.model, settings)))
            problem = estimate.replay.failure or next(iter(estimate.replay.unknown), "")
        except NetfitError as error:
            problem = str(error)
        if problem:
            yield f"Whether --runtime {name} would run the full size is not known: {problem.rstrip('.')}."
        elif estimate.fits(optimistic=optimistic):
            yield f"With --runtime {name} the full size would fit: it needs {format_size(estimate.need.likely)}."
        else:
            yield f"With --runtime {name} the full size would not fit: it needs {format_size(estimate.need.likely)}."
