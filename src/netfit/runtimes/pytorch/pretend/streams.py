"""CUDA's streams and events. Nothing ever waits; a stream only decides whose cached blocks an allocation may take."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from netfit.formats.pytorch.internals import device_interceptor
from netfit.runtimes.pytorch.tracing.placement import CARD

_numbers = itertools.count(1)


class Event:
    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        self.moment = time.perf_counter()

    def record(self, *_args: Any, **_kwargs: Any) -> None:
        self.moment = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return (end.moment - self.moment) * 1000

    def query(self) -> bool:
        return True

    def wait(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    synchronize = wait


class Stream:
    device, device_index, priority = CARD, 0, 0

    def __init__(self, *_args: Any, stream_id: int | None = None, **_kwargs: Any) -> None:
        self.stream_id = self.cuda_stream = next(_numbers) if stream_id is None else stream_id
        self._outer: list[Stream] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return self.stream_id

    def __enter__(self) -> Self:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_error: object) -> None:
        set_stream(self._outer.pop())

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def synchronize(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    wait_event = wait_stream = synchronize


def current_stream(*_args: Any, **_kwargs: Any) -> Stream:
    return Stream(stream_id=device_interceptor().stream)


def default_stream(*_args: Any, **_kwargs: Any) -> Stream:
    return Stream(stream_id=0)


def set_stream(stream: Stream) -> None:
    device_interceptor().stream = stream.stream_id


@contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    with stream or current_stream():
        yield
