"""Commands, failures and `fit`."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
from click.testing import CliRunner

import netfit
from netfit.cli import cli

SIZED = """import sys, torch
if int(sys.argv[1]) > {most}:
    raise ValueError("too many for the dataset")
torch.ones(int(sys.argv[1]), 25 << 20, device="cuda")
"""


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python -u a.py --lr 1", ("file", "a.py", ("--lr", "1"), {}, None)),
        ("env A=1 B=2 python3 -W ignore -m pkg.a x", ("module", "pkg.a", ("x",), {"A": "1", "B": "2"}, None)),
        ("a.py 3", ("file", "a.py", ("3",), {}, None)),
        ("torchrun --standalone --nproc-per-node=4 --nnodes 2 a.py", ("file", "a.py", (), {}, 8)),
        ("python -m torch.distributed.run --nproc_per_node 2 a.py", ("file", "a.py", (), {}, 2)),
        ("accelerate launch --mixed_precision no a.py", ("file", "a.py", (), {"ACCELERATE_MIXED_PRECISION": "no"}, 1)),
    ],
)
def test_what_a_command_comes_to(tmp_path, command, expected):
    (tmp_path / "a.py").touch()
    assert netfit.Script(command, cwd=tmp_path).launch({})[1:] == expected


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("bash run.sh", {}, "cannot look inside bash"),
        ("deepspeed a.py", {}, "DeepSpeed"),
        ("python b.py", {}, "there is no b.py"),
        ("python", {}, "names no program"),
        ("python a.py {size}", {}, "--set size=N"),
        ("python a.py", {"batch": 4}, "the script decides"),
        ("python a.py", {"options": {"size": 4}}, "no option 'size'"),
        ("python 'a.py", {}, "No closing quotation"),
    ],
)
def test_a_command_that_cannot_be_run_is_refused(tmp_path, command, settings, message):
    (tmp_path / "a.py").touch()
    with pytest.raises(netfit.SettingError, match=message):
        netfit.estimate(netfit.Script(command, cwd=tmp_path), **settings)


def test_a_failure_gives_its_line_and_a_lower_bound(script):
    answer = script('a = torch.ones(1 << 28, device="cuda")\nopen("no-such-data")')
    assert (answer.verdict, answer.need.low > 0.9 * (1 << 30)) == ("unknown", True)
    (sentence,) = answer.replay.unknown
    assert all(part in sentence for part in ("FileNotFoundError", f"{script.name}:5", "netfit is unlikely"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(:", r"SyntaxError.*:4\. netfit is unlikely"),
        ("import argparse; argparse.ArgumentParser().error('no --data')", "exit code 2.*no --data"),
        ("torch.ones(1).to('cuda:1')", "one card.*likely cause is netfit"),
        ("import os; os.abort()", "crashed with SIGABRT"),
    ],
)
def test_a_failure_before_anything_was_seen_is_a_refusal(script, source, message):
    with pytest.raises(netfit.NetfitError, match=message):
        script(source)


def test_a_script_that_never_uses_the_card_does_not_fit_by_default(script):
    assert script("nn.Linear(9, 9)(torch.ones(9))").verdict == "unknown"


def test_the_time_limit(script):
    answer = script('a = torch.ones(9, device="cuda")\nwhile True: pass', options={"seconds": 0.5})
    assert f"after 0.5 s at {script.name}:5" in answer.replay.failure


def test_fit_prints_the_command_and_never_calls_a_failure_a_limit(tmp_path):
    (tmp_path / "a.py").write_text(SIZED.format(most=40))
    model = netfit.sources.load_model(netfit.Script("python a.py {rows}", cwd=tmp_path))
    answer = netfit.fit(model, vary="rows=1..256", device="t4", budget="3GiB")
    assert answer.choice.instructions == [f"python a.py {answer.most}"]
    assert answer.best.need.high <= 3 << 30 < answer.next_step.estimate.need.high
    capped = netfit.fit(model, vary="rows=1..256", device="t4")
    assert (capped.most, capped.exhaustive) == (40, False)
    assert "too many for the dataset" in str(capped)


def test_the_command_line(tmp_path):
    (tmp_path / "a.py").write_text(SIZED.format(most=999))
    words = ["estimate", "--device", "t4", "--json", "--batch", "200", "--", "python", f"{tmp_path}/a.py", "{batch}"]
    result = CliRunner().invoke(cli, words)
    assert (result.exit_code, json.loads(result.stdout)["lines"][0]["bytes"]) == (1, 20_000 << 20)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind(number):
    code = "import subprocess; subprocess.run(['sleep', '60'])"
    command = [sys.executable, "-m", "netfit", "estimate", "--", "python", "-c", code]
    own = psutil.Popen(command, stderr=subprocess.DEVNULL)
    while "sleep" not in [each.name() for each in own.children(recursive=True)]:
        assert own.poll() is None
        time.sleep(0.1)
    family = own.children(recursive=True)
    own.send_signal(number)
    own.wait()
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline and (left := list(filter(is_alive, family))):
        time.sleep(0.1)
    assert left == []


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
