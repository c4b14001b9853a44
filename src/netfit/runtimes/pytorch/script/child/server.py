"""The child's life: enter the pretend device, import the script's libraries, and fork for each run."""

from __future__ import annotations

import ast
import contextlib
import gc
import importlib.util
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from netfit.errors import NetfitError
from netfit.formats.script import Launch
from netfit.runtimes.pytorch.script.child import landlock
from netfit.runtimes.pytorch.script.child.overlay import writable_folders
from netfit.runtimes.pytorch.script.messages import Request, Setup

if TYPE_CHECKING:
    from netfit.runtimes.pytorch.script.child.driver import ScriptDriver


def serve(descriptor: int) -> None:
    """Answer each `Request` with an `Outcome`, or with the text of a refusal."""
    connection, parent = Connection(descriptor), os.getppid()
    os.set_inheritable(descriptor, False)
    setup: Setup = connection.recv()
    *_, hub = writable = writable_folders(Path(setup.scratch))
    if importlib.util.find_spec("huggingface_hub"):
        with contextlib.suppress(OSError):  # Then it cannot be downloaded to, and the script will say so.
            hub.mkdir(parents=True, exist_ok=True)
    landlock.allow_writing_only_in(writable)
    threading.Thread(target=_die_with, args=(parent, setup.scratch), daemon=True).start()
    try:
        from netfit.runtimes.pytorch.script.child.driver import ScriptDriver

        driver = ScriptDriver(setup)
    except NetfitError as error:
        connection.recv()
        connection.send(str(error))
        return
    wanted = list(_opening_imports(setup.launch))
    while True:
        request: Request = connection.recv()
        _import_installed(wanted)
        gc.freeze()
        reader, writer = os.pipe()
        if not (worker := os.fork()):
            _work(driver, request, connection, writer)
        os.close(writer)
        with os.fdopen(reader) as report:
            wanted = report.readline().split()
        _, status = os.waitpid(worker, 0)
        if code := os.waitstatus_to_exitcode(status):
            ending = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            connection.send(
                f"the script crashed with {ending}, having last printed: {{output}}. The likely cause is netfit: "
                "compiled code may have reached for a traced tensor's memory, and there is none"
            )


def _work(driver: ScriptDriver, request: Request, connection: Connection, writer: int) -> None:
    code, before = 1, set(sys.modules)
    try:
        outcome = driver.run(request, connection)
        with os.fdopen(writer, "w") as report:  # What it imported, for the next run.
            print(*(name for name in list(sys.modules) if name not in before and _is_installed(name)), file=report)
        connection.send(outcome)
        code = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


def _die_with(parent: int, scratch: str) -> None:
    """If netfit is killed outright, it cannot end this group of processes itself."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _opening_imports(launch: Launch) -> Iterator[str]:
    """The modules that the script imports before it does anything else, such as setting a variable that they read."""
    try:
        source = Path(launch.target).read_bytes() if launch.kind == "file" else b""
        statements = ast.parse(source).body
    except (OSError, SyntaxError, ValueError):
        return  # The run itself will say what is wrong.
    beside = Path(launch.target).parent
    for statement in statements:
        if isinstance(statement, ast.Import):
            names = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names = [f"{statement.module}:{alias.name}" for alias in statement.names]
        elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            continue
        else:
            return
        top = names[0].replace(":", ".").partition(".")[0]
        if (beside / top).is_dir() or (beside / f"{top}.py").exists():
            return
        yield from names


def _is_installed(name: str) -> bool:
    from netfit.runtimes.pytorch.tracing.sites import is_users

    file = getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None)
    return isinstance(file, str) and not is_users(file)


def _import_installed(names: Iterable[str]) -> None:
    """`module:name` also fetches the name, which some libraries import only then."""
    from netfit.runtimes.pytorch.tracing.sites import is_users

    for name in names:
        module, _, attribute = name.partition(":")
        with contextlib.suppress(Exception):  # The script will meet the same error, on its own line.
            spec = importlib.util.find_spec(module.partition(".")[0])
            if spec and not is_users(spec.origin or "<namespace>"):
                getattr(importlib.import_module(module), attribute, None)
