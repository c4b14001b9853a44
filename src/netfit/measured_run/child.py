"""The fresh process in which a model is measured."""

from __future__ import annotations

import gc
import importlib
import json
import sys
from pathlib import Path
from typing import Any

from netfit.analysis.job import prepare
from netfit.errors import NetfitError
from netfit.measure import phase
from netfit.measure.result import BASELINE, LOAD, RUN

INTERRUPTED = 130
RUNNERS = {"onnxruntime": "ort", "pytorch": "pytorch", "netfit": "netfit_engine"}
"""The packages under netfit.runtimes whose `real` module has a `RealRun(model, settings)`, with `load` and `step`."""


def main(request: Path, failure: Path) -> int:
    """Carry out `request`. If that fails, the reason is left in `failure`."""
    try:
        _run(json.loads(request.read_text()))
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        reason = (
            str(error) if isinstance(error, NetfitError) else f"the run failed with {type(error).__name__}: {error}"
        )
        failure.write_text(json.dumps(reason))
        return 1
    return 0


def _run(request: dict[str, Any]) -> None:
    sys.path[:] = request["path"]
    with phase(BASELINE):
        job = prepare(request["model"], **request["settings"])
        real = importlib.import_module(f"netfit.runtimes.{RUNNERS[job.runtime.name]}.real")
        if hasattr(real, "import_libraries"):
            real.import_libraries()
        run = real.RealRun(job.model, job.settings)
        gc.collect()
    with phase(LOAD):
        run.load()
    # A runner with several inputs to go through says how many runs that takes. They must all fall within the first
    # third, which is left out when growth is judged.
    for _ in range(max(request["runs"], 3 * (getattr(run, "runs", 1) - 1))):
        with phase(RUN):
            run.step()
