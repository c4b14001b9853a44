"""Processor time to plan long networks: with room, in the least budget, and to refuse a budget just under that.

python -m benchmarks.engine_planning [LAYERS ...]
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from netfit import formats
from netfit.formats.onnx.shapes import Shapes
from netfit.inference_engine.graph.importer import import_graph
from netfit.inference_engine.planning.planner import make_plan
from netfit.inference_engine.planning.request import Kernels, PlanRequest
from tests.engine.graphs import Net


def network(folder: Path, layers: int, *, residual: bool) -> Path:
    """A plain chain, or blocks of two layers that are twice as wide inside, where bands save memory."""
    net, x = Net([1, 4, 128, 128]), "x"
    for _ in range(layers // 2):
        inner = net.conv(net.conv(x, 4, 8 if residual else 4), 8 if residual else 4, 4)
        x = net.op("Add", x, inner) if residual else inner
    return net.save(folder, x)


def main() -> None:
    print("network   layers  reading s  with room s  least budget s  refusal s")
    for residual in (False, True):
        for layers in map(int, sys.argv[1:] or (300, 3000, 30_000)):
            with tempfile.TemporaryDirectory() as folder:
                path = network(Path(folder), layers, residual=residual)
                marks = [time.process_time()]
                model = formats.read(path).network
            shapes = Shapes(model)
            graph, request = import_graph(model, shapes, shapes.bind()), PlanRequest(None, Kernels.COMPILED, 2)
            times = [time.process_time() - marks[0]]
            least = make_plan(graph, replace(request, budget=1)).peak_bytes
            for budget in (None, least, least - 1):
                start = time.process_time()
                make_plan(graph, replace(request, budget=budget))
                times.append(time.process_time() - start)
            print(
                f"{'residual' if residual else 'chain':8} {layers:7}", *(f"{each:12.2f}" for each in times), flush=True
            )


if __name__ == "__main__":
    main()
