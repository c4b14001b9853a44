"""A script reads back what it wrote, and the user's files stay as they were."""

import subprocess
import sys

import pytest
import torch


def snapshot(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mode) for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "runs/old").mkdir(parents=True)
    (tmp_path / "runs/old/log.txt").write_text("a week")
    (tmp_path / "link").symlink_to(tmp_path / "runs")
    torch.save({"weight": torch.ones(300, 300), "epoch": torch.tensor(7)}, tmp_path / "best.pt")
    before = snapshot(tmp_path)
    yield tmp_path
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "source",
    [
        "Path('runs/old/log.txt').write_text('new'); assert open('link/old/log.txt').read() == 'new'",
        "print('!', file=open('link/old/log.txt', 'a'), flush=True); assert log.read_text() == 'a week!\\n'",
        "log.unlink(); assert not log.exists() and os.listdir('runs/old') == []",
        "shutil.rmtree('runs'); assert not log.exists(); os.makedirs('runs/old'); assert os.listdir('runs/old') == []",
        "os.rename('runs', 'moved'); assert Path('moved/old/log.txt').read_text() == 'a week' and not log.exists()",
        "shutil.copytree('runs', 'copy'); shutil.move('copy/old/log.txt', 'b'); assert os.stat('b').st_size == 6",
        "Path('runs/new').mkdir(); assert sorted(p.name for p in Path('runs').glob('*')) == ['new', 'old']",
        "os.link(log, 'hard'); Path('hard').write_text('x'); os.chmod(log, 0o400); os.truncate('best.pt', 0)",
        "os.symlink('runs/old/log.txt', 'soft'); Path('soft').write_text('x'); assert log.read_text() == 'x'",
        "os.mkdir('out'); os.chdir('out'); open('a', 'w').close(); assert os.listdir() == ['a']",
        "file = tempfile.NamedTemporaryFile(dir='.', delete=False); file.close(); os.replace(file.name, 'best.pt')",
        "import numpy; numpy.save('best', [1, 2]); assert numpy.load('best.npy').sum() == 3",
        "import sqlite3; sqlite3.connect('runs/a.db').execute('create table a (b)'); assert os.stat('runs/a.db')[6]",
        "os.write(os.open(log, os.O_RDWR), b'A'); assert log.read_text() == 'A week'",
    ],
)
def test_changes_stay_in_the_overlay(script, folder, source):
    opening = f"import os, shutil, tempfile\nfrom pathlib import Path\nos.chdir({str(folder)!r})\n"
    script.passes(f"{opening}log = Path('runs/old/log.txt').absolute()\n{source}")


def test_a_checkpoint_is_loaded_saved_over_and_loaded_again(script, folder):
    answer = script.passes(f"""
        path = {str(folder / "best.pt")!r}
        state = torch.load(path, map_location="cuda")
        assert state["epoch"].item() == 7 and state["weight"].is_cuda and not torch.load(path)["weight"].is_cuda
        model = nn.Linear(500, 500).cuda()
        torch.save(model.state_dict(), path)
        model.load_state_dict(torch.load(path))
    """)
    assert [buffer.size for buffer in answer.timeline.buffers].count(500 * 500 * 4) == 2


def test_safetensors_are_saved_and_loaded_as_shapes(script, folder):
    pytest.importorskip("safetensors")
    script.passes(f"""
        from safetensors.torch import load_file, save_file
        save_file({{"weight": torch.ones(3000, 3000, device="cuda")}}, path := {str(folder / "best.pt")!r})
        weight = load_file(path, device="cuda")["weight"]
        assert weight.is_cuda and weight.shape == (3000, 3000)
    """)


def test_one_run_does_not_see_anothers_files(script, folder):
    for _ in range(2):
        script.passes(f"open({str(folder / 'once')!r}, 'x').close()")


def test_another_program_cannot_write_either(script, folder):
    probe = "from netfit.runtimes.pytorch.script.child.landlock import *; exit(allow_writing_only_in([]))"
    if not subprocess.run([sys.executable, "-c", probe], check=False).returncode:
        pytest.skip("this kernel has no Landlock")
    script.passes(f"import os; assert os.system('rm {folder}/best.pt')")
