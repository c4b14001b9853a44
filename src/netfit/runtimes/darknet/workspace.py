"""What each layer asks of the one shared workspace (convolutional_layer.c `get_convolutional_workspace_size`)."""

from __future__ import annotations

import functools

from netfit.bounds import Bounded
from netfit.devices import Device
from netfit.devices.cudnn import Algorithm, Convolution, Direction, algorithm_sizes, workspace
from netfit.formats.darknet.network import Connected, Conv, Deconv
from netfit.formats.darknet.shapes import Dims, SizedLayer, Sublayer
from netfit.memory import Trace
from netfit.runtimes.darknet.buffers import bit_align
from netfit.runtimes.darknet.roles import FLOAT
from netfit.runtimes.darknet.run import RunConfig
from netfit.units import MIB

_NOTHING = Bounded.exactly(0)


class Workspace:
    """The requests of one network's layers."""

    def __init__(self, run: RunConfig, trace: Trace) -> None:
        self.run, self.trace = run, trace
        self.needs: list[Bounded] = []
        self.given = run.workspace
        """The user's figure, which stands for the largest request until that falls back."""
        self.fallbacks: dict[int, Bounded] = {}
        """The layers that a resize may leave without their fastest algorithm, and what that needs."""
        self.likely_fallbacks: list[int] = []
        """Those of them whose likely pick falls back."""

    @functools.cached_property
    def first_user(self) -> int:
        """The layer with the largest request at load."""
        return self.largest_user()

    def largest_user(self) -> int:
        return max(range(len(self.needs)), key=lambda index: (self.needs[index].likely, self.needs[index].high))

    def size(self, *, always: bool) -> Bounded:
        """The largest request; on a GPU one float more."""
        need = Bounded.largest(self.needs) if self.given is None else Bounded.exactly(self.given)
        if not self.run.gpu:
            return need
        sizes = (need.likely, need.low, need.high)
        return Bounded(*(size // FLOAT * FLOAT + FLOAT if size or always else 0 for size in sizes))

    def ask_at_load(self, sized: SizedLayer, train: bool) -> None:
        """cuDNN 8 picks among the algorithms that fit in what is free; there is no fallback here."""
        run = self.run
        if not run.cudnn:
            self.needs.append(Bounded.exactly(_im2col_bytes(sized, sized)))
            return
        need = cudnn_bytes(run, sized, train)
        limit = self._free_memory() or need.high
        if run.net.optimized_memory >= 2 and train and sized.layer.kind == "convolutional":
            limit = min(limit, int(run.net.workspace_size_limit_MB * MIB))
        self.needs.append(need if need.high <= limit else cudnn_bytes(run, sized, train, limit))

    def ask_at_resize(self, sized: SizedLayer, train: bool) -> None:
        """The end of convolutional_layer.c `resize_convolutional_layer`."""
        run, index = self.run, sized.layer.position
        if not run.cudnn:
            self.needs[index] = Bounded.exactly(_im2col_bytes(sized, run.shapes.layers[index]))
            return
        given = self.given if self.given and index == self.first_user else None
        need = cudnn_bytes(run, sized, train) if given is None else Bounded.exactly(given)
        most = min(run.device.memory // 2 - 1, self._free_memory() or need.high) if run.device.memory else need.high
        if need.high > most:
            self.given = self.given if given is None else None
            self.fallbacks[index] = need
            self.likely_fallbacks += [index] if need.likely > most else []
            need = _after_fallback(need, cudnn_bytes(run, sized, train, 0), most)
        self.needs[index] = need

    def _free_memory(self) -> int:
        """0 without a card, and once the card is full: the estimate then says what a larger one would need."""
        return max((self.run.device.available or 0) - self.trace.live_bytes, 0)


def _after_fallback(need: Bounded, smallest: Bounded, most: int) -> Bounded:
    """What is left of `need` if any pick over `most` bytes gives way to `smallest`."""
    if need.low > most:
        return smallest
    likely = smallest.likely if need.likely > most else need.likely
    return Bounded(likely, min(need.low, smallest.low), max(most, smallest.high))


def workspace_users(sized: SizedLayer) -> tuple[Sublayer, ...]:
    """The convolutions and connected layers whose needs reach the network. A blur's and a gru's do not."""
    op = sized.layer.op
    if not sized.certain:
        return ()
    if isinstance(op, Conv | Connected):
        return (Sublayer(op, sized.input, sized.output),)
    return () if sized.layer.kind in ("maxpool", "gru") else sized.parts


def _im2col_bytes(sized: SizedLayer, made: SizedLayer) -> int:
    """Without cuDNN: one sample's columns. An XNOR layer's padding stays as it was `made`."""
    if isinstance(sized.layer.op, Deconv) and sized.certain:
        return FLOAT * sized.input.h * sized.input.w * sized.layer.op.conv.size**2 * sized.output.c
    most = 0
    for (op, given, output), first in zip(workspace_users(sized), workspace_users(made), strict=True):
        if isinstance(op, Conv) and op.xnor:
            most = max(most, bit_align(first.output) * op.size**2 * given.c, given.size)
        elif isinstance(op, Conv):
            most = max(most, output.h * output.w * op.size**2 * (given.c // op.groups))
    return FLOAT * most


def cudnn_bytes(run: RunConfig, sized: SizedLayer, train: bool, limit: int | None = None) -> Bounded:
    """The largest need of the fastest algorithms that take at most `limit` bytes."""
    op = sized.layer.op
    if isinstance(op, Deconv):
        return Bounded.exactly(_im2col_bytes(sized, sized))
    if isinstance(op, (Conv, Connected)) and sized.certain:
        return _need(op, sized.input, run.batch, train, run.half, run.device, limit)
    if not sized.parts:
        return _NOTHING
    streams = run.batch // run.steps
    return Bounded.largest(
        _need(part.op, part.input, streams, train, run.half, run.device, limit) for part in workspace_users(sized)
    )


@functools.lru_cache(maxsize=4096)
def _need(
    op: Conv | Connected, given: Dims, batch: int, train: bool, half: bool, device: Device, limit: int | None
) -> Bounded:
    if isinstance(op, Connected):
        # connected_layer.c never sets `train`, so only the forward algorithm counts.
        conv, train = Convolution(batch, given.size, 1, 1, op.outputs, (1, 1)), False
    else:
        stride = (1, 1) if op.antialiasing else op.stride
        padding, dilation = op.padding * op.dilation, op.dilation
        conv = Convolution(batch, given.c, given.h, given.w, op.filters, (op.size, op.size), stride)
        conv = conv._replace(padding=(padding, padding), dilation=(dilation, dilation), groups=op.groups)
    needs = []
    for direction in Direction if train else (Direction.FORWARD,):
        # `cudnn_convolutional_setup` never takes non-fused Winograd forwards, and fixes the half algorithms.
        barred = (Algorithm.WINOGRAD_NONFUSED,) if direction is Direction.FORWARD else ()
        needs.append(workspace(conv, direction, device, limit=limit, exclude=barred))
        if half:
            sizes = algorithm_sizes(conv._replace(element_size=2, tensor_cores=True), direction, device)
            needs.append(Bounded.exactly(sizes.get(Algorithm.IMPLICIT_PRECOMP_GEMM, 0)))
    return Bounded.largest(needs)
