import itertools
import textwrap

import pytest

import netfit
from netfit.runtimes.pytorch.script import RUNTIME
from netfit.sources import load_model

pytest.importorskip("torch")

OPENING = """import torch
from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
"""


class Scripts:
    """Runs sources as scripts. They share one child process, so PyTorch is imported once. Line 4 is their first."""

    def __init__(self, folder):
        self.folder, self._numbers = folder, itertools.count(1)
        self._models = {}

    def __call__(self, source, device="t4", options=(), **settings):
        number = next(self._numbers)
        (self.folder / f"job{number}.py").write_text(OPENING + textwrap.dedent(source).lstrip("\n"))
        if device not in self._models:
            self._models[device] = load_model(netfit.Script(["python", "job{n}.py"], cwd=self.folder))
        self.name = f"job{number}.py"
        return netfit.estimate(self._models[device], device=device, options={"n": number, **dict(options)}, **settings)

    def output(self, device="t4"):
        return RUNTIME._runs[self._models[device]].child._log.read_text()[-2000:]

    def passes(self, source, **settings):
        """For a script that asserts things itself."""
        answer = self(f"held = torch.ones(99, device=device)\n{textwrap.dedent(source)}", **settings)
        assert not answer.replay.unknown, self.output(settings.get("device", "t4"))
        return answer


@pytest.fixture(scope="session")
def script(tmp_path_factory):
    return Scripts(tmp_path_factory.mktemp("scripts"))
