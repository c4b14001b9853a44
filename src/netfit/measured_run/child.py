"""The fresh process in which a model is measured.

It is started by its path and imports late, so that it holds what the job needs and not the rest of netfit.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import json
import operator
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

_FOLLOW = "--follow"


def main(path: str, *, follows: bool) -> int:
    """Carry out the request in the file at `path`. If that fails, the reason is left in the file that it names."""
    with open(path, encoding="utf-8") as file:
        request = json.load(file)
    sys.path[:] = request["path"]
    from netfit.errors import NetfitError

    # If the kernel must kill for memory after all, let it be this process.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w", encoding="ascii") as file:
        file.write("1000")
    try:
        _follow(request) if follows else _lead(request, path)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        kind = "" if isinstance(error, NetfitError) else f"the run failed with {type(error).__name__}: "
        with contextlib.suppress(FileExistsError), open(request["failure"], "x", encoding="utf-8") as file:
            json.dump(f"{kind}{error}", file)
        return 1
    return 0


def _lead(request: dict[str, Any], path: str) -> None:
    from netfit.measure.marks import BASELINE, LOAD, RUN, phase

    with contextlib.ExitStack() as stack:
        trial = _Trial(request)
        together: Callable[[Callable[[], None]], None] = operator.call
        if request["workers"] > 1:
            from netfit.serving_trial import Workers

            workers = Workers([sys.executable, "-P", __file__, path, _FOLLOW], request["workers"] - 1)
            together = stack.enter_context(contextlib.closing(workers)).together
        with phase(BASELINE):
            together(trial.prepare)
        with phase(LOAD):
            together(trial.load)
        for _ in range(request["most_runs"]):
            with phase(RUN):
                together(trial.step)
            if os.path.exists(request["enough"]):
                break


def _follow(request: dict[str, Any]) -> None:
    from netfit.serving_trial import Follower

    trial, leader = _Trial(request), Follower()
    for stage in itertools.chain([trial.prepare, trial.load], itertools.repeat(trial.step)):
        leader.together(stage)


class _Trial:
    """What one worker does, stage by stage."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request

    def prepare(self) -> None:
        self._run: Any
        if self._request["script"]:
            from netfit.plain_session import PlainSession

            self._run = PlainSession(self._request["script"])
        else:
            from netfit.analysis.job import prepare

            job = prepare(self._request["model"], **self._request["settings"])
            self._run = job.runtime.real_run(job.model, job.settings)
        gc.collect()

    def load(self) -> None:
        self._run.load()
        if others := [self._run.another_request() for _ in range(self._request["concurrency"] - 1)]:
            from netfit.serving_trial import RequestThreads

            self._run = RequestThreads([request.step for request in (self._run, *others)])

    def step(self) -> None:
        self._run.step()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], follows=_FOLLOW in sys.argv[2:]))
