"""The steps from one request in one process to several of each."""

import pytest

from netfit import SettingError
from netfit.devices.device import CPU
from netfit.memory import MAIN, OUTSIDE, Category, Phase, Pool, Timeline, Trace
from netfit.memory.cuda_cache import CUDA_CACHE
from netfit.memory.heap import MeanHeap, PinOdds
from netfit.runtimes import Replay, Settings, serving
from netfit.units import MIB

HEAP = Pool(MeanHeap(PinOdds(0, 0)))


def one_request(pool):
    """100 MiB of libraries, 50 of weights, an input of 2, and two runs that each make 20 and then 10."""
    trace = Trace(pool)
    trace.add_baseline(100 * MIB, "libraries", OUTSIDE)
    trace.alloc(50 * MIB, Category.WEIGHTS, pool=MAIN)
    trace.alloc(2 * MIB, Category.ACTIVATIONS)
    for phase in (Phase.FIRST_RUN, Phase.STEADY):
        trace.begin(phase)
        for size in (20, 10):
            trace.briefly(size * MIB, Category.ACTIVATIONS)
    return Replay(trace, [], 0, tolerance=(0.1, 0.1))


def settings(mode="infer", **options):
    return Settings(CPU, serving.ServingOptions.parse(options, "toy"), mode)


def timeline(pool, **options):
    return Timeline(serving.served(one_request(pool), settings(**options), lambda each: each.peak).trace)


@pytest.mark.parametrize("pool", [MAIN, HEAP, CUDA_CACHE])
@pytest.mark.parametrize("requests", [1, 3, 100])
def test_requests_share_the_weights_and_nothing_else(pool, requests):
    found = timeline(pool, concurrency=requests)
    assert [use.peak.requested // MIB for use in found.phases.values()] == [
        50 + size * requests for size in (2, 22, 22)
    ]
    assert found.peak.likely == pytest.approx((150 + 22 * requests) * MIB, rel=0.25)
    assert len(found.trace.events) < 200


def test_workers_share_only_the_pages_of_files():
    found = timeline(HEAP, concurrency=2, workers=3)
    assert found.baseline_bytes == (100 + 2 * 55) * MIB
    assert found.peak.likely == pytest.approx((210 + 3 * (50 + 2 * 22)) * MIB, rel=0.01)


def test_the_range_reaches_down_to_requests_that_are_out_of_step():
    replay = serving.served(one_request(MAIN), settings(concurrency=4), lambda each: each.peak)
    assert (1 - replay.tolerance[0]) * (50 + 4 * 22) == pytest.approx(0.9 * (50 + 2.5 * 22))
    assert [finding.bytes for finding in replay.explain(Timeline(replay.trace))] == [3 * 22 * MIB]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, 20),
        ({"MALLOC_MMAP_THRESHOLD_": 131072}, 0),
        ({"MALLOC_TRIM_THRESHOLD_": "1GiB"}, 0),
        ({"MALLOC_MMAP_THRESHOLD_": "16MiB", "MALLOC_TRIM_THRESHOLD_": "1GiB"}, 10),
    ],
)
def test_either_of_malloc_s_variables_stops_its_thresholds_from_rising(options, kept):
    assert timeline(HEAP, **options).process[-1] // MIB == 152 + kept


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"concurrency": 0}, "concurrency"),
        ({"workers": 5000}, "at most 1,024"),
        ({"MALLOC_MMAP_THRESHOLD_": "1GiB"}, "glibc ignores"),
        ({"mode": "train", "concurrency": 2}, "only inference"),
    ],
)
def test_bad_settings_are_refused(given, message):
    with pytest.raises(SettingError, match=message):
        serving.alone(settings(**given))
