import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import netfit
from netfit import measure
from netfit.cli import cli
from netfit.measure.result import Ending
from netfit.report.measurement import measurement_text
from netfit.report.measurement_page import measurement_page

STORED = Path(__file__).parents[1] / "stored" / "measurement-1.json"
SCHEMA = json.loads((resources.files("netfit") / "schemas" / "measurement.json").read_text())


def netfit_measure(*words):
    return CliRunner().invoke(cli, ["measure", *map(str, words)], catch_exceptions=False)


def flat(text):
    return " ".join(text.split())


def test_the_commands_status_is_passed_on_and_its_result_loads_again(tmp_path):
    saved = tmp_path / "run.json"
    result = netfit_measure("--json", "-o", saved, "--", sys.executable, "-c", "import sys; sys.exit(7)", "--json")
    printed = json.loads(result.stdout)
    jsonschema.validate(printed, SCHEMA)
    assert (result.exit_code, printed["ending"]["exit_status"]) == (7, 7)
    assert measure.load(saved).to_dict() == printed
    shown = netfit_measure("--from", saved)
    assert (shown.exit_code, "status 7" in flat(shown.stdout)) == (0, True)


@pytest.mark.parametrize(
    ("flags", "ends", "verdict", "status", "opening"),
    [
        ("--budget 200MiB", 0, "fits", 0, "Fits in 200 MiB"),
        ("--budget 50MiB", 0, "does not fit", 1, "Does not fit in 50"),
        ("--budget 50MiB", 7, "does not fit", 1, "Does not fit in 50"),
        ("--budget 200MiB", 7, "unknown", 7, "Cannot tell"),
        ("--budget 200MiB --device cuda", 0, "unknown", 1, "Cannot tell"),
    ],
)
def test_a_command_gets_a_verdict(tmp_path, flags, ends, verdict, status, opening):
    script, saved = f"import time; kept = b'x' * (60 << 20); time.sleep(0.1); exit({ends})", tmp_path / "run.json"
    result = netfit_measure(*flags.split(), "-o", saved, "--", sys.executable, "-c", script)
    jsonschema.validate(json.loads(saved.read_text()), SCHEMA)
    assert (measure.load(saved).verdict, result.exit_code, result.stdout[: len(opening)]) == (verdict, status, opening)


@pytest.mark.parametrize("subject", [f"--pid {os.getpid()} --seconds 0", f"--from {STORED}"], ids=["pid", "saved"])
def test_a_process_and_a_saved_measurement_get_one_too(subject):
    assert [netfit_measure(*subject.split(), "--budget", size).exit_code for size in ("1MiB", "1TiB")] == [1, 0]


def test_a_model_past_its_budget_exits_1():
    result = netfit_measure("zoo:leela-1x8", "--budget", "30MiB")
    assert (result.exit_code, result.stdout.startswith("Does not fit in 30")) == (1, True)


def test_a_file_in_the_way_is_refused_before_the_command_runs(tmp_path):
    (tmp_path / "run.json").write_text("mine")
    script = f"open({str(tmp_path / 'ran')!r}, 'w')"
    result = netfit_measure("-o", tmp_path / "run.json", "--", sys.executable, "-c", script)
    assert (result.exit_code, [path.name for path in tmp_path.iterdir()]) == (2, ["run.json"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "takes one of"),
        ("zoo:alexnet -- true", "takes one of"),
        ("python train.py", "goes after `--`"),
        ("-- ./no-such-program", "cannot be started"),
        ("--pid goats", "not a whole number"),
        ("--batch 4 -- true", "--batch is for measuring a MODEL"),
        ("--seconds 4 zoo:alexnet", "--seconds is for --pid"),
        ("--budget goats -- ./no-such-program", "is not a size"),
        ("--budget 1g --device rtx-3060 -- true", "give cpu or cuda"),
        ("--from no-such.json", "cannot be read"),
        ("zoo:yolov3 --runtime darknet", "netfit measure -- COMMAND"),
        ("zoo:yolov3 --mode train", "inference only"),
        ("zoo:yolov3 --runs 2", "between 6"),
    ],
)
def test_bad_usage_is_refused(words, message):
    result = netfit_measure(*words.split())
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (["train.py", "-v"], "python train.py -v"),
        (["DEBUG=1", "python"], "env DEBUG=1 python"),
        (["python train.py"], "sh -c 'python train.py'"),
    ],
)
def test_a_command_written_for_a_shell_is_shown_as_it_should_be(tmp_path, monkeypatch, command, advice):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    assert netfit_measure("--", *command).stderr.strip().endswith(advice)


