"""Against what the real Caffe 1.0 allocated."""

import pytest

import netfit
from netfit.formats.caffe import forks
from netfit.formats.caffe.shapes import RULES
from netfit.formats.caffe.sources import SOURCE_KINDS
from tests.caffe import nets

MEASURED = nets.measured()


@pytest.mark.parametrize("name", nets.NETS)
def test_every_layer_type_to_the_byte(name):
    model = nets.read(nets.NETS[name])
    assert nets.requested(netfit.estimate(model, device="cpu")) == MEASURED[f"{name}: infer"]
    trained = netfit.estimate(model, device="cpu", mode="train", optimizer="none")
    assert nets.requested(trained) == MEASURED[f"{name}: train"]


@pytest.mark.parametrize("name", nets.SOLVERS)
def test_every_solver_to_the_byte(name):
    estimate = netfit.estimate(nets.read(nets.SOLVERS[name]), device="cpu", mode=None)
    assert nets.requested(estimate) == MEASURED[f"{name}: solver"]


def test_the_measured_nets_use_every_type_that_needs_no_files():
    used = {layer.kind for text in nets.NETS.values() for layer in nets.read(text).network.net.layers}
    later_than_1_0, inside_lstm = {"Clip", "Swish"}, {"LSTMUnit"}
    with_files = {"Data", "ImageData", "WindowData", "MemoryData", "HDF5Data", "HDF5Output"}
    assert {*RULES, *SOURCE_KINDS} - forks.KINDS - used == later_than_1_0 | inside_lstm | with_files


def test_published_nets_to_the_byte(truth, truth_rows):
    for row in truth_rows("caffe/memory.jsonl"):
        estimate = netfit.estimate(
            truth / "caffe/models" / row["model"],
            device="cpu",
            mode=row["mode"],
            input=row["input_shapes"],
            optimizer=row["optimizer"] or "none" if row["mode"] == "train" else None,
            options={"prefetch": 0},
        )
        assert nets.requested(estimate) == [row["load_bytes"], row["peak_bytes"]], row


def test_published_nets_have_the_logged_blobs(truth, truth_rows):
    rows = {
        (row["model"], row["mode"], row["batch"], str(row["input"])): row for row in truth_rows("caffe/memory.jsonl")
    }
    for log in truth_rows("caffe/layers.jsonl"):
        sizes = rows[log["model"], log["mode"], log["batch"], str(log["input"])]["input_shapes"]
        path = truth / "caffe/models" / log["model"]
        answer = netfit.estimate(path, device="cpu", mode=log["mode"], input=sizes).to_dict()
        assert answer["model"]["parameters"] == log["parameters"]
        assert answer["runtime_figures"]["memory_required_for_data"] == log["memory_required_for_data"]
        assert all(layer["shape"] in log["blobs"].values() for layer in answer["layers"])
