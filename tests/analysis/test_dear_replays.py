"""Searches where a replay takes seconds, on a made-up program with a placeholder."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import netfit
from netfit import SettingError
from netfit.analysis.fit import fit_job
from netfit.devices import cards
from netfit.devices.lookup import find_device
from netfit.memory import Category, Phase, Trace
from netfit.runtimes import Replay, Scale
from netfit.units import GIB, MIB
from tests.toy import ToyRuntime, toy_job


class Program(ToyRuntime):
    """`sizes(a)` gives the weights and the activations. `a` has no value until the search gives it one."""

    def __init__(self, sizes, present=None, **fields):
        super().__init__(sizes, scales=[Scale("a", range(1, 1 << 20), lambda a: {"a": a}, present)], search_replays=8)
        self.seen, self.fields = [], fields

    def replay(self, model, settings):
        self.seen.append(settings.options.a)
        if not settings.options.a:
            raise SettingError("the command has a placeholder")
        trace = Trace()
        trace.begin(Phase.FIRST_RUN)
        for size, category in zip(
            self.sizes(settings.options.a), (Category.WEIGHTS, Category.ACTIVATIONS), strict=True
        ):
            trace.alloc(int(size), category)
        return Replay(trace, [], 0, **self.fields)


def on_a_t4(program):
    card = find_device("t4")
    return replace(toy_job(program, card.memory).on(card), assumes_idle=True)


@pytest.mark.parametrize(
    ("sizes", "replays"),
    [
        (lambda a: (2 * GIB, 85 * MIB * a), 3),
        (lambda a: (9 * GIB, 300 * MIB + 40 * MIB * a), 5),
        (lambda a: (GIB, MIB * a + MIB // 8 * a * a), 6),
        (lambda a: (MIB * a * a, MIB * a), 6),
        (lambda a: (GIB, 90 * MIB * a * random.Random(a).uniform(0.99, 1.01)), 6),
        (lambda a: (GIB, 9 * GIB * a), 3),
    ],
    ids=["batch", "fixed part", "length", "width", "allocator", "only one"],
)
def test_the_most_takes_a_few_replays(sizes, replays):
    program = Program(sizes)
    answer = fit_job(toy_job(program, 14 * GIB), "a=1..4096")
    assert sum(sizes(answer.most)) <= 14 * GIB < sum(sizes(answer.most + 1))
    assert {answer.most, answer.most + 1} <= set(program.seen)
    assert len(set(program.seen)) == len(program.seen) <= replays


@pytest.mark.parametrize("seed", range(8))
def test_a_fine_scale_is_not_searched_through_the_allocators_noise(seed):
    def sizes(a):
        return 7 * GIB, MIB // 4 * a * random.Random(f"{seed} {a // 50}").uniform(0.96, 1.04)

    program = Program(sizes, 512)
    answer = fit_job(toy_job(program, 12 * GIB).changed({"a": 512}), "a")
    assert answer.fits
    assert not answer.next_step.estimate.fits()
    assert answer.next_step.changes[0].after <= 1.01 * answer.most
    assert len(program.seen) <= 10


@given(st.integers(0, 1 << 16), st.integers(1, 3000), st.integers(0, 40), st.integers(200, 400))
def test_whatever_the_curve_the_answer_is_the_last_that_fits(seed, budget, too_small, too_large):
    rises = random.Random(seed).choices([0, 0, 1, 5, 60], k=301)

    def sizes(a):
        if not too_small < a < too_large:
            raise SettingError("refused")
        return 1, sum(rises[:a])

    program = Program(sizes)
    answer = fit_job(toy_job(program, budget), "a=1..300")
    fitting = [a for a in range(too_small + 1, min(too_large, 301)) if sum(sizes(a)) <= budget]
    assert (answer.most, answer.fits) == (pytest.approx(max(fitting, default=too_small + 1), rel=0.01), bool(fitting))
    assert bool(answer.next_failure) == (answer.most + 1 == too_large <= 300)
    assert len(set(program.seen)) == len(program.seen) < 30


def test_a_placeholder_has_nothing_as_given():
    answer = fit_job(on_a_t4(Program(lambda a: (GIB, MIB * a))), "a=2,4,8")
    assert (answer.most, answer.has_original, answer.given_failure, answer.cards) == (8, False, None, [])
    for shown in (" ".join(str(answer).split()), answer.to_html()):
        assert "The range given has no larger step" in shown
        assert not [words for words in ("None", "As given", "as given", "uses about the same") if words in shown]


@pytest.mark.parametrize("reads_free_memory", [False, True])
def test_safer_and_cards_repeat_no_replay_unless_the_program_reads_the_free_memory(reads_free_memory):
    program = Program(lambda a: (2 * GIB, 85 * MIB * a), 64, reads_free_memory=reads_free_memory)
    answer = fit_job(on_a_t4(program).changed({"a": 64}), "a")
    assert 0.93 * (answer.most - 9) <= answer.to_dict()["safer"]["most"] <= answer.most - 9
    assert answer.cards == [card for card in cards() if card.memory >= answer.original.need.high]
    assert "Confirm with --device" in " ".join(str(answer).split())
    assert (len(program.seen), len(set(program.seen))) == (4 + reads_free_memory, 4)


def test_a_program_that_never_runs_is_given_up_soon():
    def sizes(_):
        raise SettingError("no such file")

    program = Program(sizes)
    with pytest.raises(SettingError, match="With a=1: no such file"):
        fit_job(toy_job(program, GIB), "a=1..256")
    assert len(program.seen) == 4


@pytest.mark.parametrize(("vary", "most"), [("batch=1..8", 8), ("batch=4,16,700", 16), ("input=96..320", (320, 320))])
def test_a_range_bounds_the_answer(vary, most):
    assert netfit.fit("zoo:yolov3-tiny", budget="4GiB", vary=vary).most == most


def test_a_range_bounds_a_knob_among_several():
    answer = netfit.fit("zoo:yolov3", mode="train", batch=64, device="rtx-3060", vary="subdivisions=32..64,input")
    assert [(change.knob, change.after) for change in answer.choice.changes] == [("subdivisions", 32)]


@pytest.mark.parametrize(("vary", "message"), [("batch=a..b", "not a range"), ("input=1..9", "the nearest is 32x32")])
def test_bad_ranges(vary, message):
    with pytest.raises(SettingError, match=message):
        netfit.fit("zoo:yolov3-tiny", budget="4GiB", vary=vary)
