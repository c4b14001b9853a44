"""Numbers in a cfg that look mistyped, and that a replay with the likely value shows to cause much of the need."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from netfit.errors import FileError, located
from netfit.formats.darknet import network as ops
from netfit.formats.darknet.cfg import WarningLog, split_sections
from netfit.formats.darknet.shapes import image, infer_shapes
from netfit.memory import Timeline
from netfit.runtimes.darknet.options import deciding_head, own_random
from netfit.runtimes.darknet.process import replay_process
from netfit.runtimes.darknet.run import RunConfig
from netfit.runtimes.replay import Finding
from netfit.units import format_size

_MOST_REPLAYS = 3
_LEAST_SHARE = 0.25
"""Of what is requested, for a number to count as a cause."""

# What published networks stay within.
_LARGEST_KERNEL, _LARGEST_UPSAMPLE, _LARGEST_RANDOM, _LARGEST_ASPECT = 11, 8, 4, 5
_USUAL_BATCH, _USUAL_FILTERS, _USUAL_OUTPUTS = 256, 1024, 4096

_FIELD_OF_KEY = {"output": "outputs"}


class Suspect(NamedTuple):
    position: int | None
    """Of its layer; None for [net]."""
    key: str
    value: float
    meant: int


def mistyped_numbers(run: RunConfig, timeline: Timeline) -> Iterator[Finding]:
    suspects = itertools.chain(_net_suspects(run), _width_suspects(run.network), _window_suspects(run.network))
    need = max(timeline.requested)
    for suspect in heapq.nlargest(_MOST_REPLAYS, suspects, key=lambda each: each.value / each.meant):
        try:
            rest = max(Timeline(replay_process(_corrected(run, suspect), 0).trace).requested)
        except FileError:
            continue  # The network needs that number.
        if need - rest >= _LEAST_SHARE * need:
            yield _finding(run.network, suspect, need, rest)


def _finding(network: ops.Network, suspect: Suspect, need: int, rest: int) -> Finding:
    position, key, _, meant = suspect
    name = network.source.name
    section = split_sections(network.source, WarningLog(name))[0 if position is None else position + 1]
    message = (
        f"{section.quoted(key)} in {'[net]' if position is None else f'layer {position}'} looks mistyped. With "
        f"{key}={meant}, Darknet would request {format_size(rest)} in place of {format_size(need)}."
    )
    message = located(name, message, section.lines[key])
    return Finding("mistyped-number", message, need - rest, "Check that line.", replaces=("largest-category",))


def _slips(value: int) -> set[int]:
    """What gives `value` when a run of digits is typed once too often, or a stray digit gets in."""
    digits = str(value)
    cuts = itertools.combinations(range(len(digits) + 1), 2)
    kept = (digits[:i] + digits[j:] for i, j in cuts if j == i + 1 or digits[j:].startswith(digits[i:j]))
    return {int(each) for each in kept if each and each[0] != "0"}


def _is_power_of_two(value: int) -> bool:
    return value.bit_count() == 1


def _net_suspects(run: RunConfig) -> Iterator[Suspect]:
    """Only the file's own values, where they are in use."""
    net, first = run.network.net, run.shapes.input
    if first.c and (first.h, first.w) == (net.height, net.width):
        for key, side, other in (("height", first.h, first.w), ("width", first.w, first.h)):
            meant = min(_slips(side), key=lambda each: abs(each - other), default=0)
            if side >= _LARGEST_ASPECT * other and other <= 2 * meant <= 4 * other:
                yield Suspect(None, key, side, meant)
    if run.training and run.net.batch == net.batch > _USUAL_BATCH and not _is_power_of_two(net.batch):
        usual = [each for each in _slips(net.batch) if _is_power_of_two(each) and each >= run.net.subdivisions]
        yield from (Suspect(None, "batch", net.batch, each) for each in sorted(usual)[-1:])
    if (head := deciding_head(run.network)) and run.random == own_random(run.network) > _LARGEST_RANDOM:
        yield Suspect(head.position, "random", run.random, 1)


def _width_suspects(network: ops.Network) -> Iterator[Suspect]:
    """A width that no other layer has, and that is far the widest or not round. Before a head, it is the head's."""
    widths = {
        layer.position: ("filters", op.filters) if isinstance(op, ops.Conv) else ("output", op.outputs)
        for layer in network.layers
        if isinstance(op := layer.op, ops.Conv | ops.Connected) and not layer.fork
    }
    counts = Counter(width for _, width in widths.values())
    widest = heapq.nlargest(2, counts)
    for position, (key, width) in widths.items():
        head = network.layers[position + 1].op if position + 1 < len(network.layers) else None
        usual = _USUAL_FILTERS if key == "filters" else _USUAL_OUTPUTS
        if isinstance(head, ops.Head):
            if width > head.channels and head.channels in _slips(width):
                yield Suspect(position, key, width, head.channels)
        elif counts[width] == 1 and not _is_power_of_two(width):
            other = next((each for each in widest if each != width), 0)
            likely = [each for each in _slips(width) if each in counts or _is_power_of_two(each)]
            if likely and (width > max(2 * other, usual) or (width > 100 and width % 8)):
                yield Suspect(position, key, width, max(likely))
            elif other and width > 8 * max(other, usual):
                yield Suspect(position, key, width, other)


def _window_suspects(network: ops.Network) -> Iterator[Suspect]:
    for position, _, _, op, *_, fork in network.layers:
        if isinstance(op, ops.Conv) and not fork:
            if op.size > max(_LARGEST_KERNEL, *op.stride):
                yield Suspect(position, "size", op.size, int(str(op.size)[0]))
            elif op.padding > max(_LARGEST_KERNEL - 1, op.size):
                yield Suspect(position, "padding", op.padding, int(str(op.padding)[0]))
        elif isinstance(op, ops.Upsample) and op.stride > _LARGEST_UPSAMPLE and not _is_power_of_two(op.stride):
            yield Suspect(position, "stride", op.stride, int(str(op.stride)[0]))


def _corrected(run: RunConfig, suspect: Suspect) -> RunConfig:
    position, key, _, meant = suspect
    if key == "random":
        return replace(run, random=meant)
    if key == "batch":
        return replace(run, batch=meant // run.net.subdivisions * run.steps, net=run.net._replace(batch=meant))
    network, (channels, height, width, _) = run.network, run.shapes.input
    if position is None:
        first = image(channels, meant, width) if key == "height" else image(channels, height, meant)
        return replace(run, shapes=infer_shapes(network, first))
    layers = list(network.layers)
    op, changes = layers[position].op, {_FIELD_OF_KEY.get(key, key): meant}
    assert op is not None
    if key == "size" and isinstance(op, ops.Conv) and op.padding == op.size // 2:
        changes["padding"] = meant // 2
    layers[position] = layers[position]._replace(op=op._replace(**changes))  # type: ignore[arg-type]
    network = replace(network, layers=tuple(layers))
    return replace(run, network=network, shapes=infer_shapes(network, run.shapes.input))
