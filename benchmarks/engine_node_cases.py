"""All of ONNX's node tests through a session: with their operands fed, all but the first stored, and all stored.

python -m benchmarks.engine_node_cases
"""

import tempfile
from collections import defaultdict
from pathlib import Path

from tests.engine.node_cases import Case, collect


def main() -> None:
    cases = collect()
    for label, constants in (("fed", None), ("all but the first stored", 1), ("all stored", 0)):
        names = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            for case in cases:
                names[Case(case, constants).verdict(Path(folder))].append(case.name)
        print(f"Operands {label}:", ", ".join(f"{len(each)} {verdict}" for verdict, each in names.items()))
        for verdict in ("wrong", "refused"):
            print(f"  {verdict}: {', '.join(names[verdict]) or 'none'}", flush=True)


if __name__ == "__main__":
    main()
