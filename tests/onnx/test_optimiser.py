"""The model of graph optimisation and of the arena, against ONNX Runtime itself."""

import platform
import re
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from netfit.analysis.job import prepare
from netfit.runtimes.ort.options import LEVELS, session_lines
from netfit.runtimes.ort.session import SessionReplay
from tests.onnx import graphs
from tests.onnx.graphs import make, save

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the layouts are those of x86")


def gated():
    """SiLU, a gate that is broadcast, channels that fit no block, an upsampling and a folded constant."""
    return make(
        """(float[N, 16, 16, 16] x) => (float[N, 16, 32, 32] y) {
            p = Pad(x, pads)  a = Conv(p, w)  s = Sigmoid(a)  b = Mul(a, s)
            m = GlobalAveragePool(b)  n = Conv(m, squeeze)  o = Relu(n)  t = Transpose<perm = [1, 0, 2, 3]>(squeeze)
            q = Conv(o, t)  c = Mul(b, q)  d = Conv(c, last)  e = Mul(d, scale)  f = Concat<axis = 1>(e, b)
            g = BatchNormalization(f, k, k, k, k)  h = Conv(g, narrow)  y = Resize<mode = "linear">(h, , scales)
        }""",
        pads=graphs.integers(0, 0, 1, 1, 0, 0, 1, 1),
        w=(16, 16, 3, 3),
        squeeze=(18, 16, 1, 1),
        last=(16, 16, 1, 1),
        narrow=(16, 32, 1, 1),
        scale=(16, 1, 1),
        k=32,
        scales=np.array([1, 1, 2, 2], np.float32),
    )


def dynamically_quantised():
    return make(
        """(float[N, 8, 64] x) => (float[N, 8, 32] y) {
            a, s, z = DynamicQuantizeLinear(x)  b = MatMulInteger(a, w, z, zero)
            c = Cast<to = 1>(b)  d = Mul(s, step)  e = Mul(c, d)  y = Add(e, bias)
        }""",
        w=np.ones((64, 32), np.int8),
        zero=np.zeros(32, np.int8),
        step=32,
        bias=32,
    )


def statically_quantised():
    return make(
        """(float[N, 64] x) => (float[N, 32] y) {
            a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)  k = DequantizeLinear(w, s, z)
            c = MatMul(b, k)  d = QuantizeLinear(c, s, z)  y = DequantizeLinear(d, s, z)
        }""",
        w=np.ones((64, 32), np.uint8),
        s=np.float32(0.1),
        z=np.uint8(3),
    )


def session_options(settings):
    scope = {}
    exec("\n".join(session_lines(settings, "")[:-1]), scope)
    return scope["options"]


def kinds(names):
    return Counter(re.sub("^(Nchwc|Fused)", "", name) for name in names)


@pytest.mark.parametrize(
    ("build", "spec", "level"),
    [
        *((graphs.convolutional, None, level) for level in LEVELS),
        (graphs.transformer, (12,), LEVELS[-1]),
        *((build, None, LEVELS[-1]) for build in (gated, dynamically_quantised, statically_quantised)),
    ],
)
def test_the_optimised_graph_has_the_real_one_s_nodes(tmp_path, build, spec, level):
    path = save(tmp_path, build())
    job = prepare(path, batch=2, input=spec, options={"graph_optimization_level": level})
    options = session_options(job.settings)
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(str(path), options)
    real = kinds(node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node)
    assert kinds(step.op.kind for step in SessionReplay(job.model, job.settings).programs[0].plan.steps) == real


@pytest.mark.parametrize("options", [{}, {"enable_mem_pattern": False}, {"graph_optimization_level": "basic"}])
def test_the_arena_takes_the_regions_that_the_real_one_logs(tmp_path, capfd, options):
    path = save(tmp_path, graphs.convolutional("S"))
    given = {"input_shapes": "96x96,200x200,64x64", "intra_op_num_threads": 1, **options}
    job = prepare(path, batch=2, input=(80, 80), options=given)
    shapes = [(2, 3, size, size) for size in (80, 80, 80, 96, 96, 200, 200, 64, 64)]
    assert SessionReplay(job.model, job.settings).arena.regions == logged_regions(path, job, shapes, capfd)


@pytest.mark.parametrize(
    "declared", ["", "<float[N, T, 64] a, float[N, T, 64] b, float[N, T, 64] c, float[N, T, 64] e>"]
)
def test_where_has_scratch_and_the_files_own_shapes_decide_what_is_reused(tmp_path, capfd, declared):
    """As PyTorch's exporter writes attention: shapes that inference cannot follow, and a guard against NaN."""
    text = f"""(float[N, T, 64] x) => (float[N, T, 64] y) {declared} {{
        size = Shape(x)  rest = Abs(size)  a = Reshape(x, rest)  b = Exp(a)  c = Erf(b)
        wide = Concat<axis = 2>(c, c, c)  scores = Softmax(wide)  bad = IsNaN(scores)  kept = Where(bad, zero, scores)
        d = MatMul(kept, back)  e = Cos(d)  y = Sin(e)
    }}"""
    path = save(tmp_path, graphs.make(text, zero=np.float32(0), back=(192, 64)))
    job = prepare(
        path,
        batch=8,
        input=(1500, 64),
        options={"intra_op_num_threads": 1, "arena_extend_strategy": "kSameAsRequested"},
    )
    logged = logged_regions(path, job, [(8, 1500, 64)] * 3, capfd)
    assert SessionReplay(job.model, job.settings).arena.regions == logged


def logged_regions(path, job, shapes, capfd):
    onnxruntime.set_default_logger_severity(1)
    try:
        session = onnxruntime.InferenceSession(str(path), session_options(job.settings))
        capfd.readouterr()
        for shape in shapes:
            session.run(None, {"x": np.ones(shape, np.float32)})
    finally:
        onnxruntime.set_default_logger_severity(2)
    return [int(size) for size in re.findall(r"Extended allocation by (\d+)", capfd.readouterr().err)]
