"""Stand-ins for PyTorch's own functions, which act only in a thread that is being traced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from netfit.formats.pytorch.internals import device_interceptor

_MISSING = object()


class Patches(ExitStack):
    """Everything is put back on leaving. While an operator is being handled, the originals are called."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """For every thread alike."""
        own = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if own is _MISSING:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, own)

    def wrap(self, owner: Any, name: str, stand_in: Callable[..., Any], *, static: bool = False) -> None:
        """`stand_in` is given the original function, and then its arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            return stand_in(original, *args, **kwargs) if device_interceptor() else original(*args, **kwargs)

        self.replace(owner, name, staticmethod(either) if static else either)

    def answer(self, owner: Any, stand_ins: Mapping[str, Callable[..., Any]]) -> None:
        """Stand in for those of the functions that this release has."""
        for name, stand_in in stand_ins.items():
            if hasattr(owner, name):
                self.wrap(owner, name, functools.partial(_ignoring_original, stand_in))


def _ignoring_original(stand_in: Callable[..., Any], _original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return stand_in(*args, **kwargs)


def always(value: Any) -> Callable[..., Any]:
    """A function that takes anything and returns `value`."""
    return lambda *_args, **_kwargs: value
