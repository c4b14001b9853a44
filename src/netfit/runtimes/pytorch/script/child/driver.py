"""Runs a script on the pretend device, and tells how it ended."""

from __future__ import annotations

import gc
import importlib
import os
import runpy
import signal
import sys
import time
import traceback
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from netfit.formats.pytorch.network import summary
from netfit.formats.script import Launch
from netfit.memory.cuda_settings import cache_config_in
from netfit.runtimes.pytorch.pretend import PretendDevice
from netfit.runtimes.pytorch.recording import Recording, number_layers
from netfit.runtimes.pytorch.script.child import libraries, source
from netfit.runtimes.pytorch.script.child.loops import Loops
from netfit.runtimes.pytorch.script.child.observer import Observer
from netfit.runtimes.pytorch.script.child.overlay import Overlay
from netfit.runtimes.pytorch.script.child.process_wide import stand_in_process_wide
from netfit.runtimes.pytorch.script.child.ranks import Ranks
from netfit.runtimes.pytorch.script.child.weight_files import WeightFiles
from netfit.runtimes.pytorch.script.messages import Outcome, Progress, Request, Setup
from netfit.runtimes.pytorch.tracing.sites import Sites, is_netfits, is_users
from netfit.units import MIB

_REAL_FLOATS = 4 * MIB
"""Beside a GPU, samples are really made on the host, so that a dataset's own code works on them."""
_TICK = 0.5
_TRACING_WORDS = ("meta", "fake", "cuda", "nvidia", "triton", "accelerator", "sparse")
"""In an error's text they point at the pretence."""


class _OutOfTime(BaseException):
    pass


