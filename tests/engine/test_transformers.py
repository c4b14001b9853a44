"""Transformers match ONNX Runtime in every kind of plan, and their plans hold little."""

import random

import numpy as np
import onnx
import pytest

import netfit
from netfit.units import MIB
from tests.engine.graphs import KERNELS, Net, assert_close, check, least_budget, noise, reference
from tests.engine.transformers import RandomTransformer
from tests.tiling.random_graphs import random_graph


def check_transformer(folder, kernels, seed):
    graph, pick = RandomTransformer(seed), random.Random(seed).choice
    options = {
        "kernels": kernels,
        "band": pick([None, 0, 5, 64]),
        "slice": pick([None, 1, 2]),
        "storage": pick([None, "streamed"]),
        "workspace": pick([None, 0]),
    }
    plan = check(graph.save(folder), noise(*graph.shape), options=options, threads=pick([1, 2, 3]))
    kinds = {kind for op in plan.graph.operators for kind in op.kind.split("+")}
    assert "Attention" in kinds
    assert kinds.isdisjoint({"Softmax", "Erf", "Tanh", "Sqrt", "ReduceMean"})
    assert plan.samples == min(options["slice"] or graph.batch, graph.batch)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("seed", range(10))
def test_each_form_becomes_the_tuned_operators(tmp_path, kernels, seed):
    check_transformer(tmp_path, kernels, seed + 10 * len(kernels))


def check_tiling_graph(folder, seed):
    (model, sizes), pick, values = random_graph(seed), random.Random(seed).choice, np.random.default_rng(seed)
    onnx.save(model, path := folder / "model.onnx")
    feeds = {}
    for port in model.graph.input:
        shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in port.type.tensor_type.shape.dim]
        feeds[port.name] = values.integers(0, 2, shape) if seed % 2 else noise(*shape)
    settings = {"input": {name: each.shape for name, each in feeds.items()}, "threads": 2}
    forced = {"options": {"band": pick([1, 4, 6]), "slice": pick([1, 2])}}
    for more in (forced, {"budget": least_budget(path, **settings)}):
        assert_close(netfit.Session(path, **settings, **more).run(feeds), reference(path, feeds))


@pytest.mark.parametrize("seed", range(10))
def test_the_graphs_that_files_are_tiled_from(tmp_path, seed):
    check_tiling_graph(tmp_path, seed)


def test_attention_of_an_unknown_form_runs_a_band_of_queries_at_a_time(tmp_path):
    net = Net([1, 4, 1024, 8])
    scores = net.op("Atan", net.op("MatMul", "x", net.op("Transpose", "x", perm=[0, 1, 3, 2])))
    path = net.save(tmp_path, net.op("MatMul", net.op("Softmax", scores), "x"))
    plan = check(path, noise(1, 4, 1024, 8), own=False, budget=least_budget(path, threads=2) + MIB)
    assert plan.parts.arena < 2 * MIB
    assert "ONNX Runtime runs Atan." in plan.notes()


def test_a_feed_forward_block_runs_a_band_of_tokens_at_a_time(tmp_path):
    net = Net([1, 2048, 16], opset=20)
    wide = net.op("Gelu", net.op("MatMul", "x", net.weight(16, 1024)))
    path = net.save(tmp_path, net.op("MatMul", wide, net.weight(1024, 16)))
    assert check(path, noise(1, 2048, 16), budget=least_budget(path, threads=2) + MIB).parts.arena < 2 * MIB


@pytest.mark.parametrize("kernels", KERNELS)
def test_an_embedding_table_stays_in_the_file(tmp_path, kernels):
    net = Net([3, 50])
    path = net.save(tmp_path, net.op("Gather", net.weight(9000, 64), net.op("Cast", "x", to=onnx.TensorProto.INT64)))
    ids = np.random.default_rng(0).integers(-9000, 9000, (3, 50)).astype("f")
    session = netfit.Session(path, options={"kernels": kernels}, threads=1)
    assert_close(session.run({"x": ids}), reference(path, {"x": ids}), 0)
    assert session.plan.parts.weights == 0
    with pytest.raises(netfit.SettingError, match="is given the index 9000, and has only 9,000 entries"):
        session.run({"x": np.full_like(ids, 9000)})


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_float16_model_is_computed_in_float32(tmp_path, kernels):
    net, half, x = Net([2, 9, 64]), onnx.TensorProto.FLOAT16, noise(2, 9, 64)
    matrix, rounded = noise(64, 64).astype("f2"), net.op("Cast", "x", to=half)
    product = net.op("Softmax", net.op("MatMul", net.op("Atan", rounded), net.constant(matrix)))
    path = net.save(tmp_path, product, net.op("Cast", rounded, to=onnx.TensorProto.FLOAT))
    session = netfit.Session(path, options={"kernels": kernels, "slice": 1, "band": 2}, threads=1)
    found, back = session.run({"x": x}).values()
    weights = np.exp(np.arctan(x.astype("f2").astype("f")).astype("f2").astype("f8") @ matrix)
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, weights / weights.sum(-1, keepdims=True), atol=1e-3)
    np.testing.assert_array_equal(back, x.astype("f2"))
    assert session.plan.to_dict()["in_onnx_runtime"] == {"Atan": 1}


def test_a_quantized_layer_is_sliced_and_banded_in_onnx_runtime(tmp_path):
    net = Net([4, 64, 16])
    scale, zero = net.constant(0.05, "f"), net.constant(128, "u1")
    matrix = net.constant(net.values.integers(0, 255, (16, 32)), "u1")
    product = net.op(
        "QLinearMatMul", net.op("QuantizeLinear", "x", scale, zero), *[scale, zero, matrix], *[scale, zero] * 2
    )
    path = net.save(tmp_path, net.op("DequantizeLinear", product, scale, zero))
    plan = check(path, noise(4, 64, 16), own=False, options={"slice": 1, "band": 8})
    assert (plan.samples, len(plan.chains)) == (1, 1)
    assert plan.to_dict()["in_onnx_runtime"] == {"QuantizeLinear": 1, "QLinearMatMul": 1, "DequantizeLinear": 1}


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("guarded", [False, True])
def test_a_query_that_sees_no_key(tmp_path, kernels, guarded):
    net, x = Net([2, 5, 4]), noise(2, 5, 4)
    scores = net.op("MatMul", "x", net.op("Transpose", "x", perm=[0, 2, 1]))
    weights = net.op("Softmax", net.op("Add", scores, net.constant(np.triu(np.full((5, 5), -np.inf)), "f")))
    weights = net.op("Where", net.op("IsNaN", weights), net.constant(0, "f"), weights) if guarded else weights
    path = net.save(tmp_path, net.op("MatMul", weights, net.op("Neg", "x")))
    (found,) = netfit.Session(path, options={"kernels": kernels}, threads=1).run({"x": x}).values()
    np.testing.assert_array_equal(found[:, 0], 0 if guarded else np.nan)
    np.testing.assert_allclose(found[:, 1], -x[:, 0], rtol=1e-6)
