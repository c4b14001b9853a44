"""One replay of Caffe: the trace, the layer table, and what is exact, modelled or unknown."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from math import prod

from netfit import limits
from netfit.errors import FileError, suggestion
from netfit.formats.caffe import Network
from netfit.formats.caffe.graph import Node, infer_shapes, is_stock
from netfit.formats.caffe.inputs import ASSUMED_CHANNELS, size_inputs
from netfit.formats.caffe.prototxt import Message
from netfit.formats.caffe.shapes import RULES
from netfit.runtimes import Layer, Replay
from netfit.runtimes.caffe import running
from netfit.runtimes.caffe.blobs import ELEMENT_BYTES, Memory
from netfit.runtimes.caffe.findings import ReplaySummary, explain
from netfit.runtimes.caffe.layers import Context
from netfit.runtimes.caffe.net import Net
from netfit.runtimes.caffe.options import CaffeSettings
from netfit.runtimes.caffe.sizing import SizedNet, assumes_channels, main_net, tested_nets
from netfit.units import format_names, format_shape


def replay(network: Network, settings: CaffeSettings) -> Replay:
    main = main_net(network, settings)
    nodes = main.nodes()
    memory = Memory(settings.device, bool(settings.options.cudnn))
    context = Context(memory, settings.training, settings.options.prefetch)
    block = main.instance.net.message
    net = Net(context, nodes, count(), block.get("force_backward", False))
    rows = _rows(net, main.batch)
    if not settings.training or (network.solver and "weights" in network.solver.message):
        running.read_weights(memory, net)
    all_nodes = [*nodes]
    if settings.optimizer in (None, "none"):
        running.run_passes(memory, net, backward=settings.training)
    else:
        tests = []
        for test in tested_nets(network, settings, main):
            test_nodes = test.nodes()
            tests.append(Net(context._replace(training=False), test_nodes, count(len(rows))))
            rows += [row._replace(name=f"{row.name} (TEST)", parameters=0, flops=0) for row in _rows(tests[-1], 1)]
            all_nodes += test_nodes
        content = network.solver.message if network.solver else Message(block.document, 0)
        running.Solver(memory, net, tests, str(settings.optimizer), content).run()
    if memory.gpu:
        memory.allow_for_rounding()
    logged = ELEMENT_BYTES * sum(prod(shape) for node in nodes for shape in node.tops if shape is not None)
    return Replay(
        memory.trace,
        rows,
        running.parameter_bytes(net) // ELEMENT_BYTES,
        figures={"memory_required_for_data": logged},
        exact=["parameters, blobs, layers' buffers and solver state" + ", by Caffe's source" * memory.gpu],
        modelled=_modelled(memory),
        unknown=[*_unknown(all_nodes), *_unread_files(all_nodes, context)],
        warnings=[*_warnings(main, nodes, all_nodes, net, settings), *_other_device(network, settings)],
        explain=partial(explain, ReplaySummary(settings, rows, len(nodes), logged, memory.handles)),
    )


def too_large(nodes: Sequence[Node]) -> Node | None:
    """The first node with a blob that Caffe cannot hold (blob.cpp Reshape)."""
    blobs = ((node, shape) for node in nodes for shape in (*node.tops, *node.params) if shape)
    return next((node for node, shape in blobs if prod(shape) > limits.DIMENSION), None)


def resized_parameters(before: Sequence[Node], after: Sequence[Node]) -> list[str]:
    return [new.layer.name for old, new in zip(before, after, strict=True) if old.known and old.params != new.params]


def _rows(net: Net, batch: int) -> list[Layer]:
    owned = dict.fromkeys(net.layers, 0)
    for layer, slot in net.owned:
        owned[layer] += layer.params[slot].data.size // ELEMENT_BYTES
    return [
        Layer(
            layer.spec.name or layer.spec.kind,
            layer.spec.kind,
            layer.node.tops[0] if layer.node.tops else (),
            parameters,
            layer.node.flops // batch if layer.node.known else None,
        )
        for layer, parameters in owned.items()
    ]


def _modelled(memory: Memory) -> list[str]:
    if not memory.gpu:
        return ["the program itself", "the weights file while it is parsed"]
    return ["the CUDA context", "the driver's rounding", *(["cuDNN's handles and workspaces"] if memory.cudnn else [])]


def _unknown(nodes: Sequence[Node]) -> Iterator[str]:
    kinds: dict[str, list[Node]] = {}
    for node in nodes:
        if not is_stock(node.layer):
            kinds.setdefault(node.layer.kind, []).append(node)
    for kind, found in list(kinds.items())[:20]:
        block = found[0].layer.message
        place = f"{block.document.file.name}:{block.document.line(block.start)}"
        names = format_names(dict.fromkeys(node.layer.name for node in found), 3)
        text = f"{place}: netfit has no rules for layer type {kind:.60} ({names}), so its own memory is left out."
        if (offer := suggestion(kind, RULES)).startswith("Did"):
            text += f" {offer}"
        yield text
    unsized = [
        top
        for node in nodes
        if not is_stock(node.layer)
        for top, shape in zip(node.layer.tops, node.tops, strict=True)
        if shape is None
    ]
    if unsized:
        yield (
            f"The shape of {format_names(dict.fromkeys(unsized), 3)} is not known, so the layers that depend on it are "
            f"left out too; give it with --input {unsized[0]}=NxCxHxW."
        )


def _unread_files(nodes: Sequence[Node], context: Context) -> Iterator[str]:
    names = dict.fromkeys(node.layer.name for node in nodes if node.layer.kind == "HDF5Data")
    if names and not context.memory.gpu and context.prefetch != 0:
        yield (
            f"HDF5Data ({format_names(names)}) holds one whole data file in memory; add the size of the largest, "
            "or use --set prefetch=0 to leave it out."
        )


def _warnings(
    main: SizedNet, nodes: Sequence[Node], all_nodes: Sequence[Node], net: Net, settings: CaffeSettings
) -> Iterator[str]:
    if main.sources and main.sources[0].blob in main.sizes and assumes_channels(main.sources[0], settings.input):
        yield (
            f"The channels of {main.sources[0].blob} are in its database; {ASSUMED_CHANNELS} are assumed. "
            "Give them with --input CxHxW."
        )
    if large := too_large(all_nodes):
        shape = max((shape for shape in (*large.tops, *large.params) if shape), key=prod)
        yield (
            f"Caffe would stop at {large.layer.name}: {format_shape(shape)} is over its limit of 2^31 - 1 values "
            "in one blob. Use a smaller batch or input."
        )
    if settings.training and not net.backward_layers and all(node.known for node in nodes):
        yield (
            "No layer runs backward, since no loss follows a layer that learns, so no layer's output has a gradient. "
            "For training, pass the train_val prototxt or the solver, not a deploy file."
        )
    if resized := _resized_by_settings(main, nodes):
        yield f"This input changes the parameters of {format_names(resized)}, so the file's trained weights won't load."


def _other_device(network: Network, settings: CaffeSettings) -> Iterator[str]:
    if settings.device.is_gpu and network.solver and network.solver.message.get("solver_mode") == "CPU":
        yield "The solver says solver_mode: CPU, but this estimate is for a GPU; use --device cpu for the CPU's."


def _resized_by_settings(main: SizedNet, nodes: Sequence[Node]) -> list[str]:
    if any(None in source.sizes or source.open_ended for source in main.sources):
        return []
    own = size_inputs(main.sources, None, main.batch)
    if own != main.sizes:
        with contextlib.suppress(FileError):
            return resized_parameters(infer_shapes([node.layer for node in nodes], own), nodes)
    return []
