"""If, Loop and Scan bodies, against ONNX Runtime itself."""

import re

import numpy as np
import onnxruntime
import pytest

import netfit
from netfit import formats
from netfit.analysis.job import prepare
from netfit.formats.onnx.shapes import Shapes
from netfit.memory import Category
from netfit.runtimes.ort.session import SessionReplay
from netfit.units import MIB
from tests.onnx.graphs import integers, make, save

BLOCK = "a = MatMul(row, up)  b = Erf(a)  c = Add(a, b)  out = MatMul(c, down)"
SLICED = f"on = Identity(go)  s = Mul(i, step)  e = Add(s, step)  row = Slice(x, s, e, one)  {BLOCK}"
BODIES = {
    "scan": f"y = Scan(x) <num_scan_inputs = 1, body = body (float[?, ?] row) => (float[?, ?] out) {{ {BLOCK} }}>",
    "scan across": f"""y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
        body = body (float[?, ?] row) => (float[?, ?] out) {{ {BLOCK} }}>""",
    "scan with a state": f"""first = ReduceMax<axes = [0], keepdims = 0>(x)
        last, z = Scan(first, x) <num_scan_inputs = 1, body = body (float[?, ?] old, float[?, ?] row)
            => (float[?, ?] new, float[?, ?] out) {{ {BLOCK}  new = Add(old, out) }}>
        y = Add(z, last)""",
    "loop that stacks": f"""y = Loop(trips, "") <body = body (int64 i, bool go) => (bool on, float[?, ?] out) {{
        on = Identity(go)  row = Gather(x, i)  {BLOCK} }}>""",
    "loop that carries": f"""y = Loop(trips, , x) <body = body (int64 i, bool go, float[?, ?, ?] row)
        => (bool on, float[?, ?, ?] out) {{ on = Identity(go)  {BLOCK} }}>""",
    "loop that joins": f"""none = Slice(x, one, one, one)
        y = Loop(trips, , none) <body = body (int64 i, bool go, float[?, ?, ?] old) => (bool on, float[?, ?, ?] new) {{
            {SLICED}  new = Concat<axis = 1>(old, out) }}>""",
    "loop that lists": f"""none = SequenceEmpty()
        all = Loop(trips, , none) <body = body (int64 i, bool go, seq(float[?, ?, ?]) old)
            => (bool on, seq(float[?, ?, ?]) new) {{ {SLICED}  new = SequenceInsert(old, out) }}>
        y = ConcatFromSequence<axis = 1>(all)""",
    "if": f"""n = Size(x)  many = Greater(n, trips)
        y = If(many) <then_branch = yes () => (float[?, ?, ?] out) {{ row = Neg(x)  {BLOCK} }},
            else_branch = no () => (float[?, ?, ?] same) {{ same = Abs(x) }}>""",
}
SHAPE = (6, 1000, 64)


def model_of(name, trips=6, width=512):
    text = f"(float[N, T, 64] x) => (float[?, ?, ?] y) {{ {BODIES[name]} }}"
    weights = {"trips": np.int64(trips), "step": integers(180), "one": integers(1), "up": (64, width)}
    weights = {key: weight for key, weight in weights.items() if re.search(rf"\b{key}\b", text)}
    return make(text, down=(width, 64), **weights)


@pytest.mark.parametrize("name", BODIES)
def test_shapes_and_the_arena_s_regions_are_the_real_ones(tmp_path, capfd, name):
    path = save(tmp_path, model_of(name))
    onnxruntime.set_default_logger_severity(1)
    try:
        session = onnxruntime.InferenceSession(str(path))
        capfd.readouterr()
        shapes = {session.run(None, {"x": np.zeros(SHAPE, np.float32)})[0].shape for _ in range(3)}
    finally:
        onnxruntime.set_default_logger_severity(2)
    logged = [int(size) for size in re.findall(r"Extended allocation by (\d+)", capfd.readouterr().err)]
    job = prepare(path, input={"x": SHAPE})
    replay = SessionReplay(job.model, job.settings)
    assert {replay.programs[0].resolved.shape(replay.source.graph.outputs[0])} == shapes
    assert replay.arena.regions == logged


def test_a_body_packs_the_weights_that_it_shares_once_however_its_trips_differ(tmp_path):
    estimate = netfit.estimate(save(tmp_path, model_of("loop that joins", width=4096)), input={"x": SHAPE})
    held = estimate.timeline.live_at(len(estimate.replay.trace.events))
    assert [(each.label, each.size) for each in held if each.category is Category.WEIGHTS] == [
        ("packed weights", MIB)
    ] * 2


def test_a_million_trips_keep_a_million_results_in_a_short_trace(tmp_path):
    text = """(float[256] x) => (float[?, ?] y) { y = Loop(trips, "") <body = body (int64 i, bool go)
        => (bool on, float[?] out) { on = Identity(go)  out = Neg(x) }> }"""
    estimate = netfit.estimate(save(tmp_path, make(text, trips=np.int64(1 << 20))))
    assert estimate.categories[Category.ACTIVATIONS] == pytest.approx(2048 * MIB, rel=1e-3)
    assert len(estimate.replay.trace.events) < 2000


def test_a_loop_that_the_data_ends_leaves_its_length_open_until_it_is_bounded(tmp_path):
    text = """(float[256] x) => (float[?, ?] y) { y = Loop(, yes) <body = body (int64 i, bool go)
        => (bool on, float[?] out) { top = ReduceMax<keepdims = 0>(x)  on = Cast<to = 9>(top)  out = Neg(x) }> }"""
    path = save(tmp_path, make(text, yes=np.bool_(True)))
    assert "--set bound=y:N" in netfit.estimate(path).replay.unknown[0]
    bounded = netfit.estimate(path, options={"bound": "y:10240"})
    assert bounded.categories[Category.ACTIVATIONS] == pytest.approx(20 * MIB, rel=0.01)


def test_the_last_trip_of_a_long_loop_may_be_a_short_one(tmp_path):
    text = f"""(float[N, T, 64] x) => (float[?, ?, ?, ?] y) {{ y = Loop(trips, "") <body = body (int64 i, bool go)
        => (bool on, float[?, ?, ?] top) {{ {SLICED}  top = ReduceMax<axes = [1]>(out) }}> }}"""
    model = make(text, trips=np.int64(100), step=integers(10), one=integers(1), up=(64, 8), down=(8, 64))
    resolved = Shapes(formats.read(save(tmp_path, model)).network).resolve({"x": (1, 993, 64)})
    (trips,) = resolved.trips.values()
    rows = [
        (info.shape[1], each.repeats)
        for each in trips
        for value, info in each.resolved.info.items()
        if value.name == "row"
    ]
    assert rows == [(10, 99), (3, 1)]
