"""Predicted against measured peak memory of real ONNX Runtime on the CPU, beside onnx-tool. Linux only.

    python -m benchmarks.onnxruntime_accuracy FOLDER [--group GROUP] [--processes N] [--set KEY=VALUE]

Models are exported into FOLDER first, which needs torchvision and huggingface_hub. Each case is several fresh
processes, which run the model three times on one thread. The figure is the median of their peaks of resident memory,
above what importing NumPy and ONNX Runtime leaves; the range must hold every one of them.

netfit's constants were set on the `tuning` group alone. Errors on the `seen` group prompted changes to the model of the
heap, so it is not a blind test. The `fresh` group is blind for the estimate, but its misses prompted the wider range
that networks of equal weights have.
Its misses on a processor with AVX-512 prompted the option `channel_block`. The `dynamo` group is of
PyTorch's newer exporter, and blind.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.onnxruntime_models import export
from netfit.analysis.estimate import Estimate
from netfit.analysis.job import prepare
from netfit.runtimes.ort.session import input_sequence
from netfit.units import MIB

TUNING = (
    *("alexnet", "squeezenet1_0", "squeezenet1_1", "resnet18", "resnet50", "inception_v3@299", "densenet121"),
    *("mobilenet_v3_large", "efficientnet_b0", "convnext_tiny", "fcn_resnet50", "vit_b_16"),
)
SEEN = (
    *("vgg11", "googlenet", "resnet34", "resnext50_32x4d", "densenet169", "shufflenet_v2_x1_0", "mobilenet_v2"),
    *("mobilenet_v3_small", "mnasnet1_0", "regnet_y_800mf", "regnet_x_1_6gf", "efficientnet_v2_s", "convnext_small"),
    *("swin_t", "vit_b_32", "deeplabv3_mobilenet_v3_large@1024", "lraspp_mobilenet_v3_large@1024"),
    "hf:Xenova/all-MiniLM-L6-v2",
    *("vgg13_bn", "resnet101", "wide_resnet50_2", "resnext101_32x8d", "densenet201", "shufflenet_v2_x2_0"),
    *("mnasnet1_3", "regnet_y_1_6gf", "regnet_x_3_2gf", "efficientnet_b2", "efficientnet_b4", "convnext_base"),
    *("swin_v2_t", "maxvit_t", "vit_l_32", "deeplabv3_resnet50@768"),
)
FRESH = (
    *("vgg16", "resnet152", "wide_resnet101_2", "densenet161", "shufflenet_v2_x1_5", "mnasnet0_75", "regnet_y_400mf"),
    *("regnet_y_3_2gf", "regnet_x_8gf", "efficientnet_b1", "efficientnet_b3", "efficientnet_v2_m", "swin_s"),
    *("convnext_large", "vit_l_16", "fcn_resnet101@640"),
)
DYNAMO = tuple(f"dynamo-{name}" for name in ("vit_b_16", "vit_b_32", "swin_t", "regnet_y_800mf", "mobilenet_v3_large"))
GROUPS = {"fresh": FRESH, "dynamo": DYNAMO, "seen": SEEN, "tuning": TUNING}
TOKENS = 256
NARROW = 0.15

# The session is made by the lines that `netfit fit` prints, in a process that has imported nothing of netfit.
MEASURE = """
import json, sys
import numpy as np
import onnxruntime

def status(field):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

shapes, random = json.loads(sys.argv[1]), np.random.default_rng(0)
with open("/proc/self/clear_refs", "w") as file:
    file.write("5")
imported = status("VmRSS")
{session}
feed = {{
    i.name: np.ones(shapes[i.name], np.int64) if "int64" in i.type else random.random(shapes[i.name], np.float32)
    for i in session.get_inputs()
}}
for _ in range(3):
    session.run(None, feed)
print(status("VmHWM") - imported)
"""

ONNX_TOOL = """
import json, sys
import numpy as np
import onnx_tool

graph = onnx_tool.Model(sys.argv[2]).graph
shapes = json.loads(sys.argv[1])
graph.shape_infer({name: np.ones(shape, np.float32 if len(shape) > 2 else np.int64) for name, shape in shapes.items()})
graph.profile()
print(int(graph.memory))
"""


def run(script, *arguments, environment=None):
    """The number that a script prints last, or None if it fails."""
    command, variables = [sys.executable, "-c", script, *arguments], os.environ | (environment or {})
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=variables)
    return int(result.stdout.split()[-1]) if result.returncode == 0 else None


def score(path, batch, tokens, options, processes):
    """netfit's error, whether its range holds, the range's wider side, and onnx-tool's error."""
    job = prepare(path, batch=batch, input=tokens, options={"intra_op_num_threads": 1, **options})
    shapes = json.dumps(dict(input_sequence(job.model, job.settings)[0][1]))
    session = "\n".join(job.runtime.instructions(job.model, job.settings, job.settings))
    script, environment = MEASURE.format(session=session), job.settings.options.environment
    peaks = [run(script, shapes, environment=environment) for _ in range(processes)]
    if None in peaks:
        raise SystemExit(f"ONNX Runtime could not run {path}")
    measured = statistics.median(peaks)
    estimate = Estimate(job)
    likely, low, high = (
        size - estimate.timeline.baseline_bytes for size in (estimate.peak_bytes, *estimate.range_bytes)
    )
    peer = None if options else run(ONNX_TOOL, shapes, str(path))
    error, peer_error = likely / measured - 1, peer and peer / measured - 1
    holds = low <= min(peaks) and max(peaks) <= high
    print(
        f"{path.stem:36}{batch:3}{measured / MIB:10.0f}{likely / MIB:8.0f}{error:+8.1%}{'yes' if holds else 'NO':>7}"
        f"{'-' if peer is None else format(peer_error, '+.0%'):>11}",
        flush=True,
    )
    return error, holds, max(1 - low / likely, high / likely - 1), peer_error


def summary(errors):
    return f"median error {statistics.median(map(abs, errors)):.1%}, worst {max(errors, key=abs):+.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--group", choices=GROUPS, default="fresh")
    parser.add_argument("--processes", type=int, default=3, help="how many to take the median of")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="an option of the session")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    options = dict(item.split("=", 1) for item in arguments.set)
    print(f"{'model':34}batch  measured  netfit   error  range  onnx-tool   (MiB)")
    cases = []
    for spec in GROUPS[arguments.group]:
        path = export(arguments.folder, spec)
        for batch in (1, 2) if spec.endswith(("@640", "@768", "@1024")) else (1, 8):
            cases.append(
                score(path, batch, (TOKENS,) if spec.startswith("hf:") else None, options, arguments.processes)
            )
    errors, holds, widths, peers = zip(*cases, strict=True)
    near = sum(abs(1 / (1 + error) - 1) <= NARROW for error in errors)
    print(f"netfit: {summary(errors)}; {near} of {len(cases)} measurements lie within {NARROW:.0%} of the estimate")
    wide = sum(width > NARROW for width in widths)
    print(f"Its stated range holds {sum(holds)}; it is wider than {NARROW:.0%} in {wide}, at most {max(widths):.0%}")
    if answered := [error for error in peers if error is not None]:
        print(f"onnx-tool: {summary(answered)}, on the {len(answered)} cases that it could profile")


if __name__ == "__main__":
    main()
