"""Runs a function as soon as a module has been imported, so that a library is changed only if the script uses it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Container, Mapping
from contextlib import nullcontext
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from netfit.formats.pytorch.internals import without_modes


def when_imported(actions: Mapping[str, Callable[[Any], None]], untraced: Container[str] = ()) -> MetaPathFinder:
    """Each action is given its module. The modules in `untraced` are imported as if there were no pretend device.

    Return what has been put in `sys.meta_path`.
    """
    for name in actions.keys() & sys.modules.keys():
        actions[name](sys.modules[name])
    finder = _Finder({name: actions[name] for name in actions.keys() - sys.modules.keys()}, untraced)
    sys.meta_path.insert(0, finder)
    return finder


class _Finder(MetaPathFinder):
    def __init__(self, actions: dict[str, Callable[[Any], None]], untraced: Container[str]) -> None:
        self._actions, self._untraced = actions, untraced

    def find_spec(self, name: str, *_args: Any) -> ModuleSpec | None:
        if (action := self._actions.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._actions[name] = action
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                with without_modes() if name in self._untraced else nullcontext():
                    execute(module)
                action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
