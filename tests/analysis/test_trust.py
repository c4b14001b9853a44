"""A verdict says what it takes for granted, and a failure is never taken for a limit of memory."""

import json
from dataclasses import replace

import pytest

import netfit
from netfit import Estimate, SettingError
from netfit.analysis.caveats import DESKTOP_BYTES
from netfit.analysis.evaluator import Evaluator
from netfit.analysis.fit import fit_job
from netfit.analysis.least_harm import KnobSearch
from netfit.analysis.verdict import judge
from netfit.bounds import Bounded
from netfit.devices.lookup import find_device
from netfit.memory import Category, Trace
from netfit.runtimes import Harm, Knob, Replay, Scale, Step, find_runtime
from tests.toy import ToyRuntime, toy_job

TRAINING = {"mode": "train", "batch": 64, "device": "gtx-1650"}


def words(result):
    return " ".join(str(result).split())


def test_more_than_twice_the_budget_is_never_tight():
    verdicts = [judge(Bounded(likely, 50, 900), 100, lower_bound=False) for likely in (200, 201)]
    assert verdicts == ["tight", "does not fit"]
    answer = Estimate(toy_job(ToyRuntime(lambda _: (50, 400)), 100))
    assert words(answer).startswith("Does not fit")
    assert "bottom of the range is inside" in words(answer)


def test_a_lower_bound_leaves_out_slack_which_the_unknown_might_fill():
    trace = Trace()
    trace.alloc(Bounded(100, 80, 120), Category.ACTIVATIONS)
    trace.alloc(500, Category.SLACK)
    runtime = ToyRuntime(None)
    runtime.replay = lambda *_: Replay(trace, [], 0, unknown=["A layer is unknown."])
    answer = Estimate(toy_job(runtime, 200))
    assert (answer.need.low, answer.verdict) == (80, "unknown")


def nearly_full(spare, **settings):
    """A job whose range ends `spare` bytes under its card's size."""
    options = {"subdivisions": 8, "random": 0, "cudnn_workspace": 0}
    without_context = netfit.estimate("zoo:yolov3-tiny", options=options | {"context": 0}, **TRAINING).need.high
    context = find_device("gtx-1650").memory - without_context - spare
    return {"options": options | {"context": context}, **TRAINING, **settings}


@pytest.mark.parametrize(
    ("spare", "settings", "said"),
    [
        (DESKTOP_BYTES - 1, {}, True),
        (DESKTOP_BYTES, {}, False),
        (100 << 20, {"in_use": 0}, False),
        (100 << 20, {"in_use": "50MiB"}, False),
        (100 << 20, {"device": "cuda", "budget": "3912MiB"}, False),
    ],
)
def test_a_fit_with_less_to_spare_than_a_desktop_takes_says_so(spare, settings, said):
    answer = netfit.estimate("zoo:yolov3-tiny", **nearly_full(spare, **settings))
    assert answer.verdict == "fits"
    for shown in (words(answer), answer.to_html(), json.dumps(answer.to_dict())):
        assert ("takes the card to be idle" in shown and "--in-use" in shown) == said


