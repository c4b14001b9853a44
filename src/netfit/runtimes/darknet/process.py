"""The sequence that each Darknet command follows (detector.c, classifier.c, rnn.c)."""

from __future__ import annotations

from dataclasses import dataclass

from netfit.bounds import Bounded
from netfit.devices.context import Stack, context_cost
from netfit.devices.driver import page_tails
from netfit.formats.darknet import network as ops
from netfit.formats.darknet.shapes import NetworkShapes
from netfit.memory import HOST_OUTSIDE, OUTSIDE, Buffer, Category, Phase, Trace
from netfit.runtimes.darknet.loaded import LoadedNetwork, validation_run
from netfit.runtimes.darknet.roles import FLOAT, Request, Role
from netfit.runtimes.darknet.run import RunConfig
from netfit.units import MIB

_PROGRAM = Bounded(7, 2, 10) * MIB
"""The CPU build without OpenCV, resident above its requests: 5 to 7 MB on x86-64 Linux where all were written."""


@dataclass(frozen=True)
class Process:
    """A finished replay."""

    trace: Trace
    network: LoadedNetwork
    validation_bytes: int
    """What -map's copy leaves behind."""


def replay_process(run: RunConfig, parameters: int) -> Process:
    trace = Trace()
    if run.gpu:
        trace.add_baseline(context_cost(run.device, Stack.CUDNN if run.cudnn else Stack.CUDA), "CUDA context")
        trace.alloc(FLOAT * parameters, Category.WEIGHTS, None, "host copy of the weights", HOST_OUTSIDE)
    else:
        trace.add_baseline(_PROGRAM, "the program")
    before = trace.live_bytes
    if run.map:
        LoadedNetwork(trace, validation_run(run)).discard_layers()
    validation_bytes = trace.live_bytes - before
    network = LoadedNetwork(trace, run)
    if run.training:
        _train(network)
    else:
        _infer(network)
    return Process(trace, network, validation_bytes)


def step_requests(run: RunConfig, shapes: NetworkShapes) -> list[Request]:
    """One mini-batch of images and labels (network_kernels.cu `forward_backward_network_gpu`)."""
    last = shapes.layers[-1].layer.op
    if isinstance(last, ops.Head | ops.Contrastive):
        labels = 6 * last.max_boxes
    elif isinstance(last, ops.Detection):
        labels = last.side**2 * (1 + last.coords + last.classes)
    else:
        labels = shapes.layers[-1].output.size
    return [(Role.INPUT, FLOAT * run.batch * shapes.input.size), (Role.LABELS, FLOAT * run.batch * labels)]


def _infer(network: LoadedNetwork) -> None:
    run = network.run
    _add_page_rounding(network)
    if run.entry == "classifier":
        # network.c `set_batch_network`
        network.drop(None, [Role.WORKSPACE])
        network.add_workspace(always=True)
    if run.entry != "rnn":
        network.fuse()
    network.trace.begin(Phase.FIRST_RUN)
    network.run_half(network.shapes.layers, run.batch // run.steps)
    if not run.gpu:
        _copy_outputs(network, ("region",))


def _train(network: LoadedNetwork) -> None:
    run, trace = network.run, network.trace
    rounding = _add_page_rounding(network)
    trace.begin(Phase.FIRST_RUN)
    if resized := run.resized():
        trace.free(rounding)
        network.resize(resized)
        _add_page_rounding(network)
    step = step_requests(run, network.shapes)
    _queue_images(network, sum(size for _, size in step))
    if run.gpu:
        network.add(None, step)
        network.run_half(network.shapes.layers[: network.frozen], run.batch)
    else:
        _step_on_cpu(network, step)
    trace.begin(Phase.STEADY)
    if not run.gpu:
        _step_on_cpu(network, step)
    if run.net.loss_scale != 1:
        network.run_half(network.shapes.layers, run.batch)
    if run.net.adversarial_lr and run.gpu:
        trace.briefly(step[0][1], Category.GRADIENTS, None, "input gradient")


def _step_on_cpu(network: LoadedNetwork, step: list[Request]) -> None:
    """network.c `train_network_waitkey`."""
    network.add(None, step)
    _copy_outputs(network, ("region", "yolo", "gaussian_yolo"))
    network.drop(None, [Role.INPUT, Role.LABELS])


def _copy_outputs(network: LoadedNetwork, kinds: tuple[str, ...]) -> None:
    """A region reorders its output through a copy (blas.c `flatten`); the yolo losses copy their gradient."""
    for sized in network.shapes.layers:
        if sized.layer.kind in kinds:
            index = sized.layer.position
            network.trace.briefly(network.area(index), Category.WORKSPACE, index, Role.SCRATCH)


def _queue_images(network: LoadedNetwork, mini_batch_bytes: int) -> None:
    """The host holds the batch in training and the next one as it loads. Decoding them is unmeasured."""
    run = network.run
    if run.entry != "rnn":
        queue = Bounded(2, 1, 4) * (mini_batch_bytes * run.net.subdivisions)
        network.trace.alloc(queue, Category.OVERHEAD, None, "queued images", HOST_OUTSIDE if run.gpu else OUTSIDE)


def _add_page_rounding(network: LoadedNetwork) -> Buffer:
    """Large buffers take whole pages. Whether the driver reuses their tails is unmeasured, so the least is 0."""
    groups = [*network.held, network.shared, network.staging] if network.run.gpu else []
    tails = page_tails([each.size for held in groups for each in held if not each.pool.host])
    return network.trace.alloc(Bounded(tails, 0, tails), Category.SLACK, None, "driver rounding", OUTSIDE)
