"""Objects named in text, with arguments if need be: `package.module:name`, `file.py:Net(10, width=64)`."""

from __future__ import annotations

import ast
import functools
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from netfit.errors import SettingError
from netfit.formats.pytorch.network import refusing

_WORDS = {"true": True, "false": False, "none": None}


class Call(NamedTuple):
    """A name, and the arguments in brackets after it."""

    name: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]


def parse_call(text: str, what: str) -> Call:
    """Arguments are Python's literals, and a bare word is text. Nothing in them is run."""
    path, suffix, rest = text.partition(".py:") if ".py:" in text else ("", "", text)
    name, bracket, arguments = rest.partition("(")
    name = path + suffix + name.strip()
    if not bracket:
        return Call(name, (), {})
    try:
        match ast.parse(f"call({arguments}", mode="eval").body:
            case ast.Call(ast.Name(), args, keywords) if all(each.arg for each in keywords):
                return Call(name, tuple(map(_value, args)), {str(each.arg): _value(each.value) for each in keywords})
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise SettingError(
        f"{what}: the arguments of {name} must be plain values, as in {name}(width=64, norm='group'); "
        "for anything else write a function of your own, and name it as file.py:function"
    )


def _value(node: ast.expr) -> Any:
    return _WORDS.get(node.id.lower(), node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def import_object(reference: str, what: str) -> Any:
    """What a reference names, with its arguments bound. As with `python`, the user's folder is searched first."""
    name, args, keywords = parse_call(reference, what)
    place, _, attribute = name.rpartition(":")
    problem = f"{what}: {name} could not be imported; write it like file.py:name or package.module:name"
    with refusing(problem), redirect_stdout(sys.stderr):
        path = Path(place).expanduser().resolve()
        if place.endswith(".py") and path.is_file():
            found: Any = functools.reduce(getattr, attribute.split("."), _module_in(path, path.stat().st_mtime_ns))
        elif place.endswith(".py") and not Path(place.replace(".", "/") + ".py").is_file():
            raise SettingError(f"{what}: there is no file {place}; give its path from {os.getcwd()}")
        else:
            with _searching(os.getcwd()):
                found = pkgutil.resolve_name(name)
        return functools.partial(found, *args, **keywords) if args or keywords else found


@functools.cache
def _module_in(path: Path, _version: int) -> ModuleType:
    """Each version of a file is run once. It takes its own name unless another module has that."""
    taken = path.stem in sys.modules
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{abs(hash(path))}" if taken else path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with _searching(os.getcwd()), _searching(str(path.parent)), _without_arguments(path):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


@contextmanager
def _searching(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


@contextmanager
def _without_arguments(path: Path) -> Iterator[None]:
    """A file that parses the command line as it is imported must not see netfit's."""
    before, sys.argv = sys.argv, [str(path)]
    try:
        yield
    finally:
        sys.argv = before
