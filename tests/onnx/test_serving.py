"""Several requests on one session, several workers, and malloc's settings."""

import pytest

import netfit
from netfit import formats
from netfit.memory import Category, Phase
from netfit.units import MIB
from tests.onnx import graphs
from tests.onnx.graphs import make, save

JOB = {"batch": 4, "input": (128, 128)}


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    return formats.read(save(tmp_path_factory.mktemp("cnn"), graphs.convolutional("S", channels=64)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("requests", [3, 40])
def test_requests_share_one_session_s_weights(cnn, device, requests):
    one, many = (netfit.estimate(cnn, device=device, options={"concurrency": n}, **JOB) for n in (1, requests))
    assert many.categories[Category.WEIGHTS] == one.categories[Category.WEIGHTS]
    assert many.categories[Category.ACTIVATIONS] == pytest.approx(requests * one.categories[Category.ACTIVATIONS], 0.01)
    (finding,) = (each for each in many.findings if each.id == "concurrency")
    assert finding.bytes == many.peak_bytes - one.peak_bytes


@pytest.mark.parametrize("name", ["concurrency", "workers"])
def test_fit_says_how_many_a_limit_holds(cnn, name):
    limit = netfit.estimate(cnn, options={name: 5}, **JOB).need.high
    assert netfit.fit(cnn, budget=limit, vary=name, **JOB).best.job.settings.options.to_dict()[name] == 5


def test_workers_share_weights_only_if_they_are_mapped_from_a_file(tmp_path):
    model = make("(float[N, 1024] x) => (float[N, ?] y) { y = MatMul(x, w) }", w=(1024, 2048))
    paths = save(tmp_path, model), save(tmp_path, model, "beside.onnx", save_as_external_data=True)
    options = {"workers": 3, "session.disable_prepacking": True}
    held = [netfit.estimate(path, options=options).timeline.peak_categories(Phase.STEADY) for path in paths]
    assert [each[Category.WEIGHTS] for each in held] == [24 * MIB, 8 * MIB]


def test_a_fixed_mmap_threshold_gives_back_what_loading_leaves_and_fit_can_choose_it():
    """The real session holds 247 MiB after loading, and 109 with the threshold set; its peaks are 264 and 221."""
    job = {"runtime": "onnxruntime", "options": {"intra_op_num_threads": 1}}
    default = netfit.estimate("zoo:resnet-50", **job)
    assert "MALLOC_MMAP_THRESHOLD_=131072 saves" in next(f.advice for f in default.findings if f.id == "load-leftovers")
    found = netfit.fit("zoo:resnet-50", budget=default.need.high - MIB, vary="MALLOC_MMAP_THRESHOLD_", **job)
    assert "MALLOC_MMAP_THRESHOLD_=131072 in its environment" in str(found)
    timeline = found.best.timeline
    assert timeline.phases[Phase.LOAD].held.process - timeline.baseline_bytes == pytest.approx(109 * MIB, rel=0.05)
