"""Settings put back where Caffe reads them: as edited files, or as lines that say what to edit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from netfit.errors import SettingError
from netfit.formats.caffe import Network
from netfit.formats.caffe.editing import Edit, edited, nested_edit, quoted
from netfit.formats.caffe.forks import IN_TEST, python_layers, rcnn
from netfit.formats.caffe.network import OPTIMIZERS, Solver
from netfit.formats.caffe.prototxt import Message
from netfit.formats.caffe.reader import find_net_file
from netfit.formats.caffe.sources import Axis, Source
from netfit.formats.caffe.wiring import wire
from netfit.runtimes.caffe.layers import PREFETCHING_KINDS
from netfit.runtimes.caffe.layers.data import DEFAULT_PREFETCH
from netfit.runtimes.caffe.options import CaffeSettings
from netfit.runtimes.caffe.sizing import SizedNet, cudnn_groups, main_net, tested_nets
from netfit.shapes import Shape
from netfit.units import format_names, format_shape

_AXES = ("batch", "channels", "height", "width")
_RCNN_DEFAULTS = {
    **{f"{phase}.SCALES": f"[{rcnn.LARGEST_IMAGE[0]}]" for phase in ("TRAIN", "TEST")},
    **{f"{phase}.MAX_SIZE": str(rcnn.LARGEST_IMAGE[1]) for phase in ("TRAIN", "TEST")},
    "TRAIN.IMS_PER_BATCH": "2",
    "TRAIN.BATCH_SIZE": str(IN_TEST.sampled),
    "TEST.RPN_POST_NMS_TOP_N": str(IN_TEST.proposed),
}


def rewrite(network: Network, settings: CaffeSettings, target: Path) -> dict[Path, bytes]:
    """The net at `target`; or the solver there, and beside it each net that changed or would not be found.

    What py-faster-rcnn keeps in its configuration goes in a .yml beside them.
    """
    edits, solver = _edits(network, settings), network.solver
    files = {}
    if keys := _rcnn_keys(main_net(network, settings), settings).items() - _RCNN_DEFAULTS.items():
        lines = [_phase(settings) + ":", *(f"  {key.partition('.')[2]}: {value}" for key, value in sorted(keys))]
        files[target.with_name(f"{target.stem}_config.yml")] = "".join(f"{line}\n" for line in lines).encode()
    if solver is None:
        return {target: edited(network.net.message.document, edits, target), **files}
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
    keys = _rcnn_keys(new, after).items() - _rcnn_keys(old, before).items()
    lines += [f"{key}: {value}  # in py-faster-rcnn's configuration" for key, value in sorted(keys)]
    if after.options.engine == "CAFFE" != before.options.engine:
        names = dict.fromkeys(layer.name for layer in cudnn_groups([new, *tested_nets(network, after, new)]))
        lines.append(f"engine: CAFFE  # in the convolution_param of {format_names(names, 3)}")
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


def _phase(settings: CaffeSettings) -> str:
    return "TRAIN" if settings.training else "TEST"


def _rcnn_keys(net: SizedNet, settings: CaffeSettings) -> dict[str, str]:
    """These settings as py-faster-rcnn's configuration names them; nothing for another net."""
    layers = [layer for layer in wire(net.instance) if layer.has_rules and layer.kind in rcnn.PYTHON_LAYERS]
    image = next(iter(net.sizes.values()), ())
    if not layers or len(image) != len(_AXES):
        return {}
    keys = {"SCALES": f"[{min(image[2:])}]", "MAX_SIZE": str(max(image[2:]))}
    if settings.options.rois:
        keys["BATCH_SIZE" if settings.training else "RPN_POST_NMS_TOP_N"] = str(settings.options.rois)
    if any(map(rcnn.brings_regions, layers)):
        keys["IMS_PER_BATCH"] = str(image[0])
    return {f"{_phase(settings)}.{key}": value for key, value in keys.items()}


def _shape_lines(old: SizedNet, new: SizedNet, phase: str) -> Iterator[str]:
    for source in (each for each in new.sources if each.layer.kind != "RoIDataLayer"):
        before, after = old.sizes.get(source.blob, ()), new.sizes.get(source.blob, ())
        changed = [axis for axis, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]]
        for axis in changed:
            field = source.axes[axis].field if axis < len(source.axes) else ""
            if field == "param_str" or not (field or axis):
                yield f"# make the batch of the {phase}layer {source.layer.name} {after[0]}"
            elif not field:
                yield f"# make the data for {source.blob} {format_shape(after[1:])}"
            elif source.placeholder and axis > 1:
                yield f"# reshape {source.blob} to at most {format_shape(after)} in your program"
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
    edits = _shape_edits([pair for pair in sized if pair[0].layer.kind != "RoIDataLayer"])
    if settings.options.engine == "CAFFE":
        edits += [Edit(layer.block("convolution_param"), "engine", "CAFFE") for layer in cudnn_groups(nets)]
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
        Edit(axis.block, axis.field, _as_written(axis.block, axis.field, size), axis.occurrence)
        for axis, size in wanted.items()
        if axis.block is not None and size != axis.size
    ]


def _as_written(block: Message, field: str, size: int) -> str:
    if field != "param_str":
        return str(size)
    return quoted(python_layers.with_argument(block.get(field), "batch_size", size))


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
