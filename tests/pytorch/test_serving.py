"""Several requests at once, and several workers."""

import pytest
from torch import nn

import netfit
from netfit.memory import Category

MODEL = nn.Sequential(nn.Linear(256, 4096), nn.ReLU(), nn.Linear(4096, 16))
JOB = {"batch": 2048, "input": (256,)}


@pytest.mark.parametrize("device", ["cpu", "rtx-3060"])
def test_threads_share_the_weights_and_workers_do_not(device):
    one, threads, workers = (
        netfit.estimate(MODEL, device=device, options=options, **JOB)
        for options in ({}, {"concurrency": 4}, {"workers": 4})
    )
    weights, activations = one.categories[Category.WEIGHTS], one.categories[Category.ACTIVATIONS]
    assert [each.categories[Category.WEIGHTS] for each in (threads, workers)] == [weights, 4 * weights]
    assert [each.categories[Category.ACTIVATIONS] for each in (threads, workers)] == pytest.approx(
        [4 * activations] * 2, rel=0.01
    )
    assert one.need.likely + 2 * activations < threads.need.likely < workers.need.likely


def test_fit_says_how_many_requests_a_limit_holds():
    limit = netfit.estimate(MODEL, device="cpu", options={"concurrency": 5}, **JOB).need.high
    found = netfit.fit(MODEL, device="cpu", budget=limit, vary="concurrency", **JOB)
    assert found.best.job.settings.options.concurrency == 5
