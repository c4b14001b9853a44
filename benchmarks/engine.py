"""The engine beside ONNX Runtime's defaults, and OpenVINO and ncnn where installed: time and resident memory.

    python -m benchmarks.engine [large] [transformers] [leela] [small] [curve] [--folder DIR] [--rounds N] [--threads N]

Each side runs in a fresh process on two threads, on the same ONNX file, and the sides take turns in each round.
A time is the best run of any round, and memory is the highest peak. Every side's outputs are checked against the first
side's. ncnn needs `pnnx` to convert the model. `transformers` needs torch and transformers to export two of its
models. `curve` needs matplotlib and redraws the picture in docs/images. Linux.
"""

import argparse
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import netfit
from benchmarks.engine_child import THREADS
from benchmarks.engine_models import model_file
from netfit import formats
from netfit.formats.onnx.inputs import Inputs
from netfit.units import MIB, format_shape

LARGE = ("yolov3-spp@1504", "unet32@2048")
SMALL = ("alexnet", "inception-v3", "resnet-50", "squeezenet-1.1", "mobilenet-v2")
TRANSFORMERS = (
    ("encoder", (32, 512), 256 * MIB),
    ("encoder", (1, 4096), 256 * MIB),
    ("vit-b", (8, 3, 224, 224), 512 * MIB),
    ("gpt2", (1, 1024), 256 * MIB),
)
"""Each with the shape of its inputs, and a budget for the whole process."""
PICTURE = Path(__file__).parents[1] / "docs" / "images" / "memory-against-time.png"


def relative_difference(found: Path, expected: Path) -> float:
    """Over every value, as a share of each output's largest. Infinite if a converter changed an output's size."""
    with np.load(found) as ours, np.load(expected) as theirs:
        pairs = ((one.ravel(), other.ravel()) for one, other in zip(ours.values(), theirs.values(), strict=False))
        return max(np.abs(a - b).max() / np.abs(b).max() if a.size == b.size else np.inf for a, b in pairs)


class Bench:
    def __init__(self, name: str, given: argparse.Namespace, shape: tuple[int, ...] = ()) -> None:
        """`shape` is that of every input, if the model leaves it open."""
        self.name, self.path, self.given = (
            f"{name} {format_shape(shape) if shape else ''}",
            model_file(name, given.folder),
            given,
        )
        inputs = Inputs(formats.read(self.path).network.graph)
        self.inputs = dict.fromkeys(inputs.declared, shape) if shape else inputs.bind()
        self.shape = next(iter(self.inputs.values()))
        self.rows: dict[str, dict] = {}

    def measure(self, label: str, side: str = "netfit", **settings) -> dict | None:
        results = self.given.folder / f"results-{len(self.rows)}.npz"
        job = {
            "side": side,
            "path": str(self.path),
            "inputs": self.inputs,
            "settings": settings,
            "results": str(results),
        }
        command = [
            sys.executable,
            "-m",
            "benchmarks.engine_child",
            json.dumps({**job, "threads": self.given.threads, "runs": 3, "seconds": 1.5}),
        ]
        child = subprocess.run(command, capture_output=True, text=True, check=False)
        if child.returncode:
            print(f"{self.name}, {label}: failed: {(child.stderr.strip().splitlines() or [child.returncode])[-1]}")
            return None
        figures = json.loads(child.stdout.splitlines()[-1])
        figures["difference"] = relative_difference(results, self.given.folder / "results-0.npz")
        row = self.rows.setdefault(label, figures)
        row |= {key: pick(row[key], figures[key]) for key, pick in (("best", min), ("peak", max), ("added", max))}
        return row

    def peers(self) -> None:
        if not self.given.no_peers and importlib.util.find_spec("openvino"):
            self.measure("OpenVINO", "openvino")
        if not self.given.no_peers and importlib.util.find_spec("ncnn") and self._converted_for_ncnn():
            self.measure("ncnn", "ncnn")

    def _converted_for_ncnn(self) -> bool:
        """pnnx renames what it writes if the name has odd characters, so the names are given."""
        stem, pnnx = self.path.with_suffix(""), shutil.which("pnnx", path=Path(sys.executable).parent)
        if pnnx and not Path(f"{stem}.ncnn.bin").exists():
            names = f"ncnnparam={stem}.ncnn.param", f"ncnnbin={stem}.ncnn.bin"
            command = [pnnx, self.path, f"inputshape={list(self.shape)}".replace(" ", ""), "fp16=0", *names]
            subprocess.run(command, capture_output=True, check=False, cwd=self.path.parent)
        return Path(f"{stem}.ncnn.bin").exists()

    def report(self, memory: str) -> None:
        """`memory` is 'peak' for the whole process, or 'added' for what it grew by after its imports."""
        first = next(iter(self.rows.values()))
        print(f"\n{self.name:30} {memory + ' MiB':>9}  ratio   time ms  ratio  load s  difference  weights MiB")
        for label, row in self.rows.items():
            weights = f"{row['plan']['bytes']['weights'] / MIB:.1f} {row['plan']['precision']}" if row["plan"] else ""
            print(
                f"  {label:28} {row[memory] / MIB:9.0f} {row[memory] / first[memory]:6.3f} {row['best'] * 1e3:9.1f} "
                f"{row['best'] / first['best']:6.2f} {row['load_seconds']:7.1f} {row['difference']:11.0e}  {weights}",
                flush=True,
            )


