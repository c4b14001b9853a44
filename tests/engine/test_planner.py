"""What plans look like. Nothing is run here."""

from dataclasses import replace
from itertools import pairwise

import pytest

from netfit import formats
from netfit.devices import CUDA
from netfit.formats import Lowering, Weights
from netfit.formats.onnx.shapes import Shapes
from netfit.inference_engine.graph.importer import import_graph
from netfit.inference_engine.planning.planner import make_plan
from netfit.inference_engine.planning.request import Algorithm, Kernels, PlanRequest
from netfit.sources import load_model
from netfit.units import MIB
from tests.engine.graphs import Net, detector

UNCONSTRAINED = PlanRequest(None, Kernels.COMPILED, 2)


def graph_of(source, batch=None, size=None):
    model = formats.to_onnx(load_model(source), Lowering(Weights.RANDOM, size))
    shapes = Shapes(model)
    return import_graph(model, shapes, shapes.bind(batch, size))


def plan_of(graph, **changes):
    return make_plan(graph, replace(UNCONSTRAINED, **changes))


def test_a_residual_block_is_fused_and_written_in_place(tmp_path):
    net = Net([1, 16, 32, 32])
    inner = net.op("Relu", net.batch_norm(net.conv("x", 16, 8), 8))
    plan = plan_of(graph_of(net.save(tmp_path, net.op("Relu", net.op("Add", net.conv(inner, 8, 16), "x")))))
    assert [op.kind for op in plan.graph.operators] == [
        "Input",
        "Conv+BatchNormalization+Relu",
        "Conv+Add+Relu",
        "Output",
    ]
    assert plan.parts.arena == plan.packing.lower_bound == (16 + 8) * 32 * 32 * 4


def test_a_concatenation_is_written_in_place(tmp_path):
    net = Net([1, 4, 32, 32])
    plan = plan_of(graph_of(net.save(tmp_path, net.op("Concat", net.conv("x", 4, 16), net.conv("x", 4, 16), axis=1))))
    assert plan.parts.arena == (4 + 32) * 32 * 32 * 4


def test_branches_are_finished_one_at_a_time_if_that_holds_less(tmp_path):
    net = Net([1, 2, 32, 32])
    wide = [net.conv("x", 2, 64) for _ in range(4)]
    plan = plan_of(graph_of(net.save(tmp_path, net.op("Sum", *(net.conv(each, 64, 2) for each in wide)))))
    assert plan.parts.arena < 2 * 64 * 32 * 32 * 4


def test_a_smaller_budget_is_met_and_never_planned_to_be_faster(tmp_path):
    graph = graph_of(detector(tmp_path, 32), size=(640, 640))
    least, unconstrained = plan_of(graph, budget=1), plan_of(graph)
    assert least.parts.arena < unconstrained.parts.arena / 20
    assert not unconstrained.chains
    budgets = [
        least.peak_bytes + (unconstrained.peak_bytes - least.peak_bytes) * step // 27 for step in (0, 1, 3, 9, 27)
    ]
    plans = [plan_of(graph, budget=budget) for budget in budgets]
    assert all(plan.peak_bytes <= budget for plan, budget in zip(plans, budgets, strict=True))
    assert all(tight.seconds >= 0.98 * loose.seconds for tight, loose in pairwise(plans))
    assert all(plan.chains for plan in plans[:-1])


def test_a_small_budget_gets_fewer_threads(tmp_path):
    graph = graph_of(detector(tmp_path), size=(256, 256))
    assert plan_of(graph, threads=64).request.threads == 64
    constrained = plan_of(graph, threads=64, budget=32 * MIB)
    assert 1 < constrained.request.threads < 8
    assert constrained.peak_bytes <= 32 * MIB


def test_a_large_batch_runs_in_slices(tmp_path):
    graph = graph_of(detector(tmp_path), 64, (128, 128))
    plan = plan_of(graph, budget=48 * MIB)
    assert plan.samples < plan.batch == 64
    assert plan.peak_bytes <= 48 * MIB
    assert f"The batch of 64 runs in slices of {plan.samples}." in plan.notes()


def test_samples_that_depend_on_each_other_are_not_sliced(tmp_path):
    net = Net([8, 4, 16, 16])
    x = net.conv("x", 4, 4)
    graphs = [graph_of(net.save(tmp_path, net.op("Softmax", x, axis=axis))) for axis in (0, 1)]
    assert [plan_of(graph, slice=2).to_dict()["slices"] for graph in graphs] == [1, 4]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"workspace": MIB}, "exceeds the limit of 1.00 MiB"),
        ({"budget": 40 * MIB, "kernels": Kernels.NUMPY, "may_shed_threads": False}, "reaches half of the budget"),
    ],
)
def test_a_workspace_falls_back_and_the_plan_says_so(tmp_path, changes, reason):
    net = Net([1, 512, 48, 48])
    graph = graph_of(net.save(tmp_path, net.op("GlobalAveragePool", net.conv("x", 512, 512))))
    plan = plan_of(graph, **changes)
    assert plan.parts.workspace < plan_of(graph, kernels=plan.request.kernels).parts.workspace
    assert plan.parts.workspace <= changes.get("workspace", 20 * MIB - 1)
    assert reason in plan.fallback_note()
    assert not plan_of(graph).fallbacks


def test_a_workspace_that_exceeds_what_is_free_falls_back():
    graph = graph_of("zoo:yolov3", size=(608, 608))
    plan = plan_of(graph, storage="resident", budget=plan_of(graph, storage="resident", budget=1).peak_bytes + MIB)
    assert " free; it falls back to " in plan.fallback_note()


def test_the_forms_of_leela_zeros_filters():
    graph = graph_of("zoo:leela-40x256")
    stored, compact = (plan_of(graph, algorithm=each) for each in (Algorithm.WINOGRAD_STORED, Algorithm.WINOGRAD))
    assert compact.parts.weights / stored.parts.weights == pytest.approx(0.25, abs=0.005)
    assert plan_of(graph, half=True).parts.weights / compact.parts.weights == pytest.approx(0.5, abs=0.005)


def test_a_large_dense_layer_is_streamed_in_parts():
    plan = plan_of(graph_of("zoo:caffenet"), budget=32 * MIB)
    assert plan.peak_bytes <= 32 * MIB
    assert plan.streamed_bytes > 200 * MIB


@pytest.mark.parametrize(
    "name", ["yolov3-spp", "yolov3-tiny", "squeezenet-1.0", "inception-v3", "leela-6x64", "alexnet"]
)
def test_our_own_kernels_cover_the_zoo(name):
    plan = plan_of(graph_of(f"zoo:{name}"))
    assert all(op.flops is not None for op in plan.graph.operators)
    assert plan.packing.size <= 1.15 * plan.packing.lower_bound


def test_on_a_gpu_cudnn_gives_way_when_its_workspace_does_not_fit():
    graph = graph_of("zoo:yolov3-tiny")
    unconstrained, constrained = (
        plan_of(graph, kernels=Kernels.TORCH, device=CUDA, workspace=size) for size in (None, 0)
    )
    assert "cudnn" in unconstrained.to_dict()["algorithms"]
    assert constrained.to_dict()["algorithms"].keys() == {"direct"}
    assert unconstrained.parts.outputs == 0 < unconstrained.host_bytes
