"""Nodes whose sizes only a run shows."""

import numpy as np
import onnx
import pytest
from onnx import helper

import netfit
from netfit.units import MIB
from tests.engine.graphs import Net, assert_close, check, least_budget, noise, reference

FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL


def doubling(folder, *, stacked):
    """A loop that runs while its counter is under the input's largest value, and doubles a tensor or stacks one."""
    net = Net([1, 1024])
    limit = net.op("Cast", net.op("ReduceMax", "x", keepdims=0), to=INT64)
    nodes = [
        helper.make_node("Less", ["trip", limit], ["again"]),
        helper.make_node("Concat", ["state"] if stacked else ["state", "state"], ["next"], axis=0),
        helper.make_node("Neg", ["x"], ["row"]),
    ]
    declare = helper.make_tensor_value_info
    body = helper.make_graph(
        nodes,
        "body",
        [declare("trip", INT64, []), declare("going", BOOL, []), declare("state", FLOAT, [None, 1024])],
        [declare("again", BOOL, []), declare("next", FLOAT, [None, 1024]), declare("row", FLOAT, [1, 1024])],
    )
    return net.save(folder, *net.op("Loop", net.constant(2**62), net.constant(True), "x", count=2, body=body))


@pytest.mark.parametrize(("stacked", "trips"), [(False, 40), (True, 10**6)])
def test_a_loop_runs_as_long_as_the_data_says_and_stops_at_the_budget(tmp_path, stacked, trips):
    path = doubling(tmp_path, stacked=stacked)
    session = netfit.Session(path, budget=least_budget(path, threads=1) + MIB, threads=1)
    with pytest.raises(netfit.BudgetError, match="the run stopped at node"):
        session.run({"x": np.full((1, 1024), trips, "f")})
    feeds = {"x": np.full((1, 1024), 3, "f")}
    assert_close(session.run(feeds), reference(path, feeds))


def test_a_leaner_plan_makes_room(tmp_path):
    net = Net([1, 1024])
    wide = net.op("Gemm", "x", net.weight(4096, 1024), transB=1)
    found = net.op("Cast", net.op("NonZero", wide), to=FLOAT)
    path = net.save(tmp_path, net.op("ReduceMax", net.op("Tile", found, net.constant([96, 1]))))
    session = netfit.Session(path, budget=netfit.Session(path, threads=1).plan.peak_bytes + MIB, threads=1)
    assert not session.plan.streamed_bytes
    feeds = {"x": noise(1, 1024)}
    assert_close(session.run(feeds), reference(path, feeds))
    assert session.plan.streamed_bytes


@pytest.mark.parametrize("kind", ["Squeeze", "ReduceSum", "Unsqueeze"])
def test_axes_that_arrive_as_data_are_followed(tmp_path, kind):
    net = Net([1, 3, 1, 5])
    axes = net.op("Reshape", net.op("Cast", net.op("ReduceMax", "x"), to=INT64), net.constant([1]))
    path = net.save(tmp_path, net.op("Relu", net.op(kind, "x", axes)))
    for axis in (0, 2):
        check(path, np.minimum(noise(1, 3, 1, 5) + axis + 0.5, axis + 0.5, dtype="f"), own=False)


@pytest.mark.parametrize("kind", ["Div", "Pow", "Max"])
def test_two_scalars(tmp_path, kind):
    net = Net([])
    check(net.save(tmp_path, net.op(kind, "x", net.constant(2, "f"))), np.array(3, "f"))


def test_a_sequence_comes_back_as_a_list(tmp_path):
    net = Net([3, 2])
    net.op("SplitToSequence", "x", net.constant([1, 2]))
    x = noise(3, 2)
    (parts,) = netfit.Session(net.save(tmp_path, "SplitToSequence0_0")).run({"x": x}).values()
    assert [part.tolist() for part in parts] == [x[:1].tolist(), x[1:].tolist()]
