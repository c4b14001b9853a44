import random

import pytest

from netfit.measure.growth import Level, classify_growth
from netfit.measure.history import MOST_NAMES, MOST_SAMPLES, History, PhaseKey
from netfit.measure.result import Sample, Usage
from netfit.units import MIB

NOISE = [random.Random(step).uniform(0, 3) for step in range(300)]


def over_time(mebibytes):
    return classify_growth([Level(step / 30, int(mebibytes(step) * MIB)) for step in range(300)], None)


@pytest.mark.parametrize(
    ("mebibytes", "kind"),
    [
        (lambda step: 100 + NOISE[step], "flat"),
        (lambda step: 100 + 50 * (step % 20), "flat"),
        (lambda step: 100 + 5000 * (step > 10), "jump"),
        (lambda step: 100 + 5000 * (step > 180) + NOISE[step], "jump"),
        (lambda step: 100 + 500 * (step > 10) + 500 * (step > 160), "jump"),
        (lambda step: 100 + min(step, 90), "jump"),
        (lambda step: 100 + 500 * (step > 270), "unclear"),
        (lambda step: 100 + min(step, 240), "unclear"),
        (lambda step: 600 - 500 * 0.99**step, "unclear"),
        (lambda step: 100 + step / 4 + NOISE[step], "leak"),
        (lambda step: 100 + 10 * (step // 25), "leak"),
        (lambda step: 100 + step / 2 + 50 * (step % 20), "leak"),
        (lambda step: 100 + 5000 * (step > 10) + step, "leak"),
        (lambda step: 100 + 5000 * (step > 180) + step, "leak"),
        (lambda step: 100 + step if step < 296 else 5, "leak"),
    ],
)
def test_shapes_over_time(mebibytes, kind):
    assert over_time(mebibytes).kind == kind


def test_a_leak_has_its_rate_and_a_jump_its_end():
    assert over_time(lambda step: 100 + step).bytes_each == pytest.approx(30 * MIB)
    jump = over_time(lambda step: 100 + 400 * (step >= 60))
    assert (jump.bytes, jump.settled_at) == (400 * MIB, 2)


def test_a_sample_caught_while_the_process_ends_changes_neither_a_leak_s_size_nor_its_rate():
    whole = over_time(lambda step: 100 + step)
    ending = over_time(lambda step: {298: 345, 299: 5}.get(step, 100 + step))
    assert (ending.kind, ending.bytes) == ("leak", whole.bytes - 2 * MIB)
    assert ending.bytes_each == pytest.approx(whole.bytes_each, rel=0.01)


def test_a_short_recording_is_not_judged():
    assert classify_growth([Level(step / 100, step * MIB) for step in range(50)], None).kind == "unclear"
    assert classify_growth([], None).kind == "unclear"


def test_a_long_recording_keeps_its_peak_and_rate_in_bounded_memory():
    history, step = History(), PhaseKey("step", 1, 1)
    for index in range(5000):
        for begins, held in ((True, index), (False, index + 1)):
            sample = Sample(index, Usage(held * MIB, (9999 if held == 777 else held) * MIB), None)
            history.add(sample)
            history.mark(step, sample, begins=begins)
    assert len(history.timeline.samples) <= MOST_SAMPLES + 1
    assert max(sample.host.peak_bytes for sample in history.timeline.samples) == 9999 * MIB
    assert [(phase.first, phase.count) for phase in history.finish()] == [(1, 1), (2, 1), (3, 4998)]
    growth = history.growth(gpu=False)
    assert (growth.kind, growth.phase, growth.bytes_each) == ("leak", "step", MIB)


def test_names_past_the_limit_are_dropped():
    history = History()
    for index in range(MOST_NAMES + 5):
        history.mark(PhaseKey(f"step {index}", 1, 1), Sample(index, Usage(1, 1), None), begins=True)
    assert (len(history.finish()), history.dropped_names) == (MOST_NAMES, True)