@pytest.mark.parametrize("vary", [None, "batch"])
def test_fit_then_gives_the_setting_that_leaves_room_for_one(vary):
    settings = nearly_full(DESKTOP_BYTES // 2)
    answer = netfit.fit("zoo:yolov3-tiny", vary=vary, **settings)
    shared = netfit.fit("zoo:yolov3-tiny", vary=vary, in_use=DESKTOP_BYTES, **settings)
    assert answer.safer.choice.changes == shared.choice.changes != answer.choice.changes
    assert answer.to_dict()["safer"]["need_bytes"] == shared.best.need.likely
    assert "Safer, with room for a desktop (--in-use 768MiB)" in words(answer)
    assert shared.safer is None


def test_a_tight_verdict_names_the_option_that_settles_the_context():
    need = netfit.estimate("zoo:yolov3-tiny").need
    assert "--set context=SIZE" in words(netfit.estimate("zoo:yolov3-tiny", budget=need.likely))


@pytest.mark.parametrize(
    ("model", "options", "idle"),
    [
        ("zoo:yolov3-tiny", {"random": 0, "adam": 1, "learning_rate": 0.1}, ["random", "learning_rate"]),
        ("zoo:yolov3-tiny", {"cudnn": 1, "width": 320}, []),
        ("zoo:yolov3-tiny", {"optimized_memory": 1, "cudnn": 0}, ["optimized_memory"]),
    ],
)
def test_an_option_without_effect_is_called_out_and_not_assumed(model, options, idle):
    answer = netfit.estimate(model, options=options)
    assert answer.to_dict()["without_effect"] == idle
    assert [warning.partition("=")[0] for warning in answer.warnings] == idle
    assumed = words(answer).partition("Assumed:")[2]
    assert not [name for name in idle if f"{name}=" in assumed]
    assert "cudnn=" in assumed


def test_a_slow_runtime_names_its_own_options_without_effect():
    runtime = ToyRuntime(lambda _: (1, 0), search_replays=9, extras=lambda _: {"without_effect": {"a": "no head"}})
    job = toy_job(runtime, 10)
    assert Estimate(job).warnings == []
    assert Estimate(replace(job, given=["a", "b"])).warnings == ["a=0 has no effect on this estimate: no head."]
    assert runtime.replays == 2


@pytest.mark.parametrize("typed", ["zzz", "subdivision"])
def test_an_unknown_option_lists_every_choice(typed):
    with pytest.raises(SettingError) as refusal:
        netfit.estimate("zoo:yolov3-tiny", options={typed: 1})
    listed = str(refusal.value).partition("Choose from ")[2].removesuffix(".").split(", ")
    assert listed == [*find_runtime("darknet").options.help(), "context"]


def vary_a(runs, budget, *, raises=True):
    """Each unit of `a` takes 10 bytes. Where it does not run, the runtime refuses or the program stops early."""

    def sizes(options):
        if raises and not runs(options.a):
            raise SettingError(f"{options.a} is refused")
        return 10 * options.a if runs(options.a) else 1, 0

    def extras(options):
        return {} if runs(options.a) else {"unknown": ["The rest."], "failure": f"{options.a} is refused"}

    runtime = ToyRuntime(sizes, scales=[Scale("a", range(1, 1001), lambda a: {"a": a}, 1)], extras=extras)
    return fit_job(toy_job(runtime, budget).changed({"a": 1}), ["a"])


@pytest.mark.parametrize("raises", [True, False])
@pytest.mark.parametrize(("least", "most"), [(2, 37), (2, 2), (100, 110), (100, 700)])
def test_the_most_is_found_when_small_values_are_refused(least, most, raises):
    answer = vary_a(lambda a: a >= least, 10 * most + 5, raises=raises)
    assert (answer.fits, answer.most, answer.exhaustive, answer.given_failure) == (
        True,
        most,
        True,
        (1, "1 is refused"),
    )
    assert words(answer).startswith("The most that fits")
    assert "With a=1 it fails: 1 is refused" in words(answer)


@pytest.mark.parametrize("raises", [True, False])
@pytest.mark.parametrize(("runs", "most"), [(lambda a: a <= 20, 20), (lambda a: a % 6 == 0, 48)])
def test_a_failure_is_not_the_limit_of_memory(runs, most, raises):
    answer = vary_a(runs, 500, raises=raises)
    assert (answer.most, answer.exhaustive) == (most, False)
    assert answer.to_dict()["next_failure"] == {"value": most + 1, "message": f"{most + 1} is refused"}
    for shown in (words(answer), answer.to_html()):
        assert f"a={most + 1} fails for another reason than memory" in shown
        assert f"{most + 1} is refused" in shown
        assert "most that fits" not in shown


def test_a_job_that_never_runs_gives_its_own_error():
    with pytest.raises(SettingError, match="With a=1: 1 is refused"):
        vary_a(lambda _: False, 500)


def test_a_scale_without_a_knob_is_turned_beside_other_names():
    scales = [Scale(name, range(1, 9), lambda value, name=name: {name: value}, 8) for name in "ab"]
    runtime = ToyRuntime(lambda options: (10 * options.a + options.b, 0), scales=scales)
    answer = fit_job(toy_job(runtime, 70).changed({"a": 8, "b": 8}), ["a", "b"])
    assert [(change.knob, change.after) for change in answer.choice.changes] == [("a", 6)]


def test_alternatives_include_mixes_of_knobs():
    halves = Knob("a", 0, [Step(times, {"a": times}, Harm.TIME, "") for times in range(1, 5)], ordered=True)
    amp = Knob("b", 0, [Step(1, {"b": 1}, Harm.PRECISION, "")])
    runtime = ToyRuntime(lambda options: ((1000 >> options.a) * (6 if options.b else 10) // 10, 0))
    search = KnobSearch(Evaluator(toy_job(runtime, 320), optimistic=False), [halves, amp])
    assert search.best() == (2, 0)
    assert search.alternatives((2, 0), 3) == [(1, 1)]


@pytest.mark.parametrize("device", ["gtx-1050, rtx-3060,a100-80gb", ["gtx-1050", "rtx-3060,a100-80gb"]])
def test_compare_takes_several_cards(device):
    settings = {"mode": "train", "batch": 4}
    comparison = netfit.compare("zoo:yolov3", device=device, **settings)
    assert comparison.labels == ["gtx-1050", "rtx-3060", "a100-80gb"]
    assert comparison.estimates[1].need == netfit.estimate("zoo:yolov3", device="rtx-3060", **settings).need
    assert words(comparison).startswith("Fits: rtx-3060 and a100-80gb. Does not fit: gtx-1050.")
    assert words(comparison).count("cuDNN can take far more") == 1
    both = netfit.compare(["zoo:yolov3", "zoo:caffenet"], device=["t4", "l4"])
    assert both.labels[1] == "yolov3 on darknet on l4"
