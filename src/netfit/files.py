"""Writing files: whole or not at all, and never over another file unless forced."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from netfit.errors import FileError, SettingError
from netfit.input_guard import note_output


def check_writable(path: str | os.PathLike[str], *, force: bool) -> Path:
    """Refuse a target now, before the work that would fill it."""
    target = Path(path)
    try:
        _check_name(target, force=force)
        # Only trying shows all that can be in the way: permissions, a read-only mount, a link that leads nowhere.
        folder = os.path.dirname(os.path.realpath(target))
        with tempfile.TemporaryFile(dir=folder, prefix=".netfit-", buffering=0) as probe:
            probe.write(b"\0")
    except (OSError, ValueError) as error:
        raise _unwritable(target, error) from error
    return target


def check_all_writable(paths: Mapping[str, Path | None], *, force: bool) -> None:
    """Refuse any of a command's outputs, given by flag, that cannot be written or that another would replace."""
    flags: dict[str, str] = {}
    for flag, path in paths.items():
        if path and (other := flags.setdefault(os.path.realpath(check_writable(path, force=force)), flag)) != flag:
            raise SettingError(f"{other} and {flag} name the same file; give two names")


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], *, force: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that takes the name `path` only once the block ends without error."""
    target = Path(os.path.realpath(check_writable(path, force=force)))
    partial = target.with_name(f".netfit-{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _check_name(Path(path), force=force)
        if target.exists():
            partial.chmod(stat.S_IMODE(target.stat().st_mode))
        partial.replace(target)
    except OSError as error:
        raise _unwritable(Path(path), error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_files(contents: Mapping[Path, bytes], *, force: bool = False) -> None:
    """Write files that belong together; none takes its name until all are on disk."""
    with contextlib.ExitStack() as stack:
        for path, content in contents.items():
            file = stack.enter_context(atomic_write(path, force=force))
            file.write(content)
            file.flush()


def _check_name(target: Path, *, force: bool) -> None:
    if target.is_dir():
        raise FileError(target, "is a folder; give a file name")
    if target.exists() and not target.is_file():
        raise FileError(target, "is not a regular file; give a file name")
    if not force and os.path.lexists(target):
        raise FileError(target, "already exists; add --force (force=True) to replace it")
    if not target.parent.is_dir():
        raise FileError(target, f"the folder {target.parent} does not exist; create it first")
    if force:
        note_output(target)


def _unwritable(path: Path, error: Exception) -> FileError:
    cause = getattr(error, "strerror", None) or str(error)
    return FileError(path, f"cannot be written ({cause}); nothing was changed, so choose another place or make room")
