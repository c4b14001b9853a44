import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import netfit
from netfit import FileError, NetfitError, SettingError
from netfit.devices import CPU, CUDA, OPENCL, cards
from netfit.devices.catalogue import driver_reserve
from netfit.devices.lookup import find_device
from netfit.units import GIB, MIB
from tests.devices.stand_ins import mock_no_driver, mock_nvml, nvml_card


def test_the_catalogue_is_sorted_and_each_card_is_found_by_its_name():
    assert [card.memory for card in cards()] == sorted(card.memory for card in cards())
    for card in cards():
        assert find_device(card.name) is card


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("RTX 3060", "rtx-3060"),
        (" rtx3060 ", "rtx-3060"),
        ("3060", "rtx-3060"),
        ("NVIDIA GeForce RTX 3060", "rtx-3060"),
        ("rtx_3060_12GB", "rtx-3060"),
        ("RTX 3060 8 GB", "rtx-3060-8gb"),
        ("RTX 3060 Ti", "rtx-3060-ti"),
        ("NVIDIA GeForce RTX 3060 Laptop GPU", "rtx-3060-laptop"),
        ("GTX 1050 Ti mobile", "gtx-1050-ti-laptop"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("GeForce GTX TITAN X", "titan-x"),
        ("A10G", "a10g"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("H100 SXM5", "h100"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000"),
        ("NVIDIA GB10", "gb10"),
        ("Orin 64GB", "jetson-agx-orin-64gb"),
        ("Jetson Orin Nano", "jetson-orin-nano-8gb"),
        ("NVIDIA RTX 4000 SFF Ada Generation", "rtx-4000-ada"),
        ("NVIDIA RTX 5000 Ada Generation Laptop GPU", "rtx-5000-ada-laptop"),
        ("NVIDIA RTX A2000 12GB", "rtx-a2000-12gb"),
        ("GeForce GTX 750 Ti", "gtx-750-ti"),
        ("NVIDIA GeForce RTX 3050 6GB Laptop GPU", "rtx-3050-laptop-6gb"),
        ("GeForce GTX 1660 Ti with Max-Q Design", "gtx-1660-ti-laptop"),
    ],
)
def test_a_card_is_found_as_people_and_drivers_write_it(written, name):
    assert find_device(written).name == name


def test_the_general_devices():
    assert [find_device(name) for name in ("CPU", "cuda", "GPU", "OpenCL")] == [CPU, CUDA, CUDA, OPENCL]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("Tesla V100", r"use v100-16gb \(15.8 GiB\) or v100-32gb"),
        ("NVIDIA GeForce RTX 3080 Laptop GPU", "rtx-3080-laptop-8gb .* or rtx-3080-laptop-16gb"),
        ("RTX 4060 Ti", "rtx-4060-ti .* or rtx-4060-ti-16gb"),
        ("Orin", "several sizes"),
        *((name, "is AMD's.* not modelled") for name in ("RX 7900 XTX", "rx5700xt", "7800 XT", "MI300X")),
        *((name, "is Apple's.* not modelled") for name in ("Apple M2 Max", "m3-pro", "mps")),
        ("Intel Arc A770", "is not NVIDIA's"),
        ("GeForce RTX 3080 Tii", "Did you mean rtx-3080-ti?"),
        ("RTX 3060 24GB", "is not known"),
        ("GTX TITAN", "is not known"),
        ("cuda:0", "local:N"),
        ("", "is not known"),
        (0, "not a name or a path"),
    ],
)
def test_a_name_is_never_guessed(written, said):
    with pytest.raises(SettingError, match=said):
        find_device(written)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    with pytest.raises(FileError, match=r"gone\.json: does not exist"):
        find_device(str(tmp_path / "gone.json"))
    with pytest.raises(FileError, match="not a regular file"):
        find_device(tmp_path)


def test_a_name_wins_over_a_file_called_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t4").write_text("notes")
    assert find_device("t4").description == "Tesla T4"


@given(st.text().map("no such {}".format))
def test_any_other_text_is_refused_clearly(text):
    with pytest.raises(NetfitError):
        find_device(text)


