"""The fresh process in which a model is measured."""

from __future__ import annotations

import gc
import json
import signal
import sys
from pathlib import Path
from typing import Any

from netfit.analysis.job import prepare
from netfit.errors import NetfitError
from netfit.measure import phase
from netfit.measure.result import BASELINE, LOAD, RUN


def main(request: Path, failure: Path) -> int:
    """Carry out `request`. If that fails, the reason is left in `failure`."""
    try:
        _run(json.loads(request.read_text()))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        kind = "" if isinstance(error, NetfitError) else f"the run failed with {type(error).__name__}: "
        failure.write_text(json.dumps(f"{kind}{error}"))
        return 1
    return 0


def _run(request: dict[str, Any]) -> None:
    sys.path[:] = request["path"]
    with phase(BASELINE):
        job = prepare(request["model"], **request["settings"])
        run = job.runtime.real_run(job.model, job.settings)
        gc.collect()
    with phase(LOAD):
        run.load()
    # The warm-up must fall within the first third, which is left out when growth is judged.
    for _ in range(max(request["runs"], 3 * (run.warm_up_runs - 1))):
        with phase(RUN):
            run.step()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
