"""What each of ONNX Runtime's CPU kernels takes beside its inputs and outputs: measured, and in netfit's estimate.

    python -m benchmarks.onnxruntime_kernels [NAME ...]

Both are in units of `x`, a tensor of 48 MiB. Each model has one node, and runs with no arena. Linux.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import netfit
from benchmarks.engine_child import memory
from netfit.inference_engine.malloc import trim_heap

SHAPE = (3, 4, 1024, 1024)
UNIT = 4 * np.prod(SHAPE)
FEEDS = {
    "x": ("float", SHAPE),
    "z": ("float", SHAPE),
    "flags": ("bool", SHAPE),
    "mask": ("bool", (3, 1, 1024, 1024)),
    "index": ("int64", SHAPE),
    "row": ("float", (1024,)),
    "four": ("float", (4,)),
    "one": ("float", ()),
    "q": ("float", (3, 4, 1024, 32)),
    "grid": ("float", (3, 1024, 1024, 2)),
}
CONSTANTS = """<int64[1] first = {1}, int64[2] outer = {0, 2}, int64 two = {2}, int64[1] k = {512},
    float[4] twice = {1, 1, 2, 2}, int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}, int64[4] tiles = {1, 2, 1, 1}>"""
CASES = {
    "Where": "Where(flags, x, z)",
    "Sum of five": "Sum(x, z, x, z, x)",
    "Where, with a number": "Where(flags, one, x)",
    "Where, with a mask": "Where(mask, one, x)",
    **{f"{kind} of two": f"{kind}(x, z)" for kind in ("Add", "Max", "Min", "Sum", "Mean", "Pow", "PRelu", "MatMul")},
    **{f"{kind} of three": f"{kind}(x, z, x)" for kind in ("Max", "Sum", "Mean")},
    **{f"{kind} of three that broadcast": f"{kind}(x, z, row)" for kind in ("Max", "Sum", "Mean")},
    **{kind: f"{kind}(x)" for kind in ("Softmax", "LogSoftmax", "Hardmax", "Gelu", "HardSwish", "Mish", "Softplus")},
    **{kind: f"{kind}(x)" for kind in ("Trilu", "Transpose", "LpNormalization", "MeanVarianceNormalization", "IsNaN")},
    "Softmax across channels": "Softmax<axis=1>(x)",
    "Gelu by tanh": 'Gelu<approximate="tanh">(x)',
    **{f"{kind} inside": f"{kind}(x, first)" for kind in ("ReduceMean", "ReduceMax", "ReduceL2", "ReduceLogSumExp")},
    "ReduceSum of two axes": "ReduceSum(x, outer)",
    "ArgMax": "ArgMax<axis=1>(x)",
    "CumSum": "CumSum(x, two)",
    "TopK": "TopK(x, k)",
    "LayerNormalization": "LayerNormalization(x, row)",
    "RMSNormalization": "RMSNormalization(x, row)",
    "InstanceNormalization": "InstanceNormalization(x, four, four)",
    "GroupNormalization": "GroupNormalization<num_groups=2>(x, four, four)",
    "LRN": "LRN<size=3>(x)",
    **{f"Resize, {mode}": f'Resize<mode="{mode}">(x, , twice)' for mode in ("nearest", "linear", "cubic")},
    "Resize, antialiased": 'Resize<mode="linear", antialias=1>(x, , twice)',
    "Pad": "Pad(x, pads)",
    "Tile": "Tile(x, tiles)",
    "GatherElements": "GatherElements(x, index)",
    "ScatterElements": "ScatterElements(x, index, z)",
    "GridSample": "GridSample(x, grid)",
    "DepthToSpace": "DepthToSpace<blocksize=2>(x)",
    "Einsum": 'Einsum<equation="bhqd,bhkd->bhqk">(q, q)',
    "Einsum that transposes": 'Einsum<equation="bhqk,bhkd->bqhd">(x, z)',
    "Attention": "Attention(q, q, q)",
    "Attention with a mask": "Attention(q, q, q, mask)",
    "Causal attention": "Attention<is_causal=1>(q, q, q)",
}


def model_of(call: str, path: Path) -> dict[str, np.ndarray]:
    """Write the model, and return its inputs."""
    operands = call[call.rindex("(") + 1 : -1].split(", ")
    feeds = {name: FEEDS[name] for name in operands if name in FEEDS}
    ports = ", ".join(f"{kind}{list(shape) or ''} {name}" for name, (kind, shape) in feeds.items())
    results = "y, places" if call.startswith("TopK") else "y"
    text = (
        f'<ir_version: 10, opset_import: ["": 23]> node ({ports}) => ({results}) {CONSTANTS} {{ {results} = {call} }}'
    )
    onnx.save(onnx.shape_inference.infer_shapes(onnx.parser.parse_model(text)), path)
    return {name: np.ones(shape, "f" if kind == "float" else kind) for name, (kind, shape) in feeds.items()}


def scratch(path: Path, feeds: dict[str, np.ndarray]) -> tuple[int, int]:
    """Measured, and estimated."""
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena, options.log_severity_level = False, 3
    session = onnxruntime.InferenceSession(path, options)
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    before, outputs = memory("VmRSS"), session.run(None, feeds)
    added, made = memory("VmHWM") - before, sum(each.nbytes for each in outputs)
    timeline = netfit.estimate(path, options={"enable_cpu_mem_arena": False}).timeline
    return added - made, max(timeline.requested) - sum(each.nbytes for each in feeds.values()) - made


def main() -> None:
    print(f"{'':34} measured  netfit")
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or CASES:
            feeds = model_of(CASES[name], path := Path(folder) / "node.onnx")
            print(f"{name:34}", *(f"{size / UNIT:7.2f}" for size in scratch(path, feeds)), flush=True)


if __name__ == "__main__":
    main()
