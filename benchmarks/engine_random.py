"""More of the tests' seeded random graphs: their outputs against ONNX Runtime's, and real peaks in the least budget.

python -m benchmarks.engine_random [GRAPHS [PROCESSES]]
"""

import sys
import tempfile
from pathlib import Path

from tests.engine.graphs import RandomGraph, least_budget
from tests.engine.test_budget import added
from tests.engine.test_random_graphs import check_mixed_plan
from tests.engine.test_transformers import check_tiling_graph, check_transformer
from tests.engine.transformers import RandomTransformer


def main(graphs: int = 200, processes: int = 20) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, shares = Path(scratch), []
        for seed in range(100, 100 + graphs):
            print(f"\rseed {seed}", end="", file=sys.stderr)
            kernels = "compiled" if seed % 3 else "numpy"
            check_mixed_plan(folder, kernels, seed)
            check_transformer(folder, kernels, seed)
            check_tiling_graph(folder, seed)
        print(f"\n{3 * graphs} graphs agree with ONNX Runtime to 1e-4")
        for seed in range(processes):
            graph = RandomTransformer(seed, tokens=700 + 90 * seed) if seed % 4 else RandomGraph(seed)
            path, settings = (
                graph.save(folder),
                {"threads": 2, "options": {"kernels": "compiled" if seed % 3 else "numpy"}},
            )
            budget = least_budget(path, **settings)
            shares.append(added(path, [graph.shape], 2, budget=budget, **settings) / budget)
        print(f"{processes} processes took {min(shares):.2f} to {max(shares):.2f} of the least budget")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
