"""Sends the script's writes, renames and deletions to a scratch folder, from which it can read them back.

A path has a shadow under the scratch folder. Reading takes the shadow if there is one, and writing makes it first. What
is deleted is only remembered as gone. This covers whatever goes through Python's `open` and `os`.
"""

from __future__ import annotations

import builtins
import errno
import functools
import io
import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_READING = ("stat", "lstat", "access", "readlink", "listxattr", "getxattr", "statvfs")
_CHANGING = ("chmod", "chown", "lchown", "utime", "truncate", "setxattr", "removexattr", "mkfifo", "mknod")
_MOST_LINKS = 40
_MOST_COPIED = 1 << 28
"""A larger file that is changed or renamed gets a shadow of its size and its first bytes."""


def writable_folders(scratch: Path) -> list[Path]:
    """Beside the scratch folder: devices, and the Hub's cache, where configs and tokenizers are downloaded to."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    hub = Path(os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME", cache), "hub"))
    return [scratch, Path("/dev"), Path("/proc"), hub.expanduser().resolve()]


def _missing(path: Any) -> OSError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))


class Overlay:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._direct = scratch, tuple(f"{folder}/" for folder in writable_folders(scratch))
        self._root, self._gone = "", set[str]()
        self._thread = threading.local()
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget what an earlier run did."""
        with self._plainly():
            if self._root:
                shutil.rmtree(self._scratch / "files", ignore_errors=True)
        self._root, self._gone = f"{self._scratch}/files", set()

    def install(self) -> None:
        """For the rest of this process's life."""
        builtins.open = io.open = self._guarded(open, self._open)
        stand_ins: list[tuple[Sequence[str], Callable[..., Any]]] = [
            (_READING, self._read),
            (_CHANGING, self._change),
            (["remove", "unlink", "rmdir"], self._remove),
            (["rename", "replace"], self._rename),
            (["link", "symlink"], self._link),
            (["open"], self._open_descriptor),
            (["mkdir"], self._make_folder),
            (["chdir"], self._change_folder),
            (["listdir"], self._list),
            (["scandir"], self._scan),
        ]
        for name, stand_in in ((name, stand_in) for names, stand_in in stand_ins for name in names):
            if original := getattr(os, name, None):
                setattr(os, name, guarded := self._guarded(original, stand_in))
                for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                    abilities.update([guarded] if original in abilities else [])

    def for_reading(self, path: Any) -> Any:
        """Where compiled code finds a file."""
        with self._plainly():
            return self._source(path)

    def for_writing(self, path: Any) -> Any:
        """Where compiled code may write a whole file."""
        with self._plainly():
            return self._target(path, keep=False)

    def for_database(self, path: Any) -> Any:
        """Where SQLite may change a file. Its names for what is no plain file are left as they are."""
        if os.fsdecode(path).startswith((":", "file:")):
            return path
        with self._plainly():
            return self._target(path, keep=True)

    @contextmanager
    def _plainly(self) -> Iterator[None]:
        """Inside, `os` is itself."""
        before, self._thread.is_plain = getattr(self._thread, "is_plain", False), True
        try:
            yield
        finally:
            self._thread.is_plain = before

    def _guarded(self, original: Callable[..., Any], stand_in: Callable[..., Any]) -> Any:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "is_plain", False):
                return original(*args, **kwargs)
            for name in ("file", "path", "src", "dst"):
                args = (*args, kwargs.pop(name)) if name in kwargs else args
            with self._plainly():
                return stand_in(original, *args, **kwargs)

        return _Unbound(call)

    def _name(self, path: Any, folder: int | None = None, *, follow: bool = True) -> str | None:
        """The path's one true name, outside the scratch folder; None for what is not overlaid."""
        if isinstance(path, int) or not os.fspath(path):
            return None
        text = os.path.join(self._folder_of(folder), os.fsdecode(path))
        if text.startswith(("/dev/", "/proc/")):
            return None
        name = self._resolved(text.removeprefix(self._root), follow=follow)
        return None if f"{name}/".startswith(self._direct) else name

    def _resolved(self, path: str, *, follow: bool) -> str:
        """As `os.path.realpath`, with the links that the script has made and without those that it has removed."""
        name, parts, links = "/", path.rstrip("/").split("/")[::-1], 0
        while parts:
            name = os.path.normpath(os.path.join(name, parts.pop()))
            if (parts or follow) and (found := self._find(name)) and os.path.islink(found):
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                parts += os.path.join(os.path.dirname(name), os.readlink(found)).split("/")[::-1]
                name = "/"
        return name

    def _folder_of(self, descriptor: int | None) -> str:
        if descriptor is None:
            return os.getcwd().removeprefix(self._root)
        return os.readlink(f"/proc/self/fd/{descriptor}").removeprefix(self._root)

    def _is_gone(self, name: str) -> bool:
        return bool(self._gone) and any(str(each) in self._gone for each in (name, *Path(name).parents))

    def _find(self, name: str) -> str | None:
        if os.path.lexists(self._root + name):
            return self._root + name
        return name if os.path.lexists(name) and not self._is_gone(name) else None

    def _source(self, path: Any, folder: int | None = None, *, follow: bool = True) -> Any:
        if not self._gone and not os.path.isdir(self._root):
            return path
        if (name := self._name(path, folder, follow=follow)) is None:
            return path
        if (found := self._find(name)) is None:
            raise _missing(path)
        return found

    def _target(self, path: Any, folder: int | None = None, *, keep: bool, follow: bool = True) -> Any:
        """The shadow, in a folder that exists. With `keep`, it starts as what the script could read there."""
        if (name := self._name(path, folder, follow=follow)) is None:
            return path
        if self._find(os.path.dirname(name)) is None:
            raise _missing(path)
        shadow, found = self._root + name, self._find(name)
        os.makedirs(os.path.dirname(shadow), exist_ok=True)
        if found == name and os.path.isdir(name) and not os.path.islink(name):
            os.mkdir(shadow)
        elif found == name and keep:
            _copy(name, shadow)
        return shadow

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # It calls `os.open`, with a path of its own.
            self._thread.is_plain = False
            return original(file, mode, *args, **kwargs)
        is_writing = bool(set(mode) & set("wax+"))
        found = self._target(file, keep="w" not in mode) if is_writing else self._source(file)
        opened = original(found, mode, *args, **kwargs)
        if found is not file:
            raw = getattr(opened, "buffer", opened)
            getattr(raw, "raw", raw).name = os.fspath(file)
        return opened

    def _open_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        folder = kwargs.get("dir_fd")
        if flags & _WRITING_FLAGS:
            keep = not flags & os.O_TRUNC or bool(flags & os.O_EXCL)
            return original(self._target(path, folder, keep=keep), flags, *args, **kwargs)
        return original(self._source(path, folder), flags, *args, **kwargs)

    def _read(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = original.__name__ not in ("lstat", "readlink") and kwargs.get("follow_symlinks", True)
        try:
            return original(self._source(path, kwargs.get("dir_fd"), follow=follow), *args, **kwargs)
        except FileNotFoundError:
            if original.__name__ == "access":
                return False
            raise

    def _change(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, int) and original.__name__ != "truncate":
            return None  # The descriptor may be of the user's own file, open for reading.
        return original(self._target(path, kwargs.get("dir_fd"), keep=True), *args, **kwargs)

    def _make_folder(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        name = self._name(path, kwargs.get("dir_fd"), follow=False)
        if name and self._find(name):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(path))
        return original(self._target(path, kwargs.get("dir_fd"), keep=False), *args, **kwargs)

    def _change_folder(self, original: Any, path: Any) -> Any:
        name = self._name(path)
        return original(name if name and os.path.isdir(name) else self._source(path))

    def _remove(self, original: Any, path: Any, *, dir_fd: int | None = None) -> Any:
        if (name := self._name(path, dir_fd, follow=False)) is None:
            return original(path, dir_fd=dir_fd)
        if (found := self._find(name)) is None:
            raise _missing(path)
        is_folder = stat.S_ISDIR(os.lstat(found).st_mode)
        if is_folder != (original.__name__ == "rmdir") or (is_folder and self._names_in(name)):
            code = errno.ENOTDIR if not is_folder else errno.ENOTEMPTY if original.__name__ == "rmdir" else errno.EISDIR
            raise OSError(code, os.strerror(code), os.fspath(path))
        self._gone.add(name)
        return original(found) if found != name else None

    def _rename(self, _original: Any, source: Any, target: Any, **folders: int | None) -> Any:
        name = self._name(source, folders.get("src_dir_fd"), follow=False)
        if name and self._find(name) is None:
            raise _missing(source)
        start = self._shadow_tree(name) if name else source
        end = self._target(target, folders.get("dst_dir_fd"), keep=False, follow=False)
        os.replace(start, end, **folders)
        self._gone.update(filter(None, [name, self._name(end, follow=False)]))

    def _shadow_tree(self, name: str) -> str:
        shadow: str = self._target(name, keep=True, follow=False)
        if os.path.isdir(shadow) and not os.path.islink(shadow):
            for each in self._names_in(name):
                self._shadow_tree(os.path.join(name, each))
        return shadow

    def _link(self, original: Any, source: Any, target: Any, *_args: Any, **kwargs: Any) -> Any:
        """A hard link is a copy, or a write through it would reach the user's file."""
        end = self._target(target, kwargs.get("dst_dir_fd", kwargs.get("dir_fd")), keep=True, follow=False)
        if original.__name__ == "link":
            return _copy(self._source(source, kwargs.get("src_dir_fd")), end)
        return original(source, end)

    def _names_in(self, name: str) -> list[str]:
        shadows = os.listdir(self._root + name) if os.path.isdir(self._root + name) else []
        own = os.listdir(name) if os.path.isdir(name) and not self._is_gone(name) else []
        return list(dict.fromkeys([*(each for each in own if os.path.join(name, each) not in self._gone), *shadows]))

    def _changed_folder(self, path: Any) -> str | None:
        """The folder's name, if the script has changed what is in it."""
        if not self._gone and not os.path.isdir(self._root):
            return None
        name = self._name(self._folder_of(path) if isinstance(path, int) else path or ".")
        if name and self._find(name) is None:
            raise _missing(path)
        is_changed = name and (os.path.isdir(self._root + name) or name in map(os.path.dirname, self._gone))
        return name if is_changed else None

    def _list(self, original: Any, path: Any = None) -> Any:
        return original(path) if (name := self._changed_folder(path)) is None else self._names_in(name)

    def _scan(self, original: Any, path: Any = None) -> Any:
        if (name := self._changed_folder(path)) is None:
            return original(path)
        shown = "" if isinstance(path, int) else os.fsdecode(path or ".")
        return _Entries([_Entry(each, os.path.join(shown, each), Path(name, each)) for each in self._names_in(name)])


def _copy(source: str, target: str) -> None:
    if os.path.islink(source):
        os.symlink(os.readlink(source), target)
        return
    with open(source, "rb") as original, open(target, "xb") as copy:
        copy.write(original.read(_MOST_COPIED))
        copy.truncate(os.path.getsize(source))


class _Unbound:
    """Like a built-in function, it does not become a method when a class holds it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


class _Entry:
    """As `os.DirEntry`."""

    def __init__(self, name: str, path: str, whole: Path) -> None:
        self.name, self.path, self._whole = name, path, whole

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._whole.is_dir() and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._whole.is_file() and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return self._whole.is_symlink()

    def is_junction(self) -> bool:
        return False


class _Entries:
    """As what `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *_error: object) -> None:
        pass

    __exit__ = close
