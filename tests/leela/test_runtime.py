import pytest

import netfit
from netfit.analysis.job import prepare
from netfit.devices import Device
from netfit.memory import Phase
from netfit.units import MIB

TUNED = {"MWG": 32, "NWG": 32, "KWG": 32, "VWM": 4, "VWN": 4}
VALUES = 47_645_032 * 4
SINGLE = 762_529_240


def forty_blocks(precision="fp32", budget=None, **options):
    options = {"threads": 2, **options}
    return netfit.estimate("zoo:leela-40x256", batch=1, precision=precision, budget=budget, options=options)


def held(estimate, phase=Phase.STEADY):
    return estimate.timeline.phases[phase].held.requested


def finding(estimate, name):
    return next(each for each in estimate.findings if each.id == name)


def test_every_measured_run_to_the_byte(truth_rows):
    names = {"single": "fp32", "half": "fp16", "auto": "auto"}
    for row in truth_rows("leela/memory.jsonl") + truth_rows("leela/memory-2018.jsonl"):
        options = {"threads": row["threads"], "selected": names[row["selected"]], **row["tuner"]}
        options["autodetect"] = "in-turn" if row["version"] == "0.17" else "together"
        model = f"zoo:leela-{row['blocks']}x{row['filters']}"
        estimate = netfit.estimate(model, batch=row["batch"], precision=names[row["precision"]], options=options)
        found = [*(held(estimate, phase) for phase in Phase), max(estimate.timeline.requested)]
        assert found == [row[f"{name}_bytes"] for name in ("load", "first_eval", "steady", "peak")]


def test_a_small_network_is_mostly_padding():
    options = {"threads": 1, "context": 0, **TUNED}
    estimate = netfit.estimate("zoo:leela-2x16", batch=1, precision="fp32", options=options)
    assert (held(estimate, Phase.LOAD), estimate.range_bytes) == (738_112, (1_089_340, 1_089_340))


@pytest.mark.parametrize("tuning", [{"MWG": 16, "NWG": 16, "KWG": 16}, {"MWG": 64, "NWG": 64}])
def test_the_range_holds_whatever_the_tuner_picks(tuning):
    low, high = netfit.estimate("zoo:leela-3x48", options={"context": 0}).range_bytes
    assert low <= netfit.estimate("zoo:leela-3x48", options={"context": 0, **tuning}).peak_bytes <= high


def test_191_mb_of_weights_become_763():
    estimate = forty_blocks()
    growth = finding(estimate, "winograd-filters")
    assert growth.bytes == held(estimate) == SINGLE == sum(size for _, size in growth.steps)
    assert growth.steps[0][1] == VALUES
    assert "(191 MB)" in growth.message
    assert "(763 MB)" in growth.message


def test_detecting_together_peaks_at_six_times_the_weights():
    estimate = forty_blocks("auto", autodetect="together")
    assert max(estimate.timeline.requested) == 1_140_690_904
    assert "6.0 times" in finding(estimate, "autodetect-together").message


def test_half_storage_halves_it():
    assert held(forty_blocks("fp16")) == finding(forty_blocks(), "half-storage").bytes == SINGLE // 2


def test_run_time_transforms_would_quarter_it():
    saving = finding(forty_blocks(), "run-time-transforms")
    assert "from 721 MiB to 180 MiB" in saving.message
    assert 0.25 < 1 - saving.bytes / SINGLE < 0.29


@pytest.mark.parametrize(("selected", "thrown_away"), [("fp16", "721 MiB"), ("fp32", "1.06 GiB")])
def test_detecting_in_turn_costs_a_rebuild_and_no_memory(selected, thrown_away):
    estimate = forty_blocks("auto", selected=selected)
    assert estimate.peak_bytes == forty_blocks().peak_bytes
    assert f"a rebuild at start-up: {thrown_away}" in finding(estimate, "autodetect-in-turn").message


@pytest.mark.parametrize("megabyte", [10**6, MIB])
def test_the_ranges_hold_what_a_real_card_showed(megabyte):
    low, high = forty_blocks().range_bytes
    assert low < 960 * megabyte < high
    low, high = forty_blocks("auto", autodetect="together").range_bytes
    assert low < 1500 * megabyte < high


