"""From a network and settings to the nets that Caffe would build, with every shape known."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from netfit.collector import collector_paused
from netfit.errors import SettingError
from netfit.formats.caffe import Network
from netfit.formats.caffe.forks.boxes import IN_TEST, IN_TRAINING, Boxes
from netfit.formats.caffe.forks.rcnn import brings_regions
from netfit.formats.caffe.graph import Node, infer_shapes, sources_of
from netfit.formats.caffe.inputs import Sizes, size_inputs, size_like, with_batch
from netfit.formats.caffe.network import Instance, LayerSpec
from netfit.formats.caffe.sources import Source
from netfit.formats.caffe.wiring import wire
from netfit.runtimes.caffe.options import CaffeOptions, CaffeSettings
from netfit.shapes import InputSpec

CROPS = 10
"""Four corners and the centre, each also mirrored (python/caffe/io.py oversample)."""


@dataclass(frozen=True)
class SizedNet:
    """A net in one state, with a shape for each input."""

    instance: Instance
    sources: Sequence[Source]
    sizes: Sizes
    boxes: Boxes = IN_TEST

    @property
    def batch(self) -> int:
        return (next(iter(self.sizes.values()), ()) or (1,))[0]

    def nodes(self) -> list[Node]:
        return infer_shapes(wire(self.instance), self.sizes, self.boxes)


def main_net(network: Network, settings: CaffeSettings) -> SizedNet:
    """The net that is run or trained."""
    instance = _in_state(network.instance(training=settings.training), settings.options)
    sources = sources_of(wire(instance), settings.input)
    sized = SizedNet(instance, sources, size_inputs(sources, settings.input, settings.batch), _boxes(settings))
    if settings.options.oversample:
        images = settings.batch or -(-sized.batch // CROPS)
        return replace(sized, sizes=with_batch(sized.sizes, CROPS * images))
    return sized


def _boxes(settings: CaffeSettings) -> Boxes:
    rois = settings.options.rois
    if settings.training:
        return IN_TRAINING._replace(sampled=rois or IN_TRAINING.sampled)
    return IN_TEST._replace(proposed=rois or IN_TEST.proposed)


def _rois(net: SizedNet, *, training: bool) -> int | None:
    """The number of regions that the option sets, if this net has one."""
    layers = [layer for layer in wire(net.instance) if layer.has_rules]
    layers = [layer for layer in layers if not (layer.bottoms and any(top in net.sizes for top in layer.tops))]
    if not training:
        return net.boxes.proposed if any(layer.kind == "ProposalLayer" for layer in layers) else None
    samples = any(layer.kind == "ProposalTargetLayer" or brings_regions(layer) for layer in layers)
    return net.boxes.sampled if samples else None


def tested_nets(network: Network, settings: CaffeSettings, main: SizedNet) -> list[SizedNet]:
    """The TEST nets that a solver keeps beside the one it trains."""
    if not (network.solver and settings.training and settings.optimizer != "none"):
        return []
    nets = []
    for instance in network.solver.tests:
        sources = sources_of(wire(instance))
        batch = main.batch if shares_input(sources, main) else settings.options.test_batch
        nets.append(SizedNet(instance, sources, size_like(sources, main.sources, main.sizes, batch)))
    return nets


def cudnn_groups(nets: Sequence[SizedNet]) -> list[LayerSpec]:
    """The convolutions with groups that the file leaves to cuDNN."""
    layers = ((layer, layer.block("convolution_param")) for net in nets for layer in wire(net.instance))
    return [
        layer
        for layer, block in layers
        if layer.kind == "Convolution" and block.get("group", 1) > 1 and block.get("engine") != "CAFFE"
        if max([block.get("hole", 1), *block.all("dilation")]) == 1
    ]


def shares_input(sources: Sequence[Source], main: SizedNet) -> bool:
    """Whether one layer feeds both nets, so that they have one batch size."""
    return bool(sources and main.sources) and sources[0].layer.message is main.sources[0].layer.message


@collector_paused()
def resolve(network: Network, settings: CaffeSettings) -> CaffeSettings:
    _refuse_misplaced(settings)
    options = settings.options
    if settings.device.is_gpu and options.cudnn is None:
        options = replace(options, cudnn=True)
    if settings.training:
        solver = network.solver
        settings = replace(settings, optimizer=settings.optimizer or (solver.optimizer if solver else "sgd"))
        options = replace(options, iter_size=options.iter_size or (solver.message.get("iter_size", 1) if solver else 1))
    main = main_net(network, settings)
    tests = [net for net in tested_nets(network, settings, main) if not shares_input(net.sources, main)]
    if options.test_batch and not tests:
        raise SettingError("test_batch: only a solver's TEST net with its own data layer has one; leave it out")
    if len({net.batch for net in tests}) == 1:
        options = replace(options, test_batch=tests[0].batch)
    rois = _rois(main, training=settings.training)
    if options.rois and not rois:
        raise SettingError("rois: no layer of this net proposes or samples regions in this mode; leave it out")
    options = replace(options, rois=rois)
    batch = main.batch // CROPS if options.oversample else main.batch
    if main.sources and not main.sizes:
        batch = settings.batch or main.sources[0].sizes[0] or 1
    return replace(settings, batch=batch, input=_input(main, settings.input), precision="fp32", options=options)


def _refuse_misplaced(settings: CaffeSettings) -> None:
    options = settings.options
    if options.cudnn and not settings.device.is_gpu:
        raise SettingError("cudnn: only a GPU uses cuDNN; leave it out, or name a GPU with --device")
    if options.engine and not (settings.device.is_gpu and options.cudnn is not False):
        raise SettingError("engine: only a build with cuDNN has a choice of engines; leave it out")
    if options.oversample and settings.training:
        raise SettingError("oversample: the ten crops are for inference; leave it out, or use --mode infer")
    if options.iter_size and not settings.training:
        raise SettingError("iter_size: only training has one; add --mode train, or leave it out")


def _input(net: SizedNet, given: InputSpec | None) -> InputSpec | None:
    """The input setting that gives these sizes again. Channels that were only assumed are left out."""
    if isinstance(given, Mapping):
        return net.sizes
    shape = net.sizes.get(net.sources[0].blob, ()) if net.sources else ()
    if len(shape) < 2:
        return None
    return shape[2:] if assumes_channels(net.sources[0], given) else shape[1:]


def assumes_channels(source: Source, given: InputSpec | None) -> bool:
    if isinstance(given, Mapping):
        return source.lacks_channels and source.blob not in given
    return (source.lacks_channels or source.open_ended) and (given is None or len(given) == 2)


def _in_state(instance: Instance, options: CaffeOptions) -> Instance:
    state = instance.state
    stages = tuple(each.strip() for each in options.stage.split(",")) if options.stage is not None else state.stages
    level = state.level if options.level is None else options.level
    return instance._replace(state=state._replace(level=level, stages=stages))
