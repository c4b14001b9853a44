import itertools
import mmap
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading

import pytest

import netfit
from netfit import measure
from netfit.measure import marks, recorder
from netfit.units import MIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's high-water marks")


def python(script):
    prelude = "import os, sys, time; from netfit.measure import phase; take = lambda n: b'x' * (n << 20)\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(script)]


def take(mebibytes):
    """Fresh pages, whatever this process's heap has to spare."""
    pages = mmap.mmap(-1, mebibytes * MIB)
    pages[:: mmap.PAGESIZE] = b"x" * (len(pages) // mmap.PAGESIZE)
    return pages


def about(mebibytes):
    return pytest.approx(mebibytes * MIB, abs=4 * MIB)


@pytest.fixture
def no_samples(monkeypatch):
    monkeypatch.setattr(recorder, "_INTERVAL_SECONDS", 600)


def test_each_phase_has_its_own_peak_with_no_sample_in_it(no_samples):
    script = """
        with phase("idle"): pass
        with phase("outer"):
            with phase("high"): take(90)
            with phase("low"): take(40)
        with phase("kept"): kept = take(20)
    """
    idle, *phases = measure.run(python(script)).phases
    base = idle.host.held_bytes
    assert [(each.name, each.host.peak_bytes - base, each.host.held_bytes - base) for each in phases] == [
        ("outer", about(90), about(0)),
        ("high", about(90), about(0)),
        ("low", about(40), about(0)),
        ("kept", about(20), about(20)),
    ]


def test_a_spike_just_before_the_end_counts_and_netfits_own_size_does_not(no_samples):
    script = f"""
        from netfit.measure import recorder, run
        recorder._INTERVAL_SECONDS = 600
        kept = take(60)
        print(run({python("take(150)")!r}).host.peak_bytes, run(["sleep", "0.05"]).host.peak_bytes)
    """
    spike, small = map(int, subprocess.check_output(python(script)).split())
    assert 150 * MIB < spike < 190 * MIB
    assert small < 10 * MIB


def test_children_count_and_the_pages_they_share_count_once():
    script = """
        with phase("idle"): pass
        shared = take(100)
        if os.fork() == 0:
            with phase("worker"): own = take(50)
            os._exit(0)
        os.wait()
    """
    measured = measure.run(python(script))
    idle, worker = measured.phases
    assert measured.processes == 2
    assert worker.host.held_bytes - idle.host.held_bytes == pytest.approx(150 * MIB, abs=15 * MIB)


@pytest.mark.parametrize(("keep", "kind"), [("kept.append(take(4))", "leak"), ("kept = kept or take(40)", "jump")])
def test_repeats_tell_a_leak_from_a_jump(keep, kind):
    growth = measure.run(python(f"kept = []\nfor _ in range(10):\n with phase('step'): {keep}")).host_growth
    assert (growth.kind, growth.phase, growth.bytes) == (kind, "step", about(40))
    assert (growth.bytes_each, growth.settled_at) == (
        (pytest.approx(4 * MIB, rel=0.1), 0) if kind == "leak" else (0, 1)
    )


@pytest.mark.parametrize(
    ("kills", "out_of_memory"),
    [(itertools.count(), True), (itertools.repeat(3), False), (itertools.repeat(None), None)],
)
def test_a_kill_is_the_kernels_only_if_its_count_rose(monkeypatch, kills, out_of_memory):
    monkeypatch.setattr(recorder, "oom_kill_count", lambda: next(kills))
    measured = measure.run(python("with phase('doomed'): os.kill(os.getpid(), 9)"))
    assert vars(measured.ending) == {"exit_status": 137, "signal": "SIGKILL", "out_of_memory": out_of_memory}
    assert [phase.name for phase in measured.phases] == ["doomed"]


def test_a_running_process_is_measured_from_now_and_left_alone():
    script = "take(120); kept = take(40); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(python(script), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        measured = measure.attach(child.pid, seconds=0.05)
        assert child.poll() is None
    assert 40 * MIB < measured.host.peak_bytes < 80 * MIB
    assert any("already peaked" in note for note in measured.notes)
    assert measured.ending.exit_status is None
    with pytest.raises(netfit.NetfitError, match="no program is running"):
        measure.attach(child.pid)


def test_a_block_of_this_program_is_measured_even_if_it_raises(no_samples):
    take(100)

    def work():
        with measure.record() as inner, measure.phase("work"):
            take(30)
        recordings.append(inner)
        raise KeyError

    recordings = []
    with pytest.raises(KeyError), measure.record() as outer:
        work()
    for recording in (outer, *recordings):
        measured = recording.measurement
        assert measured.host.peak_bytes - measured.samples[0].host.held_bytes == about(30)
        assert [phase.name for phase in measured.phases] == ["work"]


def test_marks_are_harmless_once_the_recorder_has_gone(monkeypatch, tmp_path):
    monkeypatch.setenv(marks.ADDRESS, str(tmp_path / "gone"))
    with measure.phase("alone"):
        ran = True
    assert ran


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_reaches_the_command_which_is_still_reported(number):
    command = [sys.executable, "-m", "netfit", "measure", "--", "sh", "-c", "sleep 0.3; echo; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        process.stdout.readline()
        os.kill(process.pid, number)
        assert number.name in process.stdout.read()
    assert process.returncode == 128 + number


WORKER = 'import time; kept = b"x" * (100 << 20); time.sleep(0.4)'


@pytest.mark.parametrize("launcher", ['"$@" &', '(setsid env -i "$@" &); sleep 1', '(sleep 0.2; "$@"; true) &'])
def test_a_worker_whose_parent_has_exited_is_counted(launcher):
    script = f"""
        from netfit.measure import run
        print(run({["sh", "-c", launcher, "sh", sys.executable, "-c", WORKER]!r}).host.peak_bytes)
    """
    assert 100 * MIB < int(subprocess.check_output(python(script))) < 130 * MIB


def test_a_child_of_another_thread_is_not_taken_for_an_orphan():
    starter = threading.Timer(0.1, subprocess.run, [[sys.executable, "-c", WORKER.replace("100", "200")]])
    starter.start()
    measured = measure.run(["sh", "-c", '"$@" &', "sh", sys.executable, "-c", WORKER])
    starter.join()
    assert 100 * MIB < measured.host.peak_bytes < 130 * MIB


@pytest.mark.parametrize("reaped", [False, True])
@pytest.mark.parametrize(("end", "killed"), [("exit 0", False), ("kill -9 $$", True)])
def test_a_running_process_is_not_blamed_for_another_s_kill(monkeypatch, end, killed, reaped):
    monkeypatch.setattr(recorder, "oom_kill_count", itertools.count().__next__)
    with subprocess.Popen(["sh", "-c", f"sleep 0.3; {end}"]) as child:
        if reaped:
            threading.Thread(target=child.wait).start()
        ending = measure.attach(child.pid).ending
    old_kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 15)
    assert ending.out_of_memory is killed or (reaped and old_kernel and ending.out_of_memory is None)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_signal_ends_the_watch_on_a_process_and_keeps_the_samples(monkeypatch, number):
    real = recorder.Recorder.sample
    monkeypatch.setattr(recorder.Recorder, "sample", lambda self: (real(self), signal.raise_signal(number)))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert measure.attach(child.pid).samples
        assert child.poll() is None
