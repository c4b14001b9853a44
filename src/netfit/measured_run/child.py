"""The fresh process in which a model is measured.

It is started by its path and imports late, so that it holds what the job needs and not the rest of netfit.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import signal
import sys
from typing import Any


def main(path: str) -> int:
    """Carry out the request in the file at `path`. If that fails, the reason is left in the file that it names."""
    with open(path, encoding="utf-8") as file:
        request = json.load(file)
    sys.path[:] = request["path"]
    from netfit.errors import NetfitError

    # If the kernel must kill for memory after all, let it be this process.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w", encoding="ascii") as file:
        file.write("1000")
    try:
        _run(request)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        kind = "" if isinstance(error, NetfitError) else f"the run failed with {type(error).__name__}: "
        with open(request["failure"], "w", encoding="utf-8") as file:
            json.dump(f"{kind}{error}", file)
        return 1
    return 0


def _run(request: dict[str, Any]) -> None:
    from netfit.measure.marks import BASELINE, LOAD, RUN, phase

    with phase(BASELINE):
        run = _real_run(request)
        gc.collect()
    with phase(LOAD):
        run.load()
    for _ in range(request["most_runs"]):
        with phase(RUN):
            run.step()
        if os.path.exists(request["enough"]):
            break


def _real_run(request: dict[str, Any]) -> Any:
    if request["script"]:
        from netfit.plain_session import PlainSession

        return PlainSession(request["script"])
    from netfit.analysis.job import prepare

    job = prepare(request["model"], **request["settings"])
    return job.runtime.real_run(job.model, job.settings)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
