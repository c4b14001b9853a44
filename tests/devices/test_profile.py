import gzip
import json
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

import netfit
from netfit.bounds import Bounded
from netfit.devices.context import Stack, context_cost, cublas_workspace
from netfit.devices.cudnn import Algorithm, Convolution, Direction, algorithm_sizes, workspace
from netfit.devices.lookup import find_device
from netfit.devices.profile import MeasuredWorkspace, read_profile
from netfit.units import GIB, MIB

STORED = Path(__file__).parents[1] / "stored" / "profile-1.json"
SCHEMA = jsonschema.Draft202012Validator(json.loads((files("netfit") / "schemas/profile.json").read_text()))
MEASURED = Convolution(8, 256, 14, 14, 256, (3, 3), padding=(1, 1))


@pytest.fixture(scope="module")
def card():
    return find_device(STORED)


def test_the_stored_example_opens_meets_the_schema_and_is_written_back_alike(card):
    document = json.loads(STORED.read_text())
    SCHEMA.validate(document)
    assert card.profile.to_dict() == document
    assert card.profile.note.startswith("Synthetic")
    assert (card.name, card.memory, card.compute_capability) == (str(STORED), 10 * GIB, (8, 6))


def test_a_profile_sets_the_context_and_the_cublas_workspace(card):
    assert context_cost(card, Stack.PYTORCH) == Bounded(190, 150, 240) * MIB
    assert context_cost(card, Stack.CUDNN).likely == 150 * MIB
    assert context_cost(card, Stack.CUDA).likely == 120 * MIB
    assert context_cost(replace(card, context=5), Stack.PYTORCH) == Bounded.exactly(5)
    assert cublas_workspace(card) == 16 * MIB


def test_a_measured_convolution_is_exact(card):
    assert workspace(MEASURED, Direction.FORWARD, card) == Bounded.exactly(28_311_552)


def test_a_like_convolution_takes_the_measured_algorithm(card):
    other = Convolution(4, 512, 19, 19, 1024, (3, 3), padding=(1, 1))
    pick = workspace(other, Direction.FORWARD, card)
    assert pick.likely == pick.high == algorithm_sizes(other, Direction.FORWARD, card)[Algorithm.WINOGRAD_NONFUSED]
    assert pick.likely > 2 * workspace(other, Direction.FORWARD, replace(card, profile=None)).likely


def test_a_formula_is_corrected_by_as_much_as_it_was_off(card):
    larger = MeasuredWorkspace(MEASURED, Direction.FORWARD, round(1.1 * 28_311_552))
    newer = replace(card, profile=replace(card.profile, workspaces=(larger,)))
    other = MEASURED._replace(batch=64)
    sizes = [workspace(other, Direction.FORWARD, device).likely for device in (card, newer)]
    assert sizes[1] == pytest.approx(1.1 * sizes[0], rel=0.001)


@pytest.mark.parametrize(
    ("conv", "keywords"),
    [
        (MEASURED, {"limit": 8 * MIB}),
        (MEASURED, {"exclude": (Algorithm.WINOGRAD_NONFUSED,)}),
        (MEASURED._replace(groups=256), {}),
    ],
)
def test_the_model_answers_where_the_measurements_do_not_apply(card, conv, keywords):
    modelled = workspace(conv, Direction.FORWARD, replace(card, profile=None), **keywords)
    assert workspace(conv, Direction.FORWARD, card, **keywords) == modelled


def test_a_profile_changes_a_whole_estimate(card):
    measured, modelled = (
        netfit.estimate("zoo:yolov3", mode="train", device=d) for d in (STORED, replace(card, profile=None))
    )
    workspaces = [
        estimate.to_dict()["phases"]["steady"]["categories"]["workspace"] for estimate in (measured, modelled)
    ]
    assert measured.budget_bytes == 10 * GIB
    assert measured.timeline.baseline_bytes < modelled.timeline.baseline_bytes
    assert workspaces[0] > 2 * workspaces[1]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("10737418240", "1.073741824e10").encode(),
    ],
)
def test_a_profile_saved_another_way_reads_alike(card, tmp_path, save):
    path = tmp_path / "my cärd"
    path.write_bytes(save(STORED.read_text()))
    assert find_device(str(path)).profile.to_dict() == card.profile.to_dict()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: "", "not JSON"),
        (lambda text: "<!DOCTYPE html>", r"\.json:1: is not a profile"),
        (lambda text: text[:400], "not JSON"),
        (lambda text: "[" * 100_000, "nested too deeply"),
        (lambda text: "9" * 10_000, "huge number"),
        (lambda text: "[]", "not a profile"),
        (lambda text: '{"schema": 1, "model": {}}', "card is missing"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "upgrade netfit"),
        (lambda text: text.replace("10737418240", "NaN"), "memory_bytes must be a whole number"),
        (lambda text: text.replace('"groups": 1', '"groups": 0'), r"workspaces\[0\]\.groups must be"),
        (lambda text: text.replace('"forward"', '"up"'), "one of forward, backward-data"),
        (lambda text: text.replace('"workspaces": [', '"workspaces": [' + "0," * 10_000), "at most 10,000"),
    ],
)
def test_a_bad_profile_is_refused_with_the_cause(tmp_path, change, said):
    path = tmp_path / "bad.json"
    path.write_text(change(STORED.read_text()))
    with pytest.raises(netfit.FileError, match=said):
        read_profile(path)


def places(value):
    """Each container in a JSON document, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@given(st.data(), st.sampled_from([None, True, -1, 0, 7, 2**31 - 1, 2**70, 1.5, "", "forward", [], [1, 1], {}]))
def test_the_reader_accepts_just_what_the_schema_does(tmp_path_factory, data, value):
    document = json.loads(STORED.read_text())
    container, key = data.draw(st.sampled_from(list(places(document))))
    container[key] = value
    path = tmp_path_factory.getbasetemp() / "changed.json"
    path.write_text(json.dumps(document))
    if SCHEMA.is_valid(document):
        pick = workspace(MEASURED._replace(batch=3), Direction.FORWARD, find_device(path))
        assert pick.low <= pick.likely <= pick.high
    else:
        with pytest.raises(netfit.FileError):
            read_profile(path)
