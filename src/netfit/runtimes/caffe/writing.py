"""Settings put back where Caffe reads them: as edited files, or as lines that say what to edit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from netfit.errors import SettingError
from netfit.formats.caffe import Network
from netfit.formats.caffe.editing import Edit, edited, nested_edit, quoted
from netfit.formats.caffe.inputs import Axis, Source
from netfit.formats.caffe.network import OPTIMIZERS, Solver
from netfit.formats.caffe.reader import find_net_file
from netfit.runtimes.caffe.layers import PREFETCHING_KINDS
from netfit.runtimes.caffe.layers.data import DEFAULT_PREFETCH
from netfit.runtimes.caffe.options import CaffeSettings
from netfit.runtimes.caffe.sizing import SizedNet, main_net, tested_nets
from netfit.shapes import Shape
from netfit.units import format_shape

_AXES = ("batch", "channels", "height", "width")


def rewrite(network: Network, settings: CaffeSettings, target: Path) -> dict[Path, bytes]:
    """The net at `target`; or the solver there, and beside it each net that changed or would not be found."""
    edits, solver = _edits(network, settings), network.solver
    if solver is None:
        return {target: edited(network.net.message.document, edits, target)}
    files = {}
    for number, (written, net) in enumerate(solver.files.items()):
        document, found = net.message.document, find_net_file(written, target)
        if found and found.samefile(document.file.name) and all(edit.block.document is not document for edit in edits):
            continue
        path = target.with_name(f"{target.stem}_net{number + 1 if number else ''}{target.suffix}")
        files[path] = edited(document, edits, path)
        for field in ("net", "train_net", "test_net"):
            places = [place for place, value in enumerate(solver.message.all(field)) if value == written]
            edits += [Edit(solver.message, field, quoted(path.as_posix()), place) for place in places]
    return {target: edited(solver.message.document, edits, target), **files}


def instructions(network: Network, before: CaffeSettings, after: CaffeSettings) -> list[str]:
    old, new = main_net(network, before), main_net(network, after)
    lines = list(_shape_lines(old, new, ""))
    for pair in zip(tested_nets(network, before, old), tested_nets(network, after, new), strict=False):
        lines += _shape_lines(*pair, "TEST ")
    if after.training:
        if after.options.iter_size != before.options.iter_size:
            lines.append(f"iter_size: {after.options.iter_size}  # in the solver")
        if after.optimizer != before.optimizer and after.optimizer in OPTIMIZERS:
            lines.append(f'type: "{OPTIMIZERS[after.optimizer]}"  # in the solver')
    if network.solver:
        done = _test_iter_edits(network.solver, _tests(network, before, old))
        wanted = _test_iter_edits(network.solver, _tests(network, after, new))
        lines += [f"test_iter: {edit.text}  # in the solver" for edit in wanted if edit not in done]
    return list(dict.fromkeys(lines))


def _shape_lines(old: SizedNet, new: SizedNet, phase: str) -> Iterator[str]:
    for source in new.sources:
        before, after = old.sizes.get(source.blob, ()), new.sizes.get(source.blob, ())
        changed = [axis for axis, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]]
        for axis in changed:
            field = source.axes[axis].field if axis < len(source.axes) else ""
            if not field:
                yield f"# make the data for {source.blob} {format_shape(after[1:])}"
            elif field in ("dim", "input_dim"):
                role = _AXES[axis] if len(after) == len(_AXES) or not axis else f"axis {axis}"
                yield f"{field}: {after[axis]}  # the {role} of input {source.blob}"
            else:
                yield f"{field}: {after[axis]}  # in the {phase}layer {source.layer.name}"


def _tests(network: Network, settings: CaffeSettings, main: SizedNet) -> list[SizedNet]:
    """The solver's test nets that these settings are about."""
    return tested_nets(network, settings, main) if settings.training else [main]


def _edits(network: Network, settings: CaffeSettings) -> list[Edit]:
    main = main_net(network, settings)
    nets = [main, *tested_nets(network, settings, main)]
    sized = [(source, net.sizes[source.blob]) for net in nets for source in net.sources if source.blob in net.sizes]
    edits = _shape_edits(sized)
    if depth := settings.options.prefetch:
        edits += _prefetch_edits([source for source, _ in sized], depth)
    if network.solver:
        edits += _test_iter_edits(network.solver, _tests(network, settings, main))
        if settings.training:
            edits += _solver_edits(network.solver, settings)
    return edits


def _shape_edits(sized: Sequence[tuple[Source, Shape]]) -> list[Edit]:
    """Sizes that only a database knows have no place in the file, and are passed over."""
    wanted: dict[Axis, int] = {}
    for source, shape in sized:
        if len(shape) != len(source.axes) and not source.open_ended:
            raise SettingError(f"write: {source.blob} would have another number of axes; edit its shape by hand")
        for axis, size in zip(source.axes, shape, strict=False):
            if axis.block is None and axis.size not in (None, size):
                raise SettingError(f"write: no field of layer {source.layer.name} can make it {format_shape(shape)}")
            if axis.block is not None and wanted.setdefault(axis, size) != size:
                raise SettingError(
                    f"write: one {axis.field} of layer {source.layer.name} cannot be both {wanted[axis]} and {size}; "
                    "choose an input that the layer can state"
                )
    return [
        Edit(axis.block, axis.field, str(size), axis.occurrence)
        for axis, size in wanted.items()
        if axis.block is not None and size != axis.size
    ]


def _prefetch_edits(sources: Sequence[Source], depth: int) -> Iterator[Edit]:
    for layer in dict.fromkeys(source.layer for source in sources if source.layer.kind in PREFETCHING_KINDS):
        block = layer.block("data_param")
        if depth != block.get("prefetch", DEFAULT_PREFETCH):
            yield nested_edit(layer.message, "data_param", "prefetch", str(depth))


def _test_iter_edits(solver: Solver, tests: Sequence[SizedNet]) -> list[Edit]:
    """Each test still covers at least the samples that it did."""
    edits = []
    for place, (runs, net) in enumerate(zip(solver.message.all("test_iter"), tests, strict=False)):
        own = net.sources[0].sizes[0] if net.sources and net.sources[0].axes else None
        if own and own != net.batch:
            edits.append(Edit(solver.message, "test_iter", str(-(-runs * own // net.batch)), place))
    return edits


def _solver_edits(solver: Solver, settings: CaffeSettings) -> Iterator[Edit]:
    block, optimizer = solver.message, settings.optimizer
    if settings.options.iter_size != block.get("iter_size", 1):
        yield Edit(block, "iter_size", str(settings.options.iter_size))
    if optimizer in OPTIMIZERS and optimizer != solver.optimizer:
        old = "solver_type" in block
        yield (
            Edit(block, "solver_type", optimizer.upper()) if old else Edit(block, "type", quoted(OPTIMIZERS[optimizer]))
        )
        if optimizer in ("adagrad", "rmsprop") and block.get("momentum"):  # include/caffe/sgd_solvers.hpp refuses it
            yield Edit(block, "momentum", "0")
