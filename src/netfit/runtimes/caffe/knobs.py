"""What `fit` may turn in a Caffe job."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod

from netfit import limits
from netfit.collector import collector_paused
from netfit.errors import NetfitError
from netfit.formats.caffe import Network, geometry
from netfit.formats.caffe.graph import Node
from netfit.formats.caffe.sources import Source
from netfit.runtimes import Changes, Harm, Knob, Scale, Step
from netfit.runtimes.caffe.notes import resized_parameters, too_large
from netfit.runtimes.caffe.options import CaffeSettings
from netfit.runtimes.caffe.running import state_copies
from netfit.runtimes.caffe.sizing import SizedNet, cudnn_groups, main_net, tested_nets
from netfit.runtimes.knobs import divisors, thinned
from netfit.shapes import Shape
from netfit.units import format_names, format_shape

_MOST_STEPS = 32
_MOST_SIZES = 256
_FEWEST_ROIS = 32


@collector_paused()
def knobs(network: Network, settings: CaffeSettings) -> list[Knob]:
    main = main_net(network, settings)
    nodes = main.nodes()
    found = [
        _engine_knob(network, settings, main),
        _test_batch_knob(network, settings),
        _batch_knob(network, settings, nodes),
        _optimizer_knob(settings),
        _rois_knob(network, settings),
        _input_knob(network, settings, main, nodes),
    ]
    return [knob for knob in found if knob.steps]


@collector_paused()
def scales(network: Network, settings: CaffeSettings) -> list[Scale]:
    main, batch = main_net(network, settings), settings.batch or 1
    nodes = main.nodes()
    samples = main.batch // batch
    batches = _batches(network, settings, nodes)
    found = [Scale("batch", batches, lambda value: {"batch": value}, batch, lambda value: value * samples)]
    if sides := _sides(main):
        sizes = [each for each, _ in _input_sizes(network, settings, main, nodes, larger=True)]
        found.append(Scale("input", sizes, lambda value: _input_change(settings, main, value), sides))
    return found


def _built(network: Network, settings: CaffeSettings, changes: Changes) -> list[Node] | None:
    """The main net after `changes`, or None if Caffe could not build every net then."""
    changed = settings.changed(changes)
    try:
        main = main_net(network, changed)
        for test in tested_nets(network, changed, main):
            test.nodes()
        return main.nodes()
    except NetfitError:
        return None


def _batches(network: Network, settings: CaffeSettings, nodes: Sequence[Node]) -> Sequence[int]:
    """Up to Caffe's limit on one blob; just the present one if a layer such as a Reshape has it built in."""
    batch = settings.batch or 1
    other = _built(network, settings, {"batch": batch + 1})
    if other is None:
        return [batch]
    counts = [
        (prod(old), prod(new))
        for before, after in zip(nodes, other, strict=True)
        for old, new in zip(before.tops, after.tops, strict=True)
        if old and new and prod(new) > prod(old)
    ]
    most = min((batch + (limits.DIMENSION - old) // (new - old) for old, new in counts), default=batch)
    return range(1, max(most, 1) + 1)


def _smaller_batches(effective: int, batch: int) -> Sequence[int]:
    """Those that divide the effective batch, largest first."""
    return thinned(divisors(effective, below=batch)[::-1], _MOST_STEPS)


def _batch_knob(network: Network, settings: CaffeSettings, nodes: Sequence[Node]) -> Knob:
    batch = settings.batch or 1
    if any(node.layer.kind in ("LSTM", "RNN") for node in nodes):
        return Knob("batch", batch, ())  # the first axis is time
    if any(node.layer.kind == "RoIDataLayer" for node in nodes):
        return Knob("batch", batch, ())  # its samples are regions
    if settings.training:
        steps = list(_accumulating_steps(batch, batch * (settings.options.iter_size or 1), nodes))
    else:
        sizes = {
            *thinned(range(batch - 1, 0, -1), _MOST_STEPS),
            *(1 << power for power in range((batch - 1).bit_length())),
        }
        cost = "slower: {} at a time instead of " + str(batch)
        steps = [Step(size, {"batch": size}, Harm.TIME, cost.format(size)) for size in sorted(sizes, reverse=True)]
    return Knob("batch", batch, [step for step in steps if _built(network, settings, step.changes)], ordered=True)


def _accumulating_steps(batch: int, effective: int, nodes: Sequence[Node]) -> Iterator[Step]:
    normalizes = any(
        (node.layer.kind == "BatchNorm" and not node.layer.block("batch_norm_param").get("use_global_stats"))
        or (node.layer.kind == "BN" and not node.layer.block("bn_param").get("frozen"))
        for node in nodes
    )
    for size in _smaller_batches(effective, batch):
        passes = effective // size
        cost = f"slower: iter_size {passes} keeps the effective batch of {effective}"
        if passes <= limits.DIMENSION:
            note = f"; BatchNorm sees {size} at a time" if normalizes else ""
            yield Step(size, {"batch": size, "iter_size": passes}, Harm.TIME, cost + note)


def _test_batch_knob(network: Network, settings: CaffeSettings) -> Knob:
    batch = settings.options.test_batch or 1
    steps = [
        Step(size, {"test_batch": size}, Harm.TIME, f"slower tests: {batch // size} times the test_iter")
        for size in _smaller_batches(batch, batch)
        if _built(network, settings, {"test_batch": size})
    ]
    return Knob("test_batch", batch, steps, ordered=True)


def _engine_knob(network: Network, settings: CaffeSettings, main: SizedNet) -> Knob:
    present = settings.options.engine or "DEFAULT"
    helps = (
        settings.options.cudnn and present != "CAFFE" and cudnn_groups([main, *tested_nets(network, settings, main)])
    )
    step = Step("CAFFE", {"engine": "CAFFE"}, Harm.TIME, "may be slower: convolutions with groups run without cuDNN")
    return Knob("engine", present, [step] if helps else [])


def _rois_knob(network: Network, settings: CaffeSettings) -> Knob:
    rois = settings.options.rois or 0
    cost = "each image teaches less: {} regions" if settings.training else "may miss objects: {} proposals"
    counts = [rois >> halvings for halvings in range(1, rois.bit_length()) if rois >> halvings >= _FEWEST_ROIS]
    steps = [Step(each, {"rois": each}, Harm.RECIPE, f"{cost.format(each)} instead of {rois}") for each in counts]
    return Knob("rois", rois, [step for step in steps if _built(network, settings, step.changes)], ordered=True)


def _optimizer_knob(settings: CaffeSettings) -> Knob:
    present, gpu = settings.optimizer or "none", settings.device.is_gpu
    heavier = present != "none" and state_copies(present, gpu) > state_copies("sgd", gpu)
    step = Step("sgd", {"optimizer": "sgd"}, Harm.RECIPE, "another solver: retune base_lr and momentum")
    return Knob("optimizer", present, [step] if heavier else [], ordered=True)


def _input_knob(network: Network, settings: CaffeSettings, main: SizedNet, nodes: Sequence[Node]) -> Knob:
    """Only sizes that the file can state and, for inference, that its trained weights still suit."""
    sides = _sides(main)
    if not sides or not _states_sides(main.sources[0], sides):
        return Knob("input", sides, ())
    steps = []
    for size, resized in reversed(_input_sizes(network, settings, main, nodes, larger=False)):
        if size != sides and (settings.training or not resized):
            cost = f"less detail: {format_shape(size)} instead of {format_shape(sides)}"
            note = f"; {format_names(resized, 3)} must be trained afresh" if resized else ""
            steps.append(Step(size, _input_change(settings, main, size), Harm.RESOLUTION, cost + note))
    return Knob("input", sides, thinned(steps, _MOST_STEPS), ordered=True)


def _states_sides(source: Source, sides: Shape) -> bool:
    if source.layer.kind in ("Python", "RoIDataLayer") or source.placeholder:
        return True  # The user's own code sets them.
    if len(source.axes) < 4 or None in source.sizes[-2:]:
        return False
    return source.axes[-1] != source.axes[-2] or sides[0] == sides[1]  # one crop_size sets both


def _sides(main: SizedNet) -> Shape:
    """The main input's height and width, if it is an image."""
    shape = main.sizes.get(main.sources[0].blob, ()) if main.sources else ()
    return shape[-2:] if len(shape) >= 4 else ()


def _input_change(settings: CaffeSettings, main: SizedNet, sides: Shape) -> Changes:
    given, old = settings.input, _sides(main)
    if isinstance(given, Mapping):
        images = {name: shape[:-2] + sides for name, shape in given.items() if len(shape) > 2 and shape[-2:] == old}
        return {"input": {**given, **images}}
    return {"input": (given or ())[:-2] + sides}


def _input_sizes(
    network: Network, settings: CaffeSettings, main: SizedNet, nodes: Sequence[Node], *, larger: bool
) -> list[tuple[Shape, list[str]]]:
    """Sizes that Caffe can build, smallest first: whole strides from the present one, near its aspect ratio.

    Each comes with the layers whose parameters it changes.
    """
    sides, stride = _sides(main), _stride(nodes)
    long, step = max(sides), stride
    while long > _MOST_STEPS * step:
        step *= 2
    first, sizes = -((long - 1) // step), []
    for count in range(first, first + _MOST_SIZES if larger else 1):
        size = tuple(side + stride * round(count * step * side / long / stride) for side in sides)
        built = _built(network, settings, _input_change(settings, main, size)) if min(size) > 0 else None
        if built and count > 0 and too_large(built):
            break
        if built:
            sizes.append((size, resized_parameters(nodes, built)))
    return sizes


def _stride(nodes: Sequence[Node]) -> int:
    """The largest power of two by which the net's windows shrink an image on any path."""
    strides: dict[str, int] = {}
    for layer, bottoms, *_ in nodes:
        stride = max((strides[name] for name in layer.bottoms), default=1)
        if bottoms and layer.kind == "Pooling":
            stride *= max(geometry.pooling_window(layer, bottoms[0]).stride)
        elif bottoms and layer.kind in ("Convolution", "ConvolutionDepthwise", "DepthwiseConvolution", "Deconvolution"):
            own = max(geometry.convolution_window(layer, bottoms[0])[1].stride, default=1)
            stride = max(stride // own, 1) if layer.kind == "Deconvolution" else stride * own
        elif layer.kind == "Upsample":
            stride = max(stride // (layer.block("upsample_param").get("scale") or 2), 1)
        strides.update(dict.fromkeys(layer.tops, min(stride & -stride, 1 << 16)))
    return max(strides.values(), default=1)