def rows():
    with (Path(netfit.__file__).parent / "devices" / "cards.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("name", "logged"),
    [("rtx-5090", 32094), ("rtx-5080", 15840), ("rtx-4070-ti-super", 15934), ("l4", 22563), ("a100-40gb", 40326)],
)
def test_a_size_is_no_more_than_cuda_reported(name, logged):
    card = find_device(name)
    assert 0.995 * logged <= card.memory / MIB <= logged
    assert not card.memory_is_derived


def test_a_total_loses_the_drivers_share_and_is_marked():
    derived, twin = find_device("rtx-3080-12gb"), find_device("rtx-3060")
    assert derived.memory_is_derived
    assert 0.99 * twin.memory < derived.memory <= twin.memory


def test_the_drivers_share_is_never_less_than_a_desktop_card_has_shown():
    shown = [row for row in rows() if row["basis"] == "usable" and row["name"].startswith(("gtx", "rtx", "titan"))]
    assert len(shown) > 30
    for row in shown:
        card, total = find_device(row["name"]), int(row["gb"]) * GIB
        assert total - driver_reserve(total, card.compute_capability) <= card.memory, card.name


def test_every_card_cites_its_figures_and_is_found_by_its_description():
    for row in rows():
        assert row["specification"].startswith("https://")
        assert row["basis"] != "usable" or any(each in row["source"] for each in ("https://", row["mib"], "GiB"))
        assert find_device(row["description"].replace("(Pascal)", "Pascal").partition(" (")[0]).name == row["name"]


def test_the_h100_pcie_has_fewer_multiprocessors():
    assert [find_device(name).multiprocessors for name in ("H100 PCIe", "H100")] == [114, 132]


@pytest.mark.parametrize(
    ("device", "said"),
    [("RTX 3060", "for its other size, use rtx-3060-8gb"), ("gb10", "also the host's"), ("rtx-3060", ""), ("T4", "")],
)
def test_an_answer_warns_of_what_the_card_is_taken_to_be(device, said):
    warnings = netfit.estimate("zoo:yolov3-tiny", device=device).warnings
    assert [said in each for each in warnings] == [True] * bool(said)


def test_every_card_in_the_measurements_is_known(truth_rows):
    files = ("gpu-pytorch", "gpu-pytorch-fits", "gpu-darknet")
    names = {row["gpu"] for file in files for row in truth_rows(f"cuda/{file}.jsonl")} - {None, "Tesla V100"}
    assert len(names) > 15
    assert all(find_device(name).memory for name in names)


@pytest.mark.parametrize("old_driver", [False, True])
def test_local_has_the_usable_size_and_what_is_in_use_now(monkeypatch, old_driver):
    driver = mock_nvml(monkeypatch, nvml_card(), old_driver=old_driver)
    card = find_device("local")
    assert (card.name, card.memory, card.in_use) == ("local", 12 * GIB - 250 * MIB, 700 * MIB)
    assert (card.compute_capability, card.multiprocessors) == ((8, 6), 28)
    assert driver.sessions == 0


@pytest.mark.parametrize(("name", "visible"), [("local:1", "0"), ("local", "1,0"), ("local", "GPU-bb")])
def test_local_picks_among_several_cards(monkeypatch, name, visible):
    mock_nvml(monkeypatch, nvml_card(), nvml_card("Unreleased card", uuid="GPU-bb22"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    card = find_device(name)
    assert (card.description, card.multiprocessors) == ("Unreleased card", None)


def test_local_says_why_there_is_no_card(monkeypatch):
    driver = mock_nvml(monkeypatch, nvml_card())
    with pytest.raises(SettingError, match="no such card; use local:0"):
        find_device("local:3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SettingError, match="CUDA_VISIBLE_DEVICES"):
        find_device("local")
    assert driver.sessions == 0
    mock_nvml(monkeypatch)
    with pytest.raises(SettingError, match="found no card"):
        find_device("local")
    mock_no_driver(monkeypatch)
    with pytest.raises(SettingError, match=r"no NVIDIA driver.*netfit devices"):
        find_device("local")
