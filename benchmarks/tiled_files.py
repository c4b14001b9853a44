"""Files that `fit --write` tiles, beside their originals: whole processes of stock ONNX Runtime on two threads.

    python -m benchmarks.tiled_files [CASE ...] [--folder DIR] [--rounds N] [--graphs N]

Each case's budget is the aim's share of the original's measured peak. The two files take turns in each round, three
runs to a process. Memory is the highest peak, and time the best run. Every value of every output is compared.
`--graphs N` instead checks N seeded random graphs against their originals. Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.engine_child import THREADS, memory

# The model, the shape of each input, and the aim for memory.
CASES = {
    "encoder-32x512": ("encoder", (32, 512), 0.3),
    "encoder-1x4096": ("encoder", (1, 4096), 0.3),
    "yolov3-1504": ("yolov3@1504", (1, 3, 1504, 1504), 0.55),
}
MIB = 1 << 20


def write_encoder(path: Path) -> None:
    """MiniLM-L6's sizes with room for 4,096 tokens, random weights, and the operators that PyTorch exports for BERT."""
    import onnx_ir as ir

    from netfit.formats.onnx import writer
    from netfit.formats.onnx.builder import GraphBuilder, Role, random

    graph, width, heads, names = GraphBuilder("encoder"), 384, 12, (f"weight{number}" for number in range(999))
    op, constant = graph.op, graph.constant

    def weight(*shape, role=Role.KERNEL, **given):
        name = next(names)
        return graph.weight(name, random(shape, role, name, **given))

    def linear(x, inner=width, outer=width):
        return op("Add", op("MatMul", x, weight(inner, outer, fan_in=inner)), weight(outer, role=Role.BIAS))

    def norm(x):
        return op("LayerNormalization", x, constant(np.ones(width, np.float32)), weight(width, role=Role.BIAS))

    def split(x, *order):
        return op("Transpose", op("Reshape", linear(x), constant([0, 0, heads, width // heads])), perm=order)

    ids, mask = (graph.input(name, ["tokens"], ir.DataType.INT64) for name in ("ids", "mask"))
    hidden = op("Sub", constant(1.0), op("Cast", op("Unsqueeze", mask, constant([1, 2])), to=1))
    bias = op("Mul", hidden, constant(-1e9))
    places = op("Slice", weight(4096, width), constant([0]), op("Shape", ids, start=1), constant([0]))
    x = norm(op("Add", op("Gather", weight(30522, width), ids), places))
    for _ in range(6):
        scores = op("Div", op("MatMul", split(x, 0, 2, 1, 3), split(x, 0, 2, 3, 1)), constant(32**0.5))
        mixed = op("MatMul", op("Softmax", op("Add", scores, bias)), split(x, 0, 2, 1, 3))
        mixed = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), constant([0, 0, width]))
        x = norm(op("Add", linear(mixed), x))
        wide = linear(x, width, 4 * width)
        gate = op("Add", op("Erf", op("Div", wide, constant(2**0.5))), constant(1.0))
        x = norm(op("Add", linear(op("Mul", op("Mul", wide, gate), constant(0.5)), 4 * width), x))
    x.dtype = ir.DataType.FLOAT
    graph.output(x, "states", ["tokens", width])
    writer.write(graph.build(), path)


def child(path: str, shape: list[int], results: str) -> None:
    import onnxruntime

    options, random = onnxruntime.SessionOptions(), np.random.default_rng(0)
    options.intra_op_num_threads = THREADS
    session, seconds = onnxruntime.InferenceSession(path, options), []
    makers = {"ids": lambda: random.integers(0, 30522, shape), "mask": lambda: np.int64(random.random(shape) < 0.9)}
    feeds = {
        each.name: makers.get(each.name, lambda: random.random(shape, np.float32))() for each in session.get_inputs()
    }
    for _ in range(3):
        outputs, start = None, time.perf_counter()
        outputs = session.run(None, feeds)
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"peak": memory("VmHWM"), "seconds": min(seconds)}))
    np.savez(results, *outputs)


def measure(path: Path, shape: tuple[int, ...]) -> dict:
    job = json.dumps([str(path), shape, str(path.with_suffix(".npz"))])
    return json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.tiled_files", "--child", job]))


def run_case(name: str, folder: Path, rounds: int) -> None:
    import netfit
    from benchmarks.engine_models import model_file

    model, shape, share = CASES[name]
    original, tiled = folder / f"{model}.onnx", folder / f"{name}.tiled.onnx"
    if not original.exists():
        write_encoder(original) if model == "encoder" else model_file(model, folder)
    before, after = [measure(original, shape)], []
    budget, options = int(share * before[0]["peak"]), {"intra_op_num_threads": THREADS}
    job = {"batch": shape[0], "input": shape[1:], "options": options, "vary": "tiling"}
    found = netfit.fit(original, budget=budget, **job)
    if not found.fits:
        print(f"{name}: nothing is sure to fit {budget / MIB:.0f} MiB, so the least is measured")
        budget = found.best.need.high
        found = netfit.fit(original, budget=budget, **job)
    found.write(tiled, force=True)
    for turn in range(rounds):
        before += [measure(original, shape)] if turn else []
        after.append(measure(tiled, shape))
    peaks = [max(each["peak"] for each in side) / MIB for side in (before, after)]
    times = [min(each["seconds"] for each in side) for side in (before, after)]
    pairs = zip(*(np.load(path.with_suffix(".npz")).values() for path in (original, tiled)), strict=True)
    difference = max(np.abs(one - other).max() / np.abs(one).max() for one, other in pairs)
    print(
        f"{name}: {peaks[0]:.0f} -> {peaks[1]:.0f} MiB ({peaks[1] / peaks[0]:.2f}; estimated "
        f"{found.best.need.likely / MIB:.0f}, budget {budget / MIB:.0f}), {times[0]:.1f} -> {times[1]:.1f} s "
        f"({times[1] / times[0]:.2f}), difference {difference:.0e}. {' '.join(found.notes)}",
        flush=True,
    )


def check_graphs(count: int, folder: Path) -> None:
    from tests.tiling.test_loops import check_random_graph

    loops = sum(len(check_random_graph(seed, folder)) for seed in range(count))
    print(f"{count} graphs, each tiled at two limits, equal their originals; they have {loops} loops in all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--folder", type=Path, help="where the models are kept between runs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--graphs", type=int)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        child(*given.child)
        return
    with tempfile.TemporaryDirectory() as scratch:
        if given.graphs:
            check_graphs(given.graphs, Path(scratch))
        for name in () if given.graphs else given.cases or CASES:
            run_case(name, given.folder or Path(scratch), given.rounds)


if __name__ == "__main__":
    main()