class ScriptDriver:
    """Once made, the whole process is inside the pretend device for good."""

    def __init__(self, setup: Setup) -> None:
        importlib.import_module("torch._dynamo")  # Optimizers import it, and it must see PyTorch as it is.
        torch.set_num_threads(1)  # A pool of threads would not survive the fork.
        self.sites, self.overlay = Sites(), Overlay(Path(setup.scratch))
        real_floats = _REAL_FLOATS if setup.device.is_gpu else 0
        self.pretend = PretendDevice(setup.device, threads=setup.threads, real_floats=real_floats, sites=self.sites)
        self.recorder, self.observer = self.pretend.recorder, Observer(self.pretend.recorder)
        self.recorder.environment = os.environ
        self.loops = Loops(self.observer)
        patches = self.pretend.__enter__().patches
        self.overlay.install()
        self.observer.install(patches)
        stand_in_process_wide(self.pretend, self.loops)
        libraries.install(self.pretend, self.loops, WeightFiles(self.pretend, self.overlay))
        self.ranks = Ranks(self.pretend)
        self.ranks.install()
        source.instrument_users_modules(self.loops, self.sites)

    def run(self, request: Request, connection: Connection) -> Outcome | str:
        """Once in each process. Text is a refusal."""
        recorder, seen = self.recorder, self.observer.seen
        self.overlay.start_afresh()
        self.ranks.start(request.launch.processes, request.cards)
        self.loops.whole = request.whole_loops
        recorder.assumptions.selected, recorder.assumptions.item = request.selected, request.item
        for seed in (torch.manual_seed, np.random.seed, importlib.import_module("random").seed):
            seed(0)
        failure = cause = ""
        try:
            with self._timed(request.seconds, connection):
                _start(request.launch, self.sites)
        except _OutOfTime as error:
            failure = f"after {request.seconds:g} s{self._where(error)}"
            cause = "That is netfit's limit; give more --seconds."
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                failure, cause = f"with {_described(error)}{self._where(error)}", self._cause(error)
        if recorder.refusal:
            return recorder.refusal
        seen.unknown += self.ranks.unknown()
        gc.disable()
        self.observer.name_state()
        recorder.ledger.close()
        if not failure and not any(buffer.site for buffer in recorder.trace.buffers):
            seen.unknown.append(
                f"The script ended without putting a tensor on {recorder.device.name}. Check that its arguments "
                "make it use that device, and that it starts no other program to do the work."
            )
        return Outcome(self._recording(), seen, failure, cause)

    def _recording(self) -> Recording:
        recorder, trace = self.recorder, self.recorder.trace
        notes = recorder.assumptions.sentences()
        if recorder.device.is_gpu:  # Read last, since scripts set these variables themselves.
            self.pretend.use_allocator(config := cache_config_in(os.environ))
            notes += config.caveats
        layers = number_layers(recorder.layers.visits, trace, 1)
        return Recording(trace, layers, (), recorder.first_backward, {}, notes, self.pretend.was_sized)

    @contextmanager
    def _timed(self, seconds: float, connection: Connection) -> Any:
        deadline = time.monotonic() + seconds

        def tick(*_: Any) -> None:
            if time.monotonic() >= deadline:
                raise _OutOfTime
            connection.send(Progress(self.sites.current(), self.recorder.trace.live_bytes))

        connection.send(Progress(None, 0))
        signal.signal(signal.SIGALRM, tick)
        signal.setitimer(signal.ITIMER_REAL, min(_TICK, seconds), _TICK)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _where(self, error: BaseException) -> str:
        if isinstance(error, SyntaxError) and error.filename:
            return f" at {self.sites.name(error.filename, error.lineno or 1)}"
        frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users(each.filename)]
        return f" at {self.sites.name(frames[-1].filename, frames[-1].lineno or 1)}" if frames else ""

    def _cause(self, error: BaseException) -> str:
        traceback.print_exception(error)
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        is_outer = isinstance(error, OSError | ImportError | SyntaxError | NameError | SystemExit)
        said = str(error).lower()
        if isinstance(error, PermissionError) or "permission denied" in said:
            return "The likely cause is netfit, which lets compiled code and other programs write to no file of yours."
        is_inside = is_netfits(files[-1]) and not is_outer and not _is_check(error)
        lacks_a_part = isinstance(error, AttributeError) and type(error.obj).__module__.startswith("netfit.")
        if is_inside or lacks_a_part or any(word in said for word in _TRACING_WORDS):
            return "The likely cause is netfit's pretend device, and not the script."
        misses_items = isinstance(error, LookupError | ValueError | RuntimeError | AssertionError | StopIteration)
        if self.observer.seen.skipped and misses_items:
            return "The cause may be netfit, which had cut a loop short; try --set whole_loops=1."
        if self.recorder.assumptions.sentences() and not isinstance(error, OSError | ImportError | NameError):
            return "The cause may be netfit, which had made up values that the script read."
        return "netfit is unlikely to be the cause."


def _is_check(error: BaseException) -> bool:
    """PyTorch's checks of shapes and types run under netfit's frames, and would fail on a real device too."""
    return isinstance(error, RuntimeError | IndexError | ValueError) and not isinstance(error, NotImplementedError)


def _described(error: BaseException) -> str:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        sys.stderr.flush()
        said = Path(os.environ["TMPDIR"]).parent.joinpath("output").read_text(errors="replace").strip().splitlines()
        return f"exit code {error.code}" + (f" ({said[-1][:300]})" if said else "")
    return summary(error)


def _start(launch: Launch, sites: Sites) -> None:
    """As the interpreter would. The script's globals stay alive, so that they stay in the trace."""
    sys.argv = [launch.target if launch.kind != "code" else "-c", *launch.arguments]
    path = os.path.abspath(launch.target)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)) if launch.kind == "file" else os.getcwd())
    main = sys.modules["__main__"] = ModuleType("__main__")
    if launch.kind == "module":
        vars(main).update(runpy.run_module(launch.target, run_name="__main__", alter_sys=True))
    elif launch.kind == "code":
        exec(source.compiled(launch.target, "<string>", sites), vars(main))
    else:
        main.__file__ = path
        exec(source.compiled(Path(path).read_bytes(), path, sites), vars(main))
