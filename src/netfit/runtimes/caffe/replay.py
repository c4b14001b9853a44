"""One replay of Caffe: the trace, the layer table, and what is exact, modelled or unknown."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import count
from math import prod

from netfit.collector import collector_paused
from netfit.errors import FileError
from netfit.formats.caffe import Network, forks
from netfit.formats.caffe.graph import Node, infer_shapes
from netfit.formats.caffe.prototxt import Message
from netfit.runtimes import Layer, Replay
from netfit.runtimes.caffe import notes, running
from netfit.runtimes.caffe.blobs import ELEMENT_BYTES, Memory
from netfit.runtimes.caffe.findings import ReplaySummary, explain
from netfit.runtimes.caffe.layers import Context
from netfit.runtimes.caffe.net import Net
from netfit.runtimes.caffe.options import CaffeSettings
from netfit.runtimes.caffe.sizing import SizedNet, main_net, tested_nets

_BOX_LIST_KINDS = ("DetectionOutput", "MultiBoxLoss")


@collector_paused()
def replay(network: Network, settings: CaffeSettings) -> Replay:
    main = main_net(network, settings)
    nodes = main.nodes()
    memory = Memory(settings.device, bool(settings.options.cudnn))
    context = Context(memory, settings.training, settings.options.prefetch, settings.options.engine == "CAFFE")
    block = main.instance.net.message
    net = Net(context, nodes, count(), block.get("force_backward", False))
    rows = _rows(net, main.batch)
    if not settings.training or (network.solver and "weights" in network.solver.message):
        running.read_weights(memory, net)
    all_nodes = [*nodes]
    solver = network.solver.message if network.solver else Message(block.document, 0)
    if settings.optimizer in (None, "none"):
        running.run_passes(memory, net, backward=settings.training)
    else:
        tests = []
        for test in tested_nets(network, settings, main):
            test_nodes = test.nodes()
            tests.append(Net(context._replace(training=False), test_nodes, count(len(rows))))
            rows += [row._replace(name=f"{row.name} (TEST)", parameters=0, flops=0) for row in _rows(tests[-1], 1)]
            all_nodes += test_nodes
        running.Solver(memory, net, tests, str(settings.optimizer), solver).run()
    if memory.gpu:
        memory.allow_for_rounding()
    kinds = {node.layer.kind for node in all_nodes if node.known}
    forked = not kinds.isdisjoint(forks.KINDS)
    logged = _logged_bytes(_at_load(main, nodes) if forked else nodes)
    return Replay(
        memory.trace,
        rows,
        running.parameter_bytes(net) // ELEMENT_BYTES,
        figures={"memory_required_for_data": logged},
        exact=["parameters, blobs, layers' buffers and solver state" + ", by Caffe's source" * (memory.gpu or forked)],
        modelled=[*_modelled(memory), *(f"{kind}'s lists of boxes" for kind in _BOX_LIST_KINDS if kind in kinds)],
        unknown=notes.unknown(main, all_nodes, context, settings),
        warnings=[*notes.warnings(main, nodes, all_nodes, net, settings), *notes.solver_warnings(network, settings)],
        explain=partial(
            explain, ReplaySummary(settings, rows, len(nodes), logged, memory.handles, running.first_test(solver))
        ),
    )


def _at_load(main: SizedNet, nodes: Sequence[Node]) -> Sequence[Node]:
    """The shapes before a detector has any boxes. A net that spells out their number has no others."""
    try:
        return infer_shapes([node.layer for node in nodes], main.sizes, forks.AT_LOAD)
    except FileError:
        return nodes


def _logged_bytes(nodes: Sequence[Node]) -> int:
    return ELEMENT_BYTES * sum(prod(shape) for node in nodes for shape in node.tops if shape is not None)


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
