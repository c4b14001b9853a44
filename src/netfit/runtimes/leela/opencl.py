"""What Leela Zero allocates on an OpenCL device, from start-up to steady play."""

from __future__ import annotations

from collections.abc import Iterable

from netfit.bounds import Bounded
from netfit.devices.context import Stack, context_cost
from netfit.memory import HOST, OUTSIDE, Buffer, Category, Phase, Trace
from netfit.runtimes.leela.host import Host
from netfit.runtimes.leela.layout import ELEMENT_BYTES, DeviceBuffer, Layout


def is_timed(layout: Layout) -> bool:
    """Whether start-up times both precisions. Since 62a3269, a card with tensor cores takes half without timing."""
    settings = layout.settings
    takes_half = layout.tensor_cores and settings.options.autodetect == "in-turn"
    return settings.precision == "auto" and (settings.options.selected is not None or not takes_half)


def storage(layout: Layout) -> str:
    """The precision that it plays in. A timing whose winner is not given is taken to choose the larger."""
    if layout.settings.precision != "auto":
        return str(layout.settings.precision)
    return (layout.settings.options.selected or "fp32") if is_timed(layout) else "fp16"


def replay_opencl(layout: Layout) -> Trace:
    trace = Trace()
    context = context_cost(layout.settings.device, Stack.OPENCL)
    trace.add_baseline(context, "OpenCL context")
    host = Host(trace, layout)
    host.load()
    if not is_timed(layout):
        network = _DeviceNetwork(trace, layout, storage(layout))
        if layout.settings.precision == "auto":
            network.evaluate(layout.workers)
    elif layout.settings.options.autodetect == "together":
        network = _detect_together(trace, layout, context)
    else:
        network = _detect_in_turn(trace, layout, context)
    trace.begin(Phase.FIRST_RUN)
    network.evaluate(1)
    trace.begin(Phase.STEADY)
    network.evaluate(layout.workers)
    host.search()
    return trace


def _detect_in_turn(trace: Trace, layout: Layout, context: Bounded) -> _DeviceNetwork:
    """Network.cpp select_precision: each network is freed before the next is built."""
    # Half precision's context is created first and waits unused, which a driver may or may not charge for.
    waiting = trace.alloc(Bounded(0, 0, context.likely), Category.OVERHEAD, None, "idle OpenCL context", OUTSIDE)
    single = _DeviceNetwork(trace, layout, "fp32")
    single.evaluate(layout.workers)
    single.free()
    trace.free(waiting)
    half = _DeviceNetwork(trace, layout, "fp16")
    half.evaluate(layout.workers)
    if storage(layout) == "fp16":
        return half
    half.free()
    return _DeviceNetwork(trace, layout, "fp32", tuned=True)


def _detect_together(trace: Trace, layout: Layout, context: Bounded) -> _DeviceNetwork:
    """Network.cpp initialize before cff3917: each network, with its context, is built before the last is freed."""

    def replace(old: _DeviceNetwork, precision: str, *, tuned: bool = False) -> _DeviceNetwork:
        second = trace.alloc(context, Category.OVERHEAD, None, "second OpenCL context", OUTSIDE)
        new = _DeviceNetwork(trace, layout, precision, tuned=tuned)
        old.free()
        trace.free(second)
        return new

    single = _DeviceNetwork(trace, layout, "fp32")
    single.evaluate(layout.workers)
    half = replace(single, "fp16")
    half.evaluate(layout.workers)
    return half if storage(layout) == "fp16" else replace(half, "fp32", tuned=True)


class _DeviceNetwork:
    """An OpenCLScheduler: the weights in one precision, and the scratch of each worker that has evaluated."""

    def __init__(self, trace: Trace, layout: Layout, precision: str, *, tuned: bool = False) -> None:
        self._trace, self._layout, self._element_bytes = trace, layout, ELEMENT_BYTES[precision]
        self._buffers: list[Buffer] = []
        self._started = 0
        if layout.settings.options.tune and not tuned:
            self._allocate(layout.tuner_matrices())
            self.free()
        weights = list(layout.weights())
        # zeropad_U pads a block's two filters on the host before they are sent.
        staged = Bounded.largest(piece.elements for piece in weights) * (2 * self._element_bytes)
        trace.briefly(staged, Category.WORKSPACE, None, "padded filters", HOST)
        self._allocate(weights)

    def evaluate(self, workers: int) -> None:
        # v_zeros is given the Winograd buffer's size in bytes as its number of elements.
        zeros = self._layout.winograd_buffer() * self._element_bytes**2
        scratch = self._layout.scratch()
        while self._started < workers:
            self._trace.briefly(zeros, Category.WORKSPACE, None, "zeros", HOST)
            self._allocate(scratch)
            self._started += 1

    def free(self) -> None:
        while self._buffers:
            self._trace.free(self._buffers.pop())

    def _allocate(self, pieces: Iterable[DeviceBuffer]) -> None:
        for elements, category, layer, label in pieces:
            self._buffers.append(self._trace.alloc(elements * self._element_bytes, category, layer, label))
