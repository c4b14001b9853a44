"""How the CPU time of Caffe's `estimate` and `fit` grows with the number of layers.

    python -m benchmarks.caffe_speed [LAYERS]

Each net is timed at LAYERS (default 1,000) and at ten times as many. `fit` has half of what the net needs above the
baseline, so that it has the same search to make at both sizes. Ten runs of the shallow net take turns with one
of the deep net, so that both meet the same load.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import netfit
from netfit.formats.caffe.prototxt import layer_text

SETTINGS = {"mode": "train", "device": "cuda"}
ROUNDS = {"estimate": 5, "fit": 1}
INPUT = layer_text("in", "Input", [], ["b0"], "input_param { shape { dim: 32 dim: 16 dim: 64 dim: 64 } }")
KERNEL = "convolution_param { num_output: 16 kernel_size: 3 pad: 1 }"


def chain(n):
    return [layer_text(f"c{n}", "Convolution", [f"b{n}"], [f"b{n + 1}"], KERNEL), relu(n)]


def residual(n):
    return [
        layer_text(f"c{n}", "Convolution", [f"b{n}"], [f"c{n}"], KERNEL),
        layer_text(f"n{n}", "BatchNorm", [f"c{n}"], [f"c{n}"]),
        layer_text(f"s{n}", "Eltwise", [f"b{n}", f"c{n}"], [f"b{n + 1}"]),
        relu(n),
    ]


def relu(n):
    return layer_text(f"r{n}", "ReLU", [f"b{n + 1}"], [f"b{n + 1}"])


def net(block, layers):
    count = layers // len(block(0))
    loss = layer_text("loss", "Reduction", [f"b{count}"], ["loss"], "loss_weight: 1")
    return "".join([INPUT, *(text for n in range(count) for text in block(n)), loss])


def commands(path):
    whole = netfit.estimate(path, **SETTINGS)
    budget = whole.need.high - (whole.need.likely - whole.timeline.baseline_bytes) // 2
    return {
        "estimate": lambda: netfit.estimate(path, **SETTINGS).to_dict(),
        "fit": lambda: netfit.fit(path, budget=budget, **SETTINGS),
    }


def seconds(work, repeats):
    start = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - start) / repeats


def main(layers):
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "shallow.prototxt"), Path(folder, "deep.prototxt")
        for block in (chain, residual):
            for path, count in zip(paths, (layers, 10 * layers), strict=True):
                path.write_text(net(block, count))
            shallow, deep = map(commands, paths)
            for name, rounds in ROUNDS.items():
                pairs = [(seconds(shallow[name], 10), seconds(deep[name], 1)) for _ in range(rounds)]
                few, many = map(statistics.median, zip(*pairs, strict=True))
                print(f"{block.__name__}, {name}: {few:.2f} s, then {many:.2f} s: {many / few:.1f}x")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
