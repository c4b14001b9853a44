"""Outputs match ONNX Runtime for every algorithm and every kind of plan."""

import random

import pytest

from tests.engine.graphs import KERNELS, Net, RandomGraph, check, least_budget, noise

ALGORITHMS = ["winograd-stored", "winograd", "im2col", "direct"]


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("band", [0, 1, 4])
def test_every_algorithm_whole_and_in_bands(tmp_path, kernels, algorithm, band):
    used, chains = set(), 0
    for index in range(8 if kernels == "compiled" else 3):
        graph = RandomGraph(100 * ALGORITHMS.index(algorithm) + 10 * band + index)
        options = {"kernels": kernels, "algorithm": algorithm, "band": band}
        plan = check(graph.save(tmp_path), noise(*graph.shape), options=options).to_dict()
        used |= plan["algorithms"].keys()
        chains += len(plan["chains"])
    assert algorithm in used
    assert bool(chains) == bool(band)


@pytest.mark.parametrize("kernels", KERNELS[:1])
@pytest.mark.parametrize("band", [0, 1, 4])
def test_packed_filters(tmp_path, kernels, band):
    for index in range(8):
        graph, options = RandomGraph(500 + 10 * band + index), {"algorithm": "packed", "band": band}
        check(graph.save(tmp_path), noise(*graph.shape), options=options)
    net = Net([2, 40, 9, 13 + band])
    wide = net.op("LeakyRelu", net.batch_norm(net.conv("x", 40, 123, (1, 1), strides=[2, 2]), 123))
    path = net.save(tmp_path, net.op("Relu", net.op("Add", net.conv(wide, 123, 123), wide)))
    assert check(path, noise(2, 40, 9, 13 + band), options=options).to_dict()["algorithms"] == {"packed": 2}


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("width", [3, 6, 7, 8, 14, 17])
@pytest.mark.parametrize("channels", [16, 24], ids=["AVX-512 if there is", "eight lanes"])
def test_depthwise_windows_of_three(tmp_path, stride, width, channels):
    net, shape = Net([2, channels, 7, width]), (2, channels, 7, width)
    x = net.op("Neg", "x")
    window = {"group": channels, "strides": [stride] * 2}
    made = (net.conv(x, channels, channels, pads=[a, a, b, b], **window) for a in range(3) for b in range(3))
    path = net.save(tmp_path, *(net.op("Relu", net.batch_norm(each, channels)) for each in made))
    for band in (0, 2):
        check(path, noise(*shape), options={"band": band})


def check_mixed_plan(folder, kernels, seed):
    graph, pick = RandomGraph(seed), random.Random(seed).choice
    options = {
        "kernels": kernels,
        "band": pick([None, 1, 2, 3, 8]),
        "slice": pick([None, 1, 2]),
        "storage": pick([None, "streamed"]),
        "workspace": pick([None, 0, "100KiB"]),
        "algorithm": pick([None, "winograd", "im2col"]),
    }
    check(graph.save(folder), noise(*graph.shape), options=options, threads=pick([1, 2, 3]))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("seed", range(1000, 1012))
def test_mixed_plans(tmp_path, kernels, seed):
    check_mixed_plan(tmp_path, kernels, seed)


@pytest.mark.parametrize("seed", range(2000, 2012))
def test_the_least_budget_is_enough(tmp_path, seed):
    graph = RandomGraph(seed)
    path = graph.save(tmp_path)
    least = least_budget(path, threads=2)
    assert check(path, noise(*graph.shape), budget=least).peak_bytes <= least


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("algorithm", ALGORITHMS[1:])
def test_half_storage_under_every_algorithm(tmp_path, kernels, algorithm):
    for seed in (3000, 3001):
        graph, options = RandomGraph(seed), {"kernels": kernels, "algorithm": algorithm}
        plan = check(graph.save(tmp_path), noise(*graph.shape), precision="fp16", options=options, tolerance=5e-3)
        assert 0 < plan.error < 5e-3


@pytest.mark.parametrize("band", [0, 2])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cudnn_is_one_more_algorithm(tmp_path, band, device):
    for seed in range(4000, 4004):
        graph, options = RandomGraph(seed), {"kernels": "torch", "algorithm": "cudnn", "band": band}
        plan = check(graph.save(tmp_path), noise(*graph.shape), device=device, options=options)
        assert "cudnn" in plan.to_dict()["algorithms"]


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_on_a_gpu(tmp_path, algorithm):
    for seed in range(4):
        graph = RandomGraph(seed)
        check(graph.save(tmp_path), noise(*graph.shape), device="cuda", options={"algorithm": algorithm, "band": seed})
