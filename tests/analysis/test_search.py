"""The searches, on made-up runtimes whose workspace rises and falls at random."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netfit import Estimate, SettingError
from netfit.analysis.evaluator import Evaluator
from netfit.analysis.job import prepare
from netfit.analysis.least_harm import KnobSearch
from netfit.analysis.most import ScaleSearch
from netfit.runtimes import Harm, Knob, Scale, Step
from tests.analysis.exhaustive import least_harm, tops_by_harm
from tests.toy import ToyOptions, ToyRuntime, toy_job


def knob(name, count, harm, ordered=True):
    return Knob(name, 0, [Step(place, {name: place}, harm, "") for place in range(1, count + 1)], ordered)


def search(runtime, budget):
    return KnobSearch(Evaluator(toy_job(runtime, budget), optimistic=False), runtime.knobs(None, None))


def values(searched, point):
    return None if point is None else {knob.name: step.value for knob, step in searched.steps(point)}


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(1, 5), st.sampled_from(Harm), st.booleans()), min_size=1, max_size=3),
    st.integers(0, 1 << 16),
    st.integers(50, 1500),
)
def test_the_answer_equals_an_exhaustive_search(shapes, seed, budget):
    knobs = [knob(name, *shape) for name, shape in zip("abc", shapes, strict=False)]

    def sizes(options):
        noise = random.Random(f"{seed}{options}")
        if options != ToyOptions() and noise.random() < 0.1:
            raise SettingError("not together")
        activations = 1000.0
        for each in knobs:
            place = getattr(options, each.name)
            activations *= 0.8**place if each.ordered else random.Random(f"{seed}{each.name}{place}").uniform(0.5, 1.2)
        return int(activations), noise.choice([0, 10, 200])

    runtime = ToyRuntime(sizes, knobs)
    tops = tops_by_harm(toy_job(runtime, budget))
    searched = search(runtime, budget)
    best = searched.best()
    assert values(searched, best) == least_harm(tops, budget)
    assert searched.exhaustive
    for other in searched.alternatives(best, 3) if best else []:
        assert searched.harm(other) > searched.harm(best)
        assert next(top for chosen, top in tops if chosen == values(searched, other)) <= budget


def test_any_amount_of_a_lesser_harm_comes_before_a_greater():
    knobs = [knob("a", 9, Harm.RESOLUTION), knob("b", 9, Harm.TIME)]
    runtime = ToyRuntime(lambda o: (1000 // (1 + 9 * o.a) // (1 + o.b), 0), knobs)
    searched = search(runtime, 100)
    assert searched.best() == (0, 9)
    assert searched.alternatives((0, 9), 3) == [(1, 0)]


def test_a_large_space_takes_few_replays():
    knobs = [knob("a", 100, Harm.TIME), knob("b", 100, Harm.RESOLUTION)]
    runtime = ToyRuntime(lambda o: (10**6 - 1000 * o.a - 5000 * o.b, 0), knobs)
    assert search(runtime, 700_500).best() == (100, 40)
    assert runtime.replays < 30


def test_a_search_cut_short_still_fits_and_says_so():
    knobs = [knob("a", 100, Harm.TIME), knob("b", 100, Harm.TIME)]
    runtime = ToyRuntime(lambda o: (300 - o.a - o.b, 0), knobs, search_replays=4)
    searched = search(runtime, 110)
    assert sum(searched.best()) >= 190
    assert not searched.exhaustive


@given(st.integers(0, 1 << 16), st.integers(1, 1200), st.integers(0, 3))
def test_the_most_of_a_scale_equals_an_exhaustive_search(seed, budget, refused):
    def sizes(options):
        if options.a <= refused:
            raise SettingError("too small")
        return 10 * options.a, random.Random(f"{seed}{options}").choice([0, 0, 100])

    scale = Scale("a", range(1, 101), lambda value: {"a": value}, 1)
    fitting = [n for n in scale.values[refused:] if sizes(ToyOptions(n))[0] + 2 * sizes(ToyOptions(n))[1] <= budget]
    position, fits, exhaustive = ScaleSearch(
        Evaluator(toy_job(ToyRuntime(sizes), budget), optimistic=False), scale
    ).most()
    assert (scale.values[position], fits, exhaustive) == (max(fitting, default=refused + 1), bool(fitting), True)


def test_knobs_that_do_more_harm_than_a_known_answer_are_not_tried():
    knobs = [knob("a", 16, Harm.TIME), knob("b", 100, Harm.RESOLUTION)]
    turned = set()

    def sizes(options):
        turned.update(name for name, value in options.to_dict().items() if value)
        return 1000 - 50 * options.a - options.b, 30

    assert search(ToyRuntime(sizes, knobs), 600).best() == (10, 0)
    assert turned == {"a"}


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("zoo:yolov3-tiny", {"mode": "train"}),
        ("zoo:caffenet", {"mode": "train"}),
        ("zoo:inception-v3", {"device": "cpu"}),
        ("zoo:inception-v3", {"mode": "train", "device": "gtx-1650"}),
        ("zoo:leela-6x128", {"device": "cpu"}),
    ],
)
def test_a_jobs_floor_is_not_over_its_own_need(model, settings):
    job = prepare(model, **settings)
    exact = replace(job, settings=replace(job.settings, budget=Estimate(job).need.high))
    assert not Evaluator(exact, optimistic=False).evaluate({}).floor_exceeded