def test_a_process_that_cannot_be_measured_is_not_announced():
    assert netfit_measure("--pid", "goats").stderr.startswith("netfit: pid:")


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals")
def test_a_hang_up_goes_on_to_the_command_and_the_result_is_saved(tmp_path):
    script = "import os, signal, time; time.sleep(0.2); os.kill(os.getppid(), signal.SIGHUP); time.sleep(9)"
    words = ["-m", "netfit", "measure", "-o", tmp_path / "run.json", "--", sys.executable, "-c", script]
    assert subprocess.run([sys.executable, *words], capture_output=True, check=False).returncode == 129
    assert measure.load(tmp_path / "run.json").ending.signal == "SIGHUP"


def test_a_child_that_is_left_running_is_named(tmp_path):
    script = (
        "import subprocess, sys, time; "
        "print(subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(2)']).pid); time.sleep(0.5)"
    )
    with (tmp_path / "pid").open("w") as file:
        notes = measure.run([sys.executable, "-c", script], stdout=file, seconds=0).notes
    assert f"It left process {(tmp_path / 'pid').read_text().strip()} running" in " ".join(notes)


def test_the_stored_example_opens_and_is_shown_within_80_columns():
    document = json.loads(STORED.read_text())
    jsonschema.validate(document, SCHEMA)
    assert measure.load(STORED).to_dict() == document
    lines = netfit_measure("--from", STORED).stdout.splitlines()
    assert max(map(len, lines)) <= 80
    for label in ("load", "run 1", "run 2", "steady"):
        assert any(line.strip().startswith(label) and line.count("MiB") == 4 for line in lines)
    assert "one-off jump" in flat(" ".join(lines))


def test_json_saved_by_a_windows_shell_loads(tmp_path):
    (tmp_path / "run.json").write_text(STORED.read_text(), "utf-16", newline="\r\n")
    assert measure.load(tmp_path / "run.json") == measure.load(STORED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a measurement"),
        ("[" * 100_000, "not a measurement"),
        ('{"schema": 2}', "upgrade netfit"),
        (json.dumps(json.loads(STORED.read_text()) | {"seconds": float("nan")}), "seconds must be a number"),
    ],
    ids=["empty", "nested", "later", "nan"],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(netfit.NetfitError, match=message):
        measure.load(tmp_path / "run.json")


@given(st.data())
def test_a_damaged_file_is_shown_or_refused(tmp_path, data):
    document = json.loads(STORED.read_text())
    holder = document
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (holder[key] and isinstance(holder[key], dict | list) and data.draw(st.booleans())):
            break
        holder = holder[key]
    holder[key] = data.draw(st.sampled_from([None, 0, -1, 1.5, 10**400, True, "x", [], {}]))
    (tmp_path / "run.json").write_text(json.dumps(document))
    result = netfit_measure("--from", tmp_path / "run.json", "--html", tmp_path / "run.html", "--force")
    assert result.exit_code in (0, 2)


@pytest.mark.parametrize(
    ("out_of_memory", "words"),
    [(True, "Killed by the kernel for lack of memory"), (False, "not by the kernel"), (None, "may have been")],
)
def test_a_kill_is_said_first(out_of_memory, words):
    killed = replace(measure.load(STORED), ending=Ending(137, "SIGKILL", out_of_memory))
    assert words in flat(str(measurement_text(killed)))[:200]


def test_a_model_s_run_that_was_cut_off_is_not_judged():
    text = flat(str(measurement_text(replace(measure.load(STORED), ending=Ending(143, "SIGTERM", False)))))
    assert ("Ended by SIGTERM" in text, "leak" in text, "netfit predicts" in text) == (True, False, False)


def test_users_names_stay_text():
    stored, name = measure.load(STORED), "<script>alert(1)</script>\x1b[2J[red]"
    named = replace(
        stored, subject=name, notes=(name,), phases=(replace(stored.phases[0], name=name),), prediction=None
    )
    assert "<script>alert" not in measurement_page(named)
    assert "\x1b[2J" not in str(measurement_text(named))