def large(given: argparse.Namespace) -> None:
    for name in given.only or LARGE:
        bench = Bench(name, given)
        for _ in range(given.rounds):
            fifth = bench.measure("ONNX Runtime", "onnxruntime")["peak"] // 5
            bench.measure("netfit, a fifth", process_budget=fifth)
            bench.measure("netfit, with room")
            bench.peers()
        bench.measure("netfit, a fifth, NumPy alone", process_budget=fifth, options={"kernels": "numpy"})
        bench.report("peak")


def transformers(given: argparse.Namespace) -> None:
    for name, shape, budget in TRANSFORMERS:
        bench = Bench(name, given, shape)
        for _ in range(given.rounds):
            bench.measure("ONNX Runtime", "onnxruntime")
            bench.measure(f"netfit in {budget // MIB} MiB", process_budget=budget)
        bench.report("peak")


def leela(given: argparse.Namespace) -> None:
    bench = Bench("leela-40x256", given)
    for _ in range(given.rounds):
        bench.measure("filters stored transformed", options={"algorithm": "winograd-stored"})
        bench.measure("transformed at run time", options={"algorithm": "winograd"})
        for precision in ("fp16", "auto"):
            bench.measure(f"the same, {precision}", options={"algorithm": "winograd"}, precision=precision)
        bench.measure("ONNX Runtime", "onnxruntime")
    for algorithm in ("winograd-stored", "winograd"):
        bench.measure(f"NumPy alone, {algorithm}", options={"algorithm": algorithm, "kernels": "numpy"})
    bench.report("added")


def small(given: argparse.Namespace) -> None:
    for name in given.only or SMALL:
        bench = Bench(name, given)
        for _ in range(given.rounds):
            bench.measure("ONNX Runtime", "onnxruntime")
            bench.measure("netfit")
            bench.peers()
        bench.measure("netfit, NumPy alone", options={"kernels": "numpy"})
        bench.report("added")


def curve(given: argparse.Namespace) -> None:
    bench = Bench(LARGE[0], given)
    least = netfit.estimate(bench.path, runtime="netfit", budget=1, options={"threads": 2}).peak.high
    for _ in range(given.rounds):
        bench.measure("ONNX Runtime", "onnxruntime")
        bench.peers()
        for budget in (int(least * factor) for factor in (1, 1.1, 1.25, 1.5, 2, 3)):
            bench.measure(f"netfit in {budget / MIB:.0f} MiB", process_budget=budget)
    bench.report("peak")
    draw(bench.rows)


def draw(rows: dict[str, dict]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="Peak memory of the whole process (MiB)", ylabel="Seconds for one image"
    )
    points = {label: (row["peak"] / MIB, row["best"]) for label, row in rows.items()}
    ours = [points.pop(label) for label in rows if label.startswith("netfit")]
    axes.plot(*zip(*ours, strict=True), "o-", color="#1b6ca8")
    axes.plot(*zip(*points.values(), strict=True), "s", color="#555555")
    for label, point in {**points, "netfit, by budget": ours[-1]}.items():
        axes.annotate(label, point, (0, -16), textcoords="offset points", ha="center")
    ticks = [128 << power for power in range(6)]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set(ylim=(0, 1.1 * max(row["best"] for row in rows.values())), title="YOLOv3-SPP at 1504x1504, two threads")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.savefig(PICTURE, dpi=100)


def main() -> None:
    suites = {suite.__name__: suite for suite in (large, transformers, leela, small, curve)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", help=", ".join(suites))
    parser.add_argument("--folder", type=Path, help="where the models are kept between runs")
    parser.add_argument("--only", action="append", metavar="MODEL", help="in place of those of `large` or `small`")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=THREADS, help="1 counts processor time, for a busy machine")
    parser.add_argument("--no-peers", action="store_true", help="leave out OpenVINO and ncnn")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        given.folder = (given.folder or Path(scratch)).absolute()
        for name in given.suites or suites:
            suites[name](given)


if __name__ == "__main__":
    main()
