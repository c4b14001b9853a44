import csv
import io
import subprocess
import sys

import pytest
from rich.cells import cell_len

import netfit
from netfit.report.tables import layers_csv, sweep_csv
from netfit.report.terminal import layer_table
from netfit.report.text import paragraph, table

TRAIN = {"mode": "train", "batch": 64, "device": "rtx-3060"}


def widest(text):
    return max(map(cell_len, text.splitlines()))


def test_an_estimate_opens_with_the_answer_then_phases_then_findings():
    text = str(netfit.estimate("zoo:yolov3", **TRAIN))
    assert text.startswith("Does not fit: needs ")
    places = [text.index(word) for word in ("first run", "  activations", "\nWhy\n", "Assumed:", "Modelled:")]
    assert places == sorted(places)


def test_a_tight_verdict_warns_of_slow_drivers():
    budget = netfit.estimate("zoo:yolov3").peak_bytes
    text = " ".join(str(netfit.estimate("zoo:yolov3", budget=budget)).split())
    assert text.startswith("Tight: ")
    assert "some drivers slow down badly" in text


@pytest.mark.parametrize(
    "make",
    [
        lambda: netfit.estimate("zoo:yolov3", **TRAIN),
        lambda: layer_table(netfit.estimate("zoo:yolov3", optimizer="adam", **TRAIN)),
        lambda: netfit.compare([f"zoo:leela-{blocks}x256" for blocks in (2, 6, 10, 15, 20, 40)]),
        lambda: netfit.fit("zoo:yolov3-tiny", **TRAIN),
        lambda: netfit.sweep("zoo:yolov3-tiny", "input=320..416", **TRAIN),
    ],
)
def test_reports_keep_within_80_columns(make):
    assert 40 < widest(str(make())) <= 80


def test_names_cannot_drive_the_terminal(hostile):
    estimate = netfit.estimate(hostile, device="cpu")
    text = f"{estimate}\n{layer_table(estimate)}"
    assert "\x1b" not in text
    assert r"[bold]\x1b[2Jred" in text
    assert widest(layer_table(estimate)) <= 80


def test_names_are_not_formulas_in_csv(hostile):
    rows = list(csv.DictReader(io.StringIO(layers_csv(netfit.estimate(hostile, device="cpu")))))
    assert rows[2]["name"] == '\'=cmd|"/c calc"'
    assert (rows[1]["shape"], rows[1]["weights_bytes"]) == ("4x9000", str(4 * 8001 * 9000))


def test_a_sweep_as_csv_has_a_row_a_point():
    sweep = netfit.sweep("zoo:caffenet", "batch=1..3", budget="8GiB")
    rows = list(csv.DictReader(io.StringIO(sweep_csv(sweep))))
    assert [(row["batch"], row["need_bytes"], row["verdict"]) for row in rows] == [
        (str(point.value), str(point.need.likely), "fits") for point in sweep.points
    ]
    assert rows[0]["per_unit_bytes"] == str(sweep.line.per_unit_bytes)


def test_a_size_stays_with_its_unit_and_a_long_cell_gives_way():
    assert paragraph("x" * 75 + " 1.50 GiB").splitlines()[1] == "1.50 GiB"
    assert table([("a" * 100, 12345)], "<>") == "a" * 72 + "~  12345"


def test_a_result_shows_itself_however_its_class_was_imported():
    code = (
        "import sys; from netfit.analysis.estimate import estimate; result = estimate('zoo:yolov3-tiny'); "
        "assert 'netfit.report' not in sys.modules; "
        "assert str(result).startswith('Needs') and 'iframe' in result._repr_html_()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
