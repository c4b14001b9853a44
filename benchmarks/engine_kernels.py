"""Each convolution algorithm on typical layers: the planner's predicted time beside the measured one, on one thread.

    python -m benchmarks.engine_kernels

It shows how well planning/cost_model.py suits this machine, and what the compiled loops save over NumPy alone.
"""

import time

import numpy as np

from netfit.formats.onnx.builder import GraphBuilder, Role, random
from netfit.inference_engine.kernels.compiled import load_loops
from netfit.inference_engine.planning.request import Algorithm, Kernels, PlanRequest
from netfit.inference_engine.runner import Runner

# Side, channels, kernel size and groups. Each network has eight such layers, so that its ends count for little.
LAYERS = [(256, 32, 3, 1), (56, 128, 3, 1), (19, 256, 3, 1), (7, 512, 3, 1), (28, 512, 1, 1), (56, 144, 3, 144)]
DEPTH = 8


def network(side: int, channels: int, size: int, groups: int):
    graph = GraphBuilder("layers")
    x = graph.input("x", (channels, side, side))
    for layer in map(str, range(DEPTH)):
        kernel = graph.weight(layer, random((channels, channels // groups, size, size), Role.KERNEL, layer))
        x = graph.op("LeakyRelu", graph.op("Conv", x, kernel, pads=[size // 2] * 4, group=groups), alpha=0.5)
    graph.output(x, "y")
    return graph.build()


def milliseconds(layer: tuple[int, int, int, int], algorithm: Algorithm, kernels: Kernels) -> str:
    feeds = {"x": np.ones((1, layer[1], layer[0], layer[0]), np.float32)}
    runner = Runner(PlanRequest(None, kernels, 1, algorithm=algorithm), "fp32", 0)
    runner.prepare(network(*layer), {"x": feeds["x"].shape})
    times = []
    for _ in range(5):
        start = time.process_time()
        runner.run(feeds)
        times.append(time.process_time() - start)
    return f"{min(times) / DEPTH * 1e3:8.2f} ({runner.plan.seconds / DEPTH * 1e3:6.2f})"


def main() -> None:
    kinds = [Kernels.COMPILED] * bool(load_loops()) + [Kernels.NUMPY]
    print(f"{'ms a layer: measured (predicted)':40}", *(f"{kind:>17}" for kind in kinds))
    for layer in LAYERS:
        algorithms = list(Algorithm)[4 if layer[3] > 1 else 0 if layer[2] == 3 else 2 : 5]
        for algorithm in algorithms:
            able = [kind for kind in kinds if kind is Kernels.COMPILED or algorithm is not Algorithm.PACKED]
            print(f"{layer!s:22} {algorithm:17}", *(milliseconds(layer, algorithm, kind) for kind in able), flush=True)


if __name__ == "__main__":
    main()
