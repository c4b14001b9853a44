"""The least-harm search where replays are dear, on a made-up job whose knobs misjudge what they save."""

import itertools
import random
from dataclasses import make_dataclass

import pytest

from netfit import SettingError
from netfit.analysis.combinations import Combinations
from netfit.analysis.fit import fit_job
from netfit.analysis.job import Job
from netfit.devices import CPU
from netfit.formats import Model
from netfit.memory import Category, Trace
from netfit.runtimes import Harm, Knob, Options, Replay, Settings, Step, option
from netfit.runtimes.options import count
from tests.toy import ToyRuntime

SIZES = {Category.WEIGHTS: 4_000_000, Category.OPTIMIZER: 8_000_000, Category.ACTIVATIONS: 40_000_000}
KNOBS = {
    "fused": (Harm.NOTHING, Category.OPTIMIZER, [0.7]),
    "halves": (Harm.TIME, Category.ACTIVATIONS, [1 / 2, 1 / 4, 1 / 8]),
    "blocks": (Harm.TIME, Category.ACTIVATIONS, [1 - step / 20 for step in range(1, 13)]),
    "amp": (Harm.PRECISION, Category.ACTIVATIONS, [0.6]),
    "bits": (Harm.PRECISION, Category.WEIGHTS, [0.5, 0.25]),
    "state": (Harm.RECIPE, Category.OPTIMIZER, [0.25]),
    "lora": (Harm.RECIPE, Category.OPTIMIZER, [0.02]),
    "length": (Harm.RESOLUTION, Category.ACTIVATIONS, [0.75, 0.5, 0.25]),
}
TrainingOptions = make_dataclass(
    "TrainingOptions", [(name, int, option(count(0), name, 0)) for name in KNOBS], bases=(Options,), frozen=True
)


def sizes(changes):
    found = dict(SIZES)
    for name, taken in changes.items():
        _, category, shares = KNOBS[name]
        found[category] = int(found[category] * [1, *shares][taken])
    return found


def is_legal(changes):
    return changes.get("lora") or not changes.get("bits")


class Training(ToyRuntime):
    def __init__(self, says):
        """`says(name, share)` is what a step claims to leave, or None."""
        knobs = []
        for name, (harm, category, shares) in KNOBS.items():
            claims = (says(name, share) for share in shares)
            steps = [
                Step(taken, {name: taken}, harm, "", leaves={category: claim} if claim else {})
                for taken, claim in enumerate(claims, 1)
            ]
            knobs.append(Knob(name, 0, steps, ordered=len(steps) > 2))
        super().__init__(None, knobs, search_replays=10)
        self.seen = []

    def resolve(self, model, settings):
        if not is_legal(settings.options.to_dict()):
            raise SettingError("quantized weights need adapters")
        return settings

    def replay(self, model, settings):
        self.seen.append(settings.options)
        trace = Trace()
        for category, size in sizes(settings.options.to_dict()).items():
            trace.alloc(size, category)
        return Replay(trace, [], 0)


def fitted(runtime, budget):
    return fit_job(Job(Model("toy", "toy", None), runtime, Settings(CPU, TrainingOptions(), budget=budget)), None)


@pytest.fixture(scope="module")
def by_harm():
    space = Combinations(Training(lambda *_: None).knobs(None, None))
    points = sorted(itertools.product(*(range(len(knob.steps) + 1) for knob in space.knobs)), key=space.harm)
    return [(changes, sum(sizes(changes).values())) for changes in map(space.changes, points) if is_legal(changes)]


def worst(changes):
    return max(KNOBS[name][0] for name in changes)


BUDGETS = [int(50_000_000 * 0.75**power) for power in range(13)]


@pytest.mark.parametrize("budget", BUDGETS)
def test_true_claims_give_the_least_harm(by_harm, budget):
    runtime = Training(lambda _, share: share)
    answer = fitted(runtime, budget)
    assert answer.best.job.changes == next(changes for changes, size in by_harm if size <= budget)
    assert all(each.estimate.fits() for each in answer.alternatives)
    assert len(set(runtime.seen)) == len(runtime.seen) <= 10


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("silent", [(), ("fused", "bits", "lora")])
def test_rough_or_missing_claims_still_give_a_fit_of_the_least_class(by_harm, budget, silent):
    def says(name, share):
        return None if name in silent else share ** random.Random(f"{name}{budget}").uniform(0.8, 1.2)

    runtime = Training(says)
    answer = fitted(runtime, budget)
    assert answer.fits
    assert worst(answer.best.job.changes) == worst(next(changes for changes, size in by_harm if size <= budget))
    assert len(set(runtime.seen)) == len(runtime.seen) <= 10


def test_that_nothing_fits_is_confirmed_by_the_least(by_harm):
    runtime = Training(lambda _, share: share)
    answer = fitted(runtime, 1000)
    assert (answer.fits, answer.best.need.likely, len(runtime.seen)) == (False, min(size for _, size in by_harm), 2)
