"""The blocks of a module that could be checkpointed, and what each would save and cost."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from netfit.formats.pytorch.internals import own_parameters, submodules
from netfit.memory import Category
from netfit.runtimes.pytorch.checkpointing import runs_in_order
from netfit.runtimes.pytorch.recording import Recording, Visit

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

WHOLE_PASS = 10_000
"""Work is counted in whole parts, so that equal blocks tie."""

_SHORTEST_RUN = 4
"""A run keeps its input and its output, so one layer with its activation saves nothing."""

_FLOPS_PER_BYTE = 20
"""Recomputing a byte of output costs about as long as this much arithmetic: a GPU's speed over its bandwidth."""


class CheckpointBlock(NamedTuple):
    name: str
    """As `checkpoint_blocks` takes it."""
    saved: int
    """Bytes that it keeps for the backward pass, beside its output."""
    work: int
    """Its part of a forward pass, of which the whole is `WHOLE_PASS`."""
    members: Sequence[str]


def find_blocks(template: nn.Module, recording: Recording, batch: int) -> list[list[CheckpointBlock]]:
    """Ways to cut a module into blocks that keep something, each in the order in which they run.

    The finest comes first, then whole units, then the module's own children. Small blocks leave little to recompute at
    once, and large ones keep fewer outputs, so either can win.
    """
    visits = {visit.name: visit for visit in recording.visits}
    kept, work = _by_submodule(recording, batch)
    cuts: list[list[CheckpointBlock]] = []
    for takes_apart in (_is_stack, _holds_units, _is_never_called):
        blocks = []
        for name, members in _candidates("", template, visits, takes_apart):
            first, last = visits[members[0]], visits[members[-1]]
            saved = sum(kept[member] for member in members) - last.output_bytes
            if first.order is not None and not first.changes_input and saved > 0:
                share = WHOLE_PASS * sum(work[member] for member in members) // work[""]
                blocks.append(CheckpointBlock(name, saved, share, members))
        blocks.sort(key=lambda block: visits[block.members[0]].order or 0)
        cuts += [blocks] * bool(blocks and blocks not in cuts)
    return cuts


def _by_submodule(recording: Recording, batch: int) -> tuple[Counter[str], Counter[str]]:
    """Bytes kept when the backward pass begins, and the work of the forward pass, each counting all that is inside."""
    moment = recording.first_backward or 0
    own_kept: Counter[int] = Counter()
    own_work = Counter({index: (layer.flops or 0) * batch for index, layer in enumerate(recording.layers)})
    for buffer in recording.trace.buffers:
        if buffer.start < moment and buffer.category is Category.ACTIVATIONS and buffer.layer is not None:
            own_kept[buffer.layer] += buffer.size * (buffer.end >= moment)
            own_work[buffer.layer] += buffer.size * _FLOPS_PER_BYTE
    kept: Counter[str] = Counter()
    work: Counter[str] = Counter()
    for index, layer in enumerate(recording.layers):
        parts = layer.name.split(".")
        for depth in range(len(parts) + 1):
            kept[".".join(parts[:depth])] += own_kept[index]
            work[".".join(parts[:depth])] += own_work[index]
    return kept, work


def _candidates(
    name: str, module: nn.Module, visits: Mapping[str, Visit], takes_apart: Callable[[nn.Module], bool]
) -> Iterator[tuple[str, Sequence[str]]]:
    """Each block's name and its submodules: the repeated units of a network, and runs of a plain stack of layers."""
    children = [(f"{name}.{key}".lstrip("."), child) for key, child in submodules(module).items() if child is not None]
    if any(path not in visits for path, _ in children):
        children = [(path, child) for path, child in children if path in visits]  # The others are used twice.
    elif runs_in_order(module) and not any(submodules(child) for _, child in children):
        yield from _runs(name, [visits[path] for path, _ in children])
    for path, child in children:
        if takes_apart(child):
            yield from _candidates(path, child, visits, takes_apart)
        elif submodules(child):
            yield path, [path]


def _is_stack(module: nn.Module) -> bool:
    """Whether it holds repeated units or a long run of layers."""
    is_long = runs_in_order(module) and sum(bool(own_parameters(child)) for child in module.children()) > 3
    return is_long or _holds_units(module)


def _is_never_called(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward


def _holds_units(module: nn.Module) -> bool:
    if _is_never_called(module):
        return True
    for container in module.modules():
        units = Counter(type(child) for child in container.children() if submodules(child))
        if isinstance(container, _CONTAINERS) and any(_repeats(kind, count) for kind, count in units.items()):
            return True
    return False


def _repeats(kind: type[nn.Module], count: int) -> bool:
    """Two or three small sequences, such as convolution, norm and activation, are the parts of one unit."""
    return count > (3 if kind.forward is nn.Sequential.forward else 1)


def _runs(name: str, layers: Sequence[Visit]) -> Iterator[tuple[str, Sequence[str]]]:
    """About the square root of their number, which keeps least (Chen et al., 2016), each starting at a weight."""
    starts = [0]
    for position, layer in enumerate(layers):
        if layer.parameters and position - starts[-1] >= max(math.isqrt(len(layers)), _SHORTEST_RUN):
            starts.append(position)
    for start, stop in pairwise([*starts, len(layers)]):
        if stop - start > 1:
            yield f"{name}.{start}-{stop - 1}".lstrip("."), [layer.name for layer in layers[start:stop]]
