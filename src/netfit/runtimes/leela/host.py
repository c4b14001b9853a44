"""What Leela Zero holds in the host's memory: beside an OpenCL device, or alone with --cpu-only."""

from __future__ import annotations

import math

from netfit.bounds import Bounded
from netfit.formats.leela.network import Network
from netfit.memory import HOST, HOST_OUTSIDE, MAIN, OUTSIDE, Buffer, Category, Phase, Trace
from netfit.runtimes.leela.layout import FILTER, TILE, Layout, LeelaRole
from netfit.units import MIB

FLOAT_BYTES = 4
MEMORY_LIMIT = 5_200_000_000  # UCTSearch.h DEFAULT_MAX_MEMORY
_CACHE_SHARE = 10  # GTP.cpp cfg_max_cache_ratio_percent

_PROGRAM = Bounded(8, 4, 16) * MIB
"""Debian's 0.17-1+b2 on x86-64, --cpu-only: its peak less its buffers (`python -m benchmarks.leela_host`)."""
_DRIVER = Bounded(85, 40, 400) * MIB
"""For each GPU. The likely figure is Leela Zero's own (GTP.cpp get_base_memory); the range is assumed."""
_TEXT_PER_VALUE = Bounded(8, 5, 15)
"""Where there is no file: from '0.01 ' to '-0.0123456789 '."""
_NODE_BYTES, _POINTER_BYTES = 64, 8  # sizeof(UCTNode), sizeof(UCTNodePointer)


def replay_cpu(layout: Layout) -> Trace:
    trace = Trace()
    host = Host(trace, layout)
    host.load()
    trace.begin(Phase.FIRST_RUN)
    host.evaluate(1)
    trace.begin(Phase.STEADY)
    host.search()
    host.evaluate(layout.threads)
    return trace


def visit_bytes(network: Network) -> tuple[int, int]:
    """What a visit adds to the tree and to the cache, with the tenth that GTP.h add_overhead allows for the heap."""
    moves = network.points + 1
    tree = _NODE_BYTES + moves * _POINTER_BYTES
    cache = (moves + 1) * FLOAT_BYTES + 2 * _POINTER_BYTES  # NNCache.h ENTRY_SIZE
    return tree * 11 // 10, cache * 11 // 10


class Host:
    def __init__(self, trace: Trace, layout: Layout) -> None:
        self._trace, self._layout, self._network = trace, layout, layout.network
        on_gpu = layout.settings.device.is_gpu
        self._pool, self._outside = (HOST, HOST_OUTSIDE) if on_gpu else (MAIN, OUTSIDE)
        trace.add_baseline(_PROGRAM, "program", self._outside)
        if on_gpu:
            trace.add_baseline(_DRIVER * layout.settings.options.gpus, "OpenCL driver", HOST_OUTSIDE)

    def load(self) -> None:
        """Network.cpp load_network_file and initialize. An OpenCL build keeps these weights too, for its self-check."""
        text = self._read_text()
        kernels = []
        for index, layer in enumerate(self._network.layers):
            kernel = math.prod(layer.kernel)
            kernels.append(self._floats(kernel, Category.WEIGHTS, index, "weights"))
            self._floats(layer.parameters - kernel, Category.WEIGHTS, index, "biases, means and variances")
        self._trace.free(text)
        for index, plain in enumerate(kernels[: len(self._network.tower)]):
            self._floats(plain.size // FLOAT_BYTES // FILTER * TILE, Category.WEIGHTS, index, LeelaRole.FILTERS)
            self._trace.free(plain)
        # The heap may keep what those filters left: none of it in most runs, over half in some.
        freed = Bounded(0, 0, tower_filter_values(self._network) * FLOAT_BYTES)
        self._trace.alloc(freed, Category.SLACK, None, "freed filters", self._outside)

    def evaluate(self, threads: int) -> None:
        """CPUPipe.cpp forward, on each thread at once."""
        layout, network = self._layout, self._network
        transformed = TILE * layout.tiles * (layout.channels + network.filters)
        plane = network.filters * network.points
        buffers = [
            self._floats(threads * 3 * plane, Category.ACTIVATIONS, None, "activation buffers"),
            self._floats(threads * transformed, Category.WORKSPACE, None, "Winograd buffers"),
            self._floats(threads * plane, Category.WORKSPACE, None, "column buffer"),
        ]
        for buffer in buffers:
            self._trace.free(buffer)

    def search(self) -> None:
        """The tree and the cache, which share what the weights leave of the limit (GTP.cpp set_max_memory)."""
        visits = self._layout.settings.options.visits
        values = self._network.parameters + tower_filter_values(self._network) // FILTER * (TILE - FILTER)
        room = max(MEMORY_LIMIT - FLOAT_BYTES * values, 0)
        tree, cache = visit_bytes(self._network)
        for label, each, share in (("search tree", tree, 100 - _CACHE_SHARE), ("cache", cache, _CACHE_SHARE)):
            size = min(visits * each, room * share // 100)
            # Fewer moves are legal late in a game.
            self._trace.alloc(Bounded(size, size // 2, size), Category.OVERHEAD, None, label, self._pool)

    def _read_text(self) -> Buffer:
        known = self._network.text_bytes
        text = _TEXT_PER_VALUE * self._network.parameters if known is None else Bounded.exactly(known)
        # A stringstream doubles; as it last does, the old half and its copy are both resident.
        doubled = Bounded(*(1 << (size - 1).bit_length() for size in (text.likely, text.low, text.high)))
        self._trace.briefly(doubled, Category.WORKSPACE, None, "the file's text", self._pool)
        return self._trace.alloc(text, Category.WORKSPACE, None, "the file's text", self._pool)

    def _floats(self, count: int, category: Category, layer: int | None, label: str) -> Buffer:
        return self._trace.alloc(count * FLOAT_BYTES, category, layer, label, self._pool)


def tower_filter_values(network: Network) -> int:
    return sum(math.prod(layer.kernel) for layer in network.tower)
