"""A session from its creation to its steady state."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from netfit.devices.context import Stack, context_cost
from netfit.errors import FileError, SettingError
from netfit.formats import Model
from netfit.formats.onnx.reader import root_cause
from netfit.formats.onnx.shapes import Resolved
from netfit.memory import HOST, HOST_OUTSIDE, OUTSIDE, Category, Phase, Pool, Trace
from netfit.memory.ort_arena import Arena
from netfit.runtimes.onnx_source import PRECISIONS, Frozen, Source, bind
from netfit.runtimes.ort import basic, extended, kernels
from netfit.runtimes.ort.graph import Graph
from netfit.runtimes.ort.importer import GraphImporter
from netfit.runtimes.ort.loading import Form, MallocEvent
from netfit.runtimes.ort.nchwc import NchwcTransformer, local_block
from netfit.runtimes.ort.options import DOUBLING, OrtSettings
from netfit.runtimes.ort.planner import Plan, plan
from netfit.runtimes.ort.process import DeviceMemory, HostProcess, TraceWriter, typical_load
from netfit.runtimes.ort.running import Frame, NoArena, Runner, Scratch
from netfit.runtimes.serving import LANES, shares
from netfit.units import KIB, MIB

# Resident sizes measured with ONNX Runtime 1.32.0 and NumPy 2.4 on Python 3.11, Linux and an AMD EPYC, by
# benchmarks/onnxruntime_accuracy.py's method.
_IMPORTS = 53 * MIB
_SESSION_CODE, _KERNEL_CODE = 9700 * KIB, 700 * KIB
_PER_RECORD, _PER_THREAD = 2 * KIB, 64 * KIB
_USUAL_THREADS = 4

_LATER_RUNS, _LATER_RUNS_WITHOUT_ARENA = 2, 4


class OptimizerConfig(NamedTuple):
    """All that decides the optimised graph, beside the model and its input."""

    bounds: Frozen
    precision: str
    level: int
    cpu: bool
    packs: bool
    block: int


@dataclass(frozen=True, eq=False)
class Program:
    """The optimised graph for one input shape."""

    inputs: Frozen
    resolved: Resolved
    graph: Graph
    loading: tuple[MallocEvent, ...]
    plan: Plan


@functools.lru_cache(maxsize=16)
def _compile(source: Source, inputs: Frozen, config: OptimizerConfig) -> Program:
    resolved = source.resolve(inputs, config.bounds)
    types = {PRECISIONS[source.precision]: PRECISIONS[config.precision]}
    graph = GraphImporter(source, resolved, types, folds=config.level > 0).build()
    passes: list[tuple[bool, Callable[[Graph], None]]] = [
        (config.level > 0, basic.optimise),
        (config.cpu, basic.widen_halves),
        (config.level > 1, functools.partial(extended.optimise, cpu=config.cpu)),
        (config.level > 2 and config.cpu, lambda each: NchwcTransformer(each, config.block).run()),
        (config.packs, kernels.pack_weights),
    ]
    for applies, rewrite in passes:
        for each in graph.with_subgraphs() if applies else ():
            rewrite(each)
    return Program(inputs, resolved, graph, tuple(graph.loading.events), plan(graph, cpu=config.cpu))


def input_sequence(model: Model[Any], settings: OrtSettings) -> list[tuple[Source, Frozen]]:
    """The graph and full shapes of the first input, then of each of `input_shapes`."""
    first = bind(model, settings.batch, settings.input)
    sequence = [first]
    ranks = {len(shape) for _, shape in first[1][:1]}
    for spec in settings.options.input_shapes or ():
        if isinstance(spec, Mapping):
            sequence.append(bind(model, None, spec))
        elif len(spec) in ranks and len(spec) > 1:  # A full shape brings its own batch.
            sequence.append(bind(model, spec[0], spec[1:]))
        else:
            sequence.append(bind(model, settings.batch, spec))
    if any(source.parameters != first[0].parameters for source, _ in sequence):
        raise SettingError("input_shapes: the model's weights fit one input size only; vary the batch alone")
    return sequence


class SessionReplay:
    """Makes the trace of loading a model and running each of its inputs several times.

    `observed` has the shapes that a real run on the first input settled.
    """

    def __init__(self, model: Model[Any], settings: OrtSettings, observed: Frozen = ()) -> None:
        self.settings, self.options, self.observed = settings, settings.options, observed
        options, cpu = settings.options, not settings.device.is_gpu
        packs = cpu and not options.disable_prepacking
        self.block = options.channel_block or local_block()
        config = OptimizerConfig(options.bounds, str(settings.precision), options.level, cpu, packs, self.block)
        sequence = input_sequence(model, settings)
        self.source = sequence[0][0]
        self.trace, self._threads = Trace(), options.intra_op_num_threads or _USUAL_THREADS
        self.lanes = shares(options.concurrency or 1, LANES)
        """For each thread that is replayed, how many requests it stands for."""
        self.arena: Arena | None = None
        self.run_ends: list[int] = []
        """The moment at which each input's last run ends."""
        try:
            compiled = {each: _compile(*each, config) for each in sequence[1:]}
            compiled[sequence[0]] = _compile(*sequence[0], config._replace(bounds=(*self.observed, *options.bounds)))
            self.programs = [compiled[each] for each in sequence]
            self.runner = self._load_on_cpu() if cpu else self._load_on_gpu()
            self._loaded = self._host.heap.resident, self.trace.live_bytes
            self._run_all()
        except (IndexError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            # Shape rules check only what they need, so a node may still lack an input or have an attribute awry.
            problem = f"has a node that ONNX Runtime would refuse ({root_cause(error)}); run onnx.checker on it"
            raise FileError(model.path or model.name, problem) from error

    def _start_host(self, outside: Pool) -> HostProcess:
        self.trace.add_baseline(_IMPORTS, "Python, NumPy and ONNX Runtime", outside)
        records = len(self.source.nodes) + len(self.source.weights)
        size = _SESSION_CODE + _PER_RECORD * records + _PER_THREAD * (self._threads - 1)
        self.trace.alloc(size, Category.OVERHEAD, None, "the session's code and records", outside)
        loading, malloc = self.programs[0].loading, self.options.malloc
        self._host = HostProcess(self.trace, typical_load(loading, malloc)[1], malloc, beside_gpu=outside.host)
        self._host.load(loading)
        return self._host

    @property
    def exhausted(self) -> bool:
        """Whether a run would stop with an allocation error."""
        return bool(self.arena and self.arena.exhausted)

    @property
    def host_growth(self) -> int:
        """About the host's peak above the imports, without building a timeline."""
        return _SESSION_CODE + self._host.writer.most_resident

    @property
    def run_growth(self) -> tuple[int, int]:
        """On the CPU, about what the runs add to the loaded session: resident bytes, and live ones."""
        writer, (resident, live) = self._host.writer, self._loaded
        return writer.most_resident - resident, writer.most_live - live

    def _load_on_cpu(self) -> Runner:
        host = self._start_host(OUTSIDE)
        if self.options.enable_cpu_mem_arena:
            self.arena = Arena(host.extend_arena, doubling=self.options.arena_extend_strategy == DOUBLING)
        scratch = functools.partial(kernels.cpu_scratch, threads=self._threads)
        return Runner(host.writer, self.arena or NoArena(host.heap), scratch, self.options.enable_mem_pattern)

    def _load_on_gpu(self) -> Runner:
        device, search = self.settings.device, str(self.options.cudnn_conv_algo_search)
        self.trace.add_baseline(context_cost(device, Stack.CUDNN), "CUDA context, cuDNN and cuBLAS")
        host = self._start_host(HOST_OUTSIDE)
        scratch = functools.cache(lambda op: [size] if (size := kernels.cuda_scratch(op, device, search)).high else [])
        self.arena, runner = self._copy_weights(self.trace, DeviceMemory(), scratch)
        host.unload()
        return runner

    def _copy_weights(self, trace: Trace, memory: DeviceMemory, scratch: Scratch) -> tuple[Arena, Runner]:
        """session_state.cc `FinalizeSessionStateImpl` takes each weight from the arena. Not measured on a GPU."""
        options = self.options
        doubling = options.arena_extend_strategy == DOUBLING
        arena = Arena(memory.allocate, doubling=doubling, limit=options.gpu_mem_limit, has_room=memory.has_room)
        runner = Runner(TraceWriter(trace, memory), arena, scratch, options.enable_mem_pattern)
        for weight, layer in self.programs[0].graph.loaded_weights().items():
            runner.take(weight.size, Category.WEIGHTS, layer, "weights")
        return arena, runner

    def completes_within(self, capacity: int) -> bool:
        """Whether loading and two runs of each input succeed on a GPU that has only `capacity` bytes for the arena."""
        arena, runner = self._copy_weights(Trace(), DeviceMemory(capacity), self.runner.scratch)
        runs = (self._run_once(runner, program) for program in self.programs for _ in range(2))
        return not any(arena.exhausted for run in runs for _ in run) and not arena.exhausted

    def _run_once(self, runner: Runner, program: Program) -> Iterator[object]:
        """Every request runs once, taking turns node by node on the one arena. Yields after each turn."""
        return itertools.zip_longest(*(self._request(runner, program, requests) for requests in self.lanes))

    def _request(self, runner: Runner, program: Program, requests: int) -> Iterator[None]:
        """A GPU gets a copy of the inputs for each run."""
        sizes = [tensor.size * requests for tensor in program.graph.inputs if self.settings.device.is_gpu]
        copies = [runner.take(size, Category.ACTIVATIONS, None, "input") for size in sizes]
        yield from Frame(runner, program.plan, requests).run_and_free()
        runner.give_back(copies)

    def _run_all(self) -> None:
        self.trace.begin(Phase.FIRST_RUN)
        if not self.settings.device.is_gpu:
            self.trace.alloc(_KERNEL_CODE, Category.OVERHEAD, None, "the session's code and records", OUTSIDE)
            for size, layer in self.programs[0].graph.loading.unread.values():
                self.trace.alloc(size, Category.WEIGHTS, layer, Form.MAPPED)
        if len(self.lanes) > 1:
            self._host.heap.enter_thread()
        later = _LATER_RUNS if self.arena else _LATER_RUNS_WITHOUT_ARENA
        for program in self.programs:
            self._run_input(program, later)
            self.run_ends.append(len(self.trace.events))
            later = 1

    def _run_input(self, program: Program, later: int) -> None:
        """The caller's arrays stay until the next input."""
        gpu, heap, writer = self.settings.device.is_gpu, self._host.heap, self._host.writer
        sizes = [tensor.size * requests for requests in self.lanes for tensor in program.graph.inputs]
        addresses = [heap.allocate(size) for size in sizes]
        arrays = [
            writer.write(*each, Category.ACTIVATIONS, None, "input") for each in zip(addresses, sizes, strict=True)
        ]
        for _ in range(1 + later):
            for _ in self._run_once(self.runner, program):
                pass
            if gpu:
                outputs = sum(self.lanes) * sum(tensor.size for tensor in program.plan.outputs)
                self.trace.briefly(outputs, Category.ACTIVATIONS, None, "output", HOST)
            self.trace.begin(Phase.STEADY)
        if len(self.run_ends) < len(self.programs) - 1:
            for address, array in zip(addresses, arrays, strict=True):
                heap.release(address)
                writer.erase(array)
