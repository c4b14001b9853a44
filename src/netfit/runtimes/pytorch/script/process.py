"""Starts the child process, asks it for runs, and leaves nothing of it behind."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from multiprocessing import Pipe
from pathlib import Path

import netfit
from netfit.devices import Device
from netfit.errors import NetfitError, SettingError
from netfit.formats.script import Launch
from netfit.runtimes.pytorch.script.messages import Outcome, Progress, Request, Setup
from netfit.units import format_size

_IMPORT_SECONDS = 120
_GRACE_SECONDS = 10
"""Past its limit, for the child to stop by itself and send what it has seen."""
_OUTPUT_SHOWN = 600

# The script's Python may be another one than netfit's, so the package is loaded from where it lies.
_BOOTSTRAP = """
import importlib.util, sys
if sys.version_info < (3, 11): sys.exit("netfit needs Python 3.11 or later")
del sys.path[0]
spec = importlib.util.spec_from_file_location("netfit", sys.argv[1])
sys.modules["netfit"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["netfit"])
from netfit.runtimes.pytorch.script.child.server import serve
serve(int(sys.argv[2]))
"""

_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # A real card is left alone.
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "PYTORCH_JIT": "0",  # TorchScript's interpreter would see the meta device.
    "TORCHDYNAMO_DISABLE": "1",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    "USE_HUB_KERNELS": "0",  # They are compiled code, which needs real memory.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "MPLBACKEND": "Agg",
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}
_IN_SCRATCH = (
    "TMPDIR", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE", "MPLCONFIGDIR", "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "MLFLOW_TRACKING_URI",
)  # fmt: skip
"""A dataset that a model has mapped would otherwise be cached with made-up values."""


class Child:
    """It imports the script's libraries once, and forks for each run."""

    def __init__(self, launch: Launch, folder: Path, device: Device, threads: int) -> None:
        if os.name != "posix":
            raise SettingError("command: scripts are traced on Linux and macOS; on Windows, use WSL")
        self._scratch = Path(tempfile.mkdtemp(prefix="netfit-")).resolve()
        self._log = self._scratch / "output"
        self._connection, far_end = Pipe()
        (self._scratch / "tmp").mkdir()
        environment = {**os.environ, **launch.environment, **_ENVIRONMENT}
        environment |= dict.fromkeys(_IN_SCRATCH, str(self._scratch / "tmp"))
        with far_end, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [launch.python, "-c", _BOOTSTRAP, netfit.__file__, str(far_end.fileno())],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _end, self._process, self._scratch)
        self._connection.send(Setup(device, threads, launch, str(self._scratch)))

    def run(self, request: Request, title: str) -> Outcome:
        """After an error, the child is gone."""
        try:
            self._connection.send(request)
            return self._wait(request.seconds, title)
        except (EOFError, ConnectionError):
            said = self.last_output()
            self.close()
            raise SettingError(f"command: {request.launch.python} could not start the tracer: {said}") from None
        except BaseException:
            self.close()
            raise
        finally:
            _show("")

    def last_output(self) -> str:
        lines = self._log.read_bytes()[-_OUTPUT_SHOWN:].decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else "it printed nothing"

    def _wait(self, seconds: float, title: str) -> Outcome:
        start, doing = time.monotonic(), "importing"
        deadline = start + seconds + _IMPORT_SECONDS
        while (now := time.monotonic()) < deadline:
            _show(f"{now - start:.0f} s, {doing}: {title}")
            message = self._connection.recv() if self._connection.poll(0.5) else None
            if isinstance(message, Outcome):
                return message
            if isinstance(message, Progress):
                deadline = min(deadline, now + seconds + _GRACE_SECONDS)
                doing = f"{format_size(message.live_bytes)} in use at {message.site or 'a library'}"
            elif isinstance(message, str):
                raise NetfitError(message.replace("{output}", self.last_output()))
        raise SettingError(f"seconds: {title} did not stop after {seconds:g} s, and was killed; give more --seconds")


def _show(line: str) -> None:
    """One line of progress, on a terminal alone."""
    if sys.stderr.isatty():
        shown = "".join(filter(str.isprintable, line))[: shutil.get_terminal_size().columns - 1]
        sys.stderr.write(f"\r\033[K{shown}")
        sys.stderr.flush()


def _end(process: subprocess.Popen[bytes], scratch: Path) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    shutil.rmtree(scratch, ignore_errors=True)
