"""One process from import to steady state: load the model, then run minibatches of one size."""

from __future__ import annotations

from operator import itemgetter

from netfit.bounds import Bounded
from netfit.devices.context import Stack, context_cost
from netfit.formats.cntk.network import CONSTANT, INPUT, PARAMETER, Network
from netfit.formats.cntk.shapes import has_free_input
from netfit.memory import HOST, HOST_OUTSIDE, MAIN, OUTSIDE, Category, Phase, Pool, Trace
from netfit.runtimes.cntk import cpu, gpu
from netfit.runtimes.cntk.compiled import CompiledNetwork, minibatch_of, size_of
from netfit.runtimes.cntk.options import CntkSettings
from netfit.units import KIB, MIB

VALUES = "values and gradients"

LEARNER_COPIES = {
    "sgd": 0,
    "momentum_sgd": 1,
    "nesterov": 1,
    "adagrad": 1,
    "adadelta": 2,
    "adam": 2,
    "fsadagrad": 2,
    "rmsprop": 3,
    "none": 0,
}
"""Copies of the parameters that each learner keeps (CNTKv2LibraryDll/Learner.cpp), as counted in live allocations."""

# Resident memory that no matrix accounts for, from cntk 2.7.post2 on Python 3.6, Linux and an AMD EPYC.
# `python -m benchmarks.cntk_accuracy` measures such processes again.
_IMPORTED = Bounded(62 * MIB, 50 * MIB, 80 * MIB)
_LOADER_CODE, _LOADED_NODE = 5 * MIB // 2, 9 * KIB
_RUNNER_CODE, _RUNNING_NODE = 6 * MIB, 4 * KIB
_TRAINING_RECORDS = 5


def trace_process(model: Network, compiled: CompiledNetwork, settings: CntkSettings) -> Trace:
    trace, on_gpu = Trace(), settings.device.is_gpu
    host, outside = (HOST, HOST_OUTSIDE) if on_gpu else (MAIN, OUTSIDE)
    trace.add_baseline(_IMPORTED, "Python, NumPy and CNTK", outside)
    if on_gpu:
        trace.add_baseline(context_cost(settings.device, Stack.CUDNN), "CUDA context")
    trace.alloc(_about(_LOADER_CODE + _LOADED_NODE * len(model.nodes)), Category.OVERHEAD, None, "the graph", outside)
    weights = [(layer, size_of(tensor)) for layer, tensor in compiled.leaves(PARAMETER, CONSTANT)]
    _load(trace, weights, host)

    trace.begin(Phase.FIRST_RUN)
    # Each weight's node is made with a matrix of its own, then pointed at the weight (CompositeFunction::GetNode).
    trace.briefly(max((size for _, size in weights), default=0), Category.WEIGHTS, None, "a weight's first matrix")
    if settings.optimizer:
        _add_learner(trace, compiled, settings, settings.optimizer)
    records = _RUNNER_CODE + _RUNNING_NODE * len(model.nodes) * (_TRAINING_RECORDS if settings.training else 1)
    trace.alloc(_about(records), Category.OVERHEAD, None, "code and records of the run", outside)
    _run(trace, compiled, settings, host)
    if on_gpu:
        gpu.allocate_tables(trace, compiled)
    else:
        cpu.allocate(trace, compiled, settings)

    trace.begin(Phase.STEADY)
    if on_gpu and not has_free_input(model):  # CNTK never tunes for an input whose size may change.
        gpu.autotune(trace, compiled, settings)
    return trace


def _about(size: int) -> Bounded:
    return Bounded(size, size // 2, 2 * size)


def _load(trace: Trace, weights: list[tuple[int | None, int]], host: Pool) -> None:
    """The whole file is parsed, and each weight then copied out of it (Variable::Deserialize)."""
    parsed = trace.alloc(sum(size for _, size in weights), Category.WEIGHTS, None, "the parsed file", host)
    for layer, size in weights:
        trace.alloc(size, Category.WEIGHTS, layer, "weights")
    trace.free(parsed)


def _add_learner(trace: Trace, compiled: CompiledNetwork, settings: CntkSettings, learner: str) -> None:
    copies = LEARNER_COPIES[learner] or int(learner == "sgd" and bool(settings.options.momentum))
    # On a GPU these two also keep room for their average multiplier.
    copies += settings.device.is_gpu and learner in ("adagrad", "rmsprop")
    for layer, tensor in compiled.leaves(PARAMETER):
        trace.alloc(copies * size_of(tensor), Category.OPTIMIZER, layer, "learner state")


def _run(trace: Trace, compiled: CompiledNetwork, settings: CntkSettings, host: Pool) -> None:
    """Data is copied on its way in, from the caller's array to a Value to the node, and the same way back."""
    minibatch = minibatch_of(settings)
    for layer, tensor in compiled.leaves(INPUT):
        size = size_of(tensor, minibatch)
        trace.alloc(size, Category.ACTIVATIONS, layer, "the caller's input", host)
        trace.alloc(2 * size, Category.ACTIVATIONS, layer, "input")
    largest = 0
    for requests in compiled.matrices:
        # A matrix only grows, so it is as large as the largest of its requests, whose layer it is charged to.
        size, request = max(((size_of(each.tensor, minibatch), each) for each in requests), key=itemgetter(0))
        trace.alloc(size, request.category, compiled.layer_of.get(request.node), VALUES)
        largest = max(largest, size if request.category is Category.ACTIVATIONS else 0)
    # The pool's sort is not stable, and other orders of equal requests can open a matrix more than this one.
    trace.alloc(Bounded(largest // 3, 0, largest), Category.ACTIVATIONS, None, "imperfect sharing")
    for _, index in () if settings.training else compiled.network.outputs:
        if result := compiled.tensors[index]:
            trace.alloc(size_of(result, minibatch), Category.ACTIVATIONS, compiled.layer_of.get(index), "result", host)