@pytest.mark.parametrize(
    ("precision", "autodetect", "small_card", "large_card"),
    [
        ("auto", "together", "does not fit", "does not fit"),
        ("auto", "in-turn", "does not fit", "tight"),
        ("fp32", "in-turn", "does not fit", "tight"),
        ("fp16", "in-turn", "tight", "fits"),
    ],
)
def test_verdicts_for_512_mb_and_1_gb_cards(precision, autodetect, small_card, large_card):
    verdicts = [forty_blocks(precision, card, autodetect=autodetect).verdict for card in ("512MiB", "1GiB")]
    assert verdicts == [small_card, large_card]


def test_tensor_cores_take_half_without_timing():
    def most(capability):
        card = Device("card", "cuda", 8 << 30, capability)
        return max(netfit.estimate("zoo:leela-6x128", device=card, options=TUNED).timeline.requested)

    assert (most((6, 1)), most((7, 0))) == (44_452_664, 22_226_332)


@pytest.mark.parametrize(
    ("batch", "options", "expected"),
    [
        (None, {}, (5, 10, 2)),
        (None, {"threads": 7}, (4, 7, 1)),
        (1, {"threads": 8}, (1, 8, 5)),
        (None, {"gpus": 2}, (5, 20, 2)),
        (200, {}, (200, 256, 1)),
        (None, {"threads": 999}, (128, 256, 2)),
    ],
)
def test_batch_threads_and_workers_default_as_in_the_program(batch, options, expected):
    estimate = netfit.estimate("zoo:leela-1x8", batch=batch, options=options)
    figures = estimate.replay.figures
    assert (estimate.job.settings.batch, figures["threads"], figures["workers"]) == expected
    assert netfit.estimate("zoo:leela-1x8", **estimate.settings_dict()).peak == estimate.peak


def test_the_tuners_matrices_come_before_the_weights():
    estimate = netfit.estimate("zoo:leela-0x128", precision="fp32", options={"tune": True})
    assert estimate.timeline.phases[Phase.LOAD].peak.requested == 3 * 2_359_296


def test_cpu_only_holds_what_the_real_program_did():
    estimate = netfit.estimate("zoo:leela-40x256", device="cpu", options={"threads": 1})
    assert estimate.peak_bytes == pytest.approx(736 * MIB, rel=0.01)
    assert estimate.host is None
    assert forty_blocks().host.peak.likely > estimate.peak_bytes


def test_the_search_grows_with_visits_up_to_the_programs_limit():
    one, many, endless = (
        netfit.estimate("zoo:leela-6x128", device="cpu", options={"visits": visits}) for visits in (1, 10_001, 10**9)
    )
    assert held(many) - held(one) == 10_000 * finding(one, "search-growth").bytes
    assert held(endless) == pytest.approx(5.2e9, rel=0.001)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch": 8, "options": {"threads": 4}}, "at least 8"),
        ({"batch": 300}, "has 256"),
        ({"input": (9, 9)}, "18x19x19"),
        ({"device": "cpu", "precision": "fp16"}, "OpenCL only"),
        ({"device": "cpu", "batch": 2}, "threads=N"),
    ],
)
def test_what_the_program_cannot_do_is_refused(settings, message):
    with pytest.raises(netfit.NetfitError, match=message):
        netfit.estimate("zoo:leela-1x8", **settings)


def test_knobs_give_the_flags_to_use():
    job = prepare("zoo:leela-40x256", options={"autodetect": "together"})
    knobs = job.runtime.knobs(job.model, job.settings)
    assert [knob.name for knob in knobs] == ["autodetect", "batch", "threads", "precision"]
    after = job.changed({name: value for knob in knobs for name, value in knob.steps[-1].changes.items()})
    note, command = job.runtime.instructions(job.model, job.settings, after.settings)
    assert "0.16" in note
    assert command == "leelaz --precision half --batchsize 1 --threads 1 --weights FILE"


def test_the_batch_scale_keeps_the_number_of_workers():
    job = prepare("zoo:leela-1x8")
    scale = job.runtime.scales(job.model, job.settings)[0]
    assert (scale.values[-1], scale.changes(16)) == (128, {"batch": 16, "threads": 32})


@pytest.mark.parametrize(("budget", "precision"), [("1200MiB", "auto"), ("700MiB", "fp16")])
def test_fit_gives_up_precision_only_when_it_must(budget, precision):
    options = {"autodetect": "together", "context": "200MiB", **TUNED}
    answer = netfit.fit("zoo:leela-40x256", budget=budget, options=options).to_dict()
    settings = answer["best"]["settings"]
    assert (answer["fits"], settings["precision"], settings["batch"]) == (True, precision, 5)
    assert answer["best"]["verdict"] == "fits"
