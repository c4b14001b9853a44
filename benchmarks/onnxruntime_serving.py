"""Estimates for concurrent requests against real ONNX Runtime processes on the CPU. Linux only.

    python -m benchmarks.onnxruntime_serving FOLDER [--models SPEC ...] [--set KEY=VALUE]

Models are exported into FOLDER first, which needs torchvision and huggingface_hub. Each case is three fresh processes
with 1, 4 or 8 threads on one session, each thread making four requests. Two start cold, and in the third one request
runs alone first. The figure is the whole process's peak of resident memory. The exit status is 1 if an estimate is
more than 10% below any peak, or if its range misses one.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from benchmarks.onnxruntime_accuracy import run, summary
from benchmarks.onnxruntime_models import export
from netfit.analysis.estimate import Estimate
from netfit.analysis.job import prepare
from netfit.runtimes.ort.session import input_sequence
from netfit.units import MIB

MODELS = ("hf:Xenova/all-MiniLM-L6-v2", "vit_b_32", "resnet18", "densenet121", "regnet_y_800mf")
BATCH, TOKENS = 8, 256
MOST_BELOW = 0.1

SERVER = """
import json, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np

shapes, requests, warm = map(json.loads, sys.argv[1:])
{session}

def feed():
    inputs = session.get_inputs()
    return {{i.name: np.ones(shapes[i.name], np.int64 if "int64" in i.type else np.float32) for i in inputs}}

def serve(_):
    start.wait()
    for _ in range(4):
        session.run(None, feed())

if warm:
    session.run(None, feed())
start = threading.Barrier(requests)
with ThreadPoolExecutor(requests) as pool:
    list(pool.map(serve, range(requests)))
with open("/proc/self/status") as lines:
    print(next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")))
"""


def score(path, tokens, requests, options):
    """The estimate's error against each process, and whether its range holds them all."""
    job = prepare(
        path, batch=BATCH, input=tokens, options={"intra_op_num_threads": 1, "concurrency": requests, **options}
    )
    shapes = json.dumps(dict(input_sequence(job.model, job.settings)[0][1]))
    script = SERVER.format(session="\n".join(job.runtime.instructions(job.model, job.settings, job.settings)))
    peaks = [run(script, shapes, str(requests), warm, environment=job.settings.options.environment) for warm in "001"]
    if None in peaks:
        raise SystemExit(f"ONNX Runtime could not run {path}")
    size = Estimate(job).peak
    errors, holds = [size.likely / peak - 1 for peak in peaks], size.low <= min(peaks) and max(peaks) <= size.high
    columns = "".join(f"{each / MIB:7.0f}" for each in (*peaks, size.likely, size.low, size.high))
    print(f"{path.stem:20}{requests:9}{columns}{min(errors):+9.1%}{'yes' if holds else 'NO':>7}", flush=True)
    return errors, holds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="SPEC", help="torchvision names, or hf:REPO")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="an option of the session")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    options = dict(item.split("=", 1) for item in arguments.set)
    print(f"{'model':21}requests   cold   cold   warm netfit    low   high   lowest  holds   (MiB)")
    cases = [
        score(export(arguments.folder, spec), (TOKENS,) if spec.startswith("hf:") else None, requests, options)
        for spec in arguments.models
        for requests in (1, 4, 8)
    ]
    errors, held = [error for each, _ in cases for error in each], sum(holds for _, holds in cases)
    print(f"Over {len(errors)} processes: {summary(errors)}, lowest {min(errors):+.1%}")
    print(f"Cold starts alone: median error {statistics.median(abs(e) for each, _ in cases for e in each[:2]):.1%}")
    print(f"The range holds every process in {held} of {len(cases)} cases")
    sys.exit(min(errors) < -MOST_BELOW or held < len(cases))


if __name__ == "__main__":
    main()
