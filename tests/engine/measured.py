"""Run as a script: opens a session in a fresh process, and prints the most that it added to resident memory."""

import contextlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from netfit import BudgetError, Session


def memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


if __name__ == "__main__":
    model, shapes, runs, settings = json.loads(sys.argv[1])
    callers, may_stop = settings.pop("callers", 1), settings.pop("may_stop", False)
    arrays = [np.ones(shape, np.float32) for shape in shapes]
    before = memory("VmRSS")
    session = Session(model, **settings)
    together = threading.Barrier(callers)

    def call():
        for run in range(runs):
            with contextlib.suppress(*[BudgetError] * may_stop):
                session.run(dict.fromkeys(session.inputs, arrays[run * len(arrays) // runs]))
        together.wait(60)  # A thread that has ended would hand its heap on to the next.

    if callers == 1:
        call()
    else:
        with ThreadPoolExecutor(callers) as pool:
            for each in [pool.submit(call) for _ in range(callers)]:
                each.result()
    sys.stdout.write(str(memory("VmHWM") - before))
