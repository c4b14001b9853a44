"""A script that runs a model once and writes the shapes of some of its tensors. It imports nothing of netfit.

    python shape_probe.py MODEL FOLDER MOST_BYTES

FOLDER holds `probes.onnx`, `names.json` and `inputs.npz`, and gets `shapes.json`. See `real_inputs.py`.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

_FATAL_ONLY = 4


def main(model: Path, folder: Path, most_bytes: int) -> None:
    import numpy as np
    import onnxruntime as ort

    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    ort.set_default_logger_severity(_FATAL_ONLY)
    options = ort.SessionOptions()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # Shape nodes run first, so they keep no tensor alive.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(model.parent))
    # Protobuf reads two messages in a row as one, so this adds the probes' nodes and outputs to the graph.
    session = ort.InferenceSession(
        model.read_bytes() + (folder / "probes.onnx").read_bytes(), options, ["CPUExecutionProvider"]
    )
    inputs, outputs = json.loads((folder / "names.json").read_text())
    with np.load(folder / "inputs.npz") as arrays:
        feed = dict(zip(inputs, arrays.values(), strict=True))
    (folder / "shapes.json").write_text(json.dumps([shape.tolist() for shape in session.run(outputs, feed)]))


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
    except Exception as error:  # ONNX Runtime's exceptions share no base class of their own.
        sys.exit(str(error) or type(error).__name__)
