import pytest

import netfit
from netfit.units import MIB
from tests.caffe import nets

FILES = {
    "alexnet": "alexnet",
    "caffenet": "caffenet",
    "squeezenet-1.0": "squeezenet_v1.0",
    "squeezenet-1.1": "squeezenet_v1.1",
}


@pytest.mark.parametrize(
    ("name", "settings", "measured"),
    [
        ("alexnet", {}, [243882060, 342383896]),
        ("caffenet", {}, [243882060, 313281816]),
        ("squeezenet-1.0", {}, [5193800, 370599732]),
        ("squeezenet-1.1", {"batch": 1, "input": (480, 640)}, [5875728, 181279328]),
        ("alexnet", {"mode": "train", "batch": 64}, [244138712, 1628937480]),
        ("caffenet", {"mode": "train", "batch": 32, "optimizer": "adam"}, [244010328, 1537112776]),
        ("squeezenet-1.0", {"mode": "train", "batch": 8}, [5225804, 598722012]),
        ("squeezenet-1.1", {"mode": "train"}, [5229336, 1372874576]),
    ],
)
def test_gives_what_caffe_allocated_for_the_real_file(name, settings, measured):
    estimate = netfit.estimate(f"zoo:{name}", runtime="caffe", device="cpu", options={"prefetch": 0}, **settings)
    assert nets.requested(estimate) == measured
    assert not estimate.job.model.warnings
    assert not estimate.replay.warnings


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("mode", "variant"), [("infer", "deploy"), ("train", "train_val")])
def test_equals_the_real_file_on_a_gpu(truth, name, mode, variant):
    ours = netfit.estimate(f"zoo:{name}", runtime="caffe", mode=mode).to_dict()
    real = netfit.estimate(truth / f"caffe/models/{FILES[name]}_{variant}.prototxt", mode=mode).to_dict()
    for key in ("phases", "range_bytes", "host", "runtime_figures"):
        assert ours[key] == real[key]


def test_squeezenet_needs_more_than_caffenet_because_of_activations():
    names = ("squeezenet-1.0", "caffenet", "squeezenet-1.1")
    first, caffenet, revised = (netfit.estimate(f"zoo:{name}", device="cuda", batch=10).to_dict() for name in names)

    def growth(answer):
        return answer["phases"]["first_run"]["peak"]["process"] - answer["phases"]["load"]["held"]["process"]

    assert growth(first) == pytest.approx(314 * MIB, rel=0.1)  # nvidia-smi on a Titan X
    assert growth(caffenet) == pytest.approx(281 * MIB, rel=0.1)
    assert first["peak_bytes"] > caffenet["peak_bytes"] > revised["peak_bytes"]
    assert 45 < caffenet["model"]["parameters"] / first["model"]["parameters"] < 55
    assert "activations-outweigh-weights" in [finding["id"] for finding in first["findings"]]
    assert "activations-outweigh-weights" not in [finding["id"] for finding in caffenet["findings"]]
