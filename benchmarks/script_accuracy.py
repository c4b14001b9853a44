"""Each script in benchmarks/scripts: its estimate for the CPU, beside a real run under PyTorch's profiler.

    python -m benchmarks.script_accuracy [NAME...]

Both figures are the most bytes alive in PyTorch's allocator, with one thread. It needs the `all` extra, and lightning,
accelerate and diffusers.
"""

import subprocess
import sys
from pathlib import Path

import netfit
from netfit.units import format_size

PROFILED = """
import itertools, runpy, sys, torch
torch.set_num_threads(1)
torch.manual_seed(0)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
    runpy.run_path(sys.argv[1], run_name="__main__")
events = sorted((e.start_ns(), e.nbytes()) for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]")
print(max(itertools.accumulate(size for _, size in events)))
"""


def real_peak(path):
    run = subprocess.run([sys.executable, "-c", PROFILED, path], capture_output=True, text=True, check=True)
    return int(run.stdout.split()[-1])


def main():
    for path in sorted(Path(__file__).with_name("scripts").glob("*.py")):
        if path.stem in sys.argv[1:] or not sys.argv[1:]:
            answer = netfit.estimate(netfit.Script([sys.executable, path]), device="cpu", options={"threads": 1})
            estimated, real = max(answer.timeline.requested), real_peak(path)
            sizes = f"{format_size(estimated):>10} {format_size(real):>10}"
            print(f"{path.stem:20} {sizes} {estimated / real - 1:+7.2%}", *answer.replay.unknown, flush=True)


if __name__ == "__main__":
    main()
