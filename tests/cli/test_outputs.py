"""No command loses a user's file or leaves one of its own behind."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import netfit
from netfit.cli import cli

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="links, signals and names that are not UTF-8")

STORED = Path(__file__).parents[1] / "stored"
CFG = "[net]\nbatch=64\nwidth=32\nheight=32\nchannels=3\n[convolutional]\nfilters=16\nsize=3\nactivation=linear\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    (folder / "m.cfg").write_text(CFG)
    (folder / "m.weights").write_bytes(np.array([0, 2, 0, 0, 0], "<i4").tobytes() + np.ones(448, "<f4").tobytes())
    netfit.export(folder / "m.cfg", folder / "m.onnx")
    onnx.save(onnx.load(folder / "m.onnx"), folder / "split.onnx", save_as_external_data=True, location="split.data")
    np.save(folder / "x.npy", np.ones((1, 3, 32, 32), np.float32))
    shutil.copy(STORED / "profile-1.json", folder / "card.json")
    shutil.copy(STORED / "measurement-1.json", folder / "run.json")
    (folder / "job.sh").write_text("touch ran")
    return folder


@pytest.fixture(autouse=True)
def _among_the_files(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    (tmp_path / "soft").symlink_to("m.weights")
    (tmp_path / "hard").hardlink_to(tmp_path / "m.weights")
    monkeypatch.chdir(tmp_path)


def run(line):
    return CliRunner().invoke(cli, shlex.split(line), catch_exceptions=False, prog_name="netfit")


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "export m.cfg --force -o m.weights",
        "export m.cfg --force -o soft",
        "export m.cfg --force -o hard",
        "export split.onnx --force -o split.data",
        "estimate m.cfg --force --html m.cfg",
        "estimate split.onnx --force --html split.data",
        "estimate m.cfg --device card.json --force --html card.json",
        "compare m.onnx m.cfg --force --html m.cfg",
        "fit m.cfg --budget 8g --force --html m.cfg",
        "fit m.cfg --device card.json --force --write card.json",
        "fit m.onnx --budget 8g --force --write m.onnx",
        "run m.cfg --force -o m.weights",
        "run m.onnx input=x.npy --force -o x.npy",
        "measure split.onnx --force -o split.data",
        "measure --from run.json --force --html run.json",
        "measure --force -o job.sh -- sh job.sh",
        "measure --force -o m.cfg -- sh job.sh --model=m.cfg",
    ],
)
def test_no_command_replaces_what_it_reads(line):
    before, result = contents(), run(line)
    assert (result.exit_code, "choose another name" in result.stderr) == (2, True), result.stderr
    assert contents() == before


def test_nor_does_the_api_s_export():
    with pytest.raises(netfit.FileError, match="holds its weights"):
        netfit.export("m.cfg", "m.weights", force=True)


def test_a_model_s_own_module_is_an_input_too(monkeypatch):
    Path("own_model.py").write_text("import torch\nmake = lambda: torch.nn.Linear(2, 2)\n")
    monkeypatch.syspath_prepend(Path.cwd())
    assert run("estimate own_model:make --input 2 --force --html own_model.py").exit_code == 2
    assert Path("own_model.py").read_text().startswith("import torch")


def test_fit_may_edit_the_model_s_own_text_and_any_command_its_earlier_output():
    assert run("fit m.cfg --device cpu --budget 1g --vary input --write m.cfg --force").exit_code == 0
    assert "width=32\n" not in Path("m.cfg").read_text()
    assert run("export m.cfg -o m.onnx --force").exit_code == 0


@pytest.mark.parametrize("output", ["/proc/run.json", "dangling"])
def test_an_output_that_cannot_be_made_is_refused_before_the_job(output):
    Path("dangling").symlink_to("missing/run.json")
    result = run(f"measure --force -o {output} -- sh job.sh")
    assert (result.exit_code, "cannot be written" in result.stderr, Path("ran").exists()) == (2, True, False)


@pytest.mark.parametrize(("before", "status", "made"), [("", 129, set()), ("signal(SIGHUP, SIG_IGN)", 0, {"o.html"})])
def test_a_hang_up_leaves_no_file_and_nohup_still_holds(before, status, made):
    program = f"import os; from signal import *\n{before}\nos.fsync = lambda _: raise_signal(SIGHUP)\n"
    there = set(os.listdir())
    words = [sys.executable, "-c", f"{program}import netfit.__main__", "estimate", "m.cfg", "--html", "o.html"]
    done = subprocess.run(words, capture_output=True)
    assert (done.returncode, set(os.listdir()) - there) == (status, made)


def test_names_that_are_not_utf_8_serve_like_any_other():
    name = os.fsdecode(b"caf\xe9")
    shutil.copy("m.cfg", f"{name}.cfg")
    shutil.copy("m.weights", f"{name}.weights")
    for line in (
        "export NAME.cfg -o NAME.onnx",
        "estimate NAME.onnx --html NAME.html",
        "fit NAME.cfg --budget 8g --write NAME.2.cfg --html NAME.2.html",
        "run NAME.cfg -o NAME.npz",
    ):
        result = run(line.replace("NAME", name))
        assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize("line", ["BAD", "--BAD", "zoo BAD", "zoo --BAD", "measure a BAD", "measure --seconds BAD"])
def test_a_usage_error_spells_out_control_characters(line):
    result = run(line.replace("BAD", "'\x1b]0;title\x07\r'"))
    assert (result.exit_code, set(result.stderr) & set("\x1b\x07\r")) == (2, set())
