"""Choosing between fp32 and fp16 filters, and measuring what fp16 costs in accuracy."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from netfit.formats.onnx.weights import Array
from netfit.inference_engine.graph.operators import Graph
from netfit.inference_engine.graph.tensors import Tensor
from netfit.inference_engine.planning.plan import ExecutionPlan
from netfit.inference_engine.planning.planner import make_plan
from netfit.inference_engine.planning.request import PlanRequest
from netfit.inference_engine.program import Program

PRECISIONS = ("fp32", "fp16", "auto")

_SAMPLE = 16_384
"""Values of each output that are kept to compare."""
_TIMED_RUNS, _TIMING_SECONDS = 5, 1.0
_CLEARLY_FASTER = 0.95


class Trial(NamedTuple):
    seconds: float
    samples: list[Array]


def candidate_plans(graph: Graph, request: PlanRequest, precision: str) -> list[ExecutionPlan]:
    """The plans that are built in turn: fp32 alone, or fp32 and then fp16.

    For 'fp16' the first only gives the outputs to compare with, so it gets no more memory than the second needs.
    """
    full = make_plan(graph, replace(request, half=False))
    if precision == "fp32":
        return [full]
    same_threads = replace(full.request, may_shed_threads=False)
    half = make_plan(graph, replace(same_threads, half=True))
    if precision == "fp16":
        lean = make_plan(graph, replace(same_threads, budget=half.peak_bytes, storage=None, algorithm=None))
        full = min(full, lean, key=lambda plan: plan.peak_bytes)
    return [full, half]


def run_trial(program: Program, feeds: Mapping[str, Array], *, timed: bool) -> Trial:
    """The best time of a few runs, with a sample of each output."""
    times: list[float] = []
    while not times or (timed and len(times) < _TIMED_RUNS and sum(times[1:]) < _TIMING_SECONDS):
        start = time.perf_counter()
        samples = [_sample(result) for result in program.run(feeds).values()]
        times.append(time.perf_counter() - start)
    return Trial(min(times), samples)


def _sample(result: Any) -> Array:
    if not isinstance(result, np.ndarray) or result.dtype.kind not in "biuf":
        return np.empty(0)
    return result.ravel()[:: result.size // _SAMPLE | 1].astype(np.float32)


def relative_error(full: Trial, half: Trial) -> float:
    """The largest difference in any output, as a share of that output's largest value; at most 1."""
    errors = [0.0]
    for expected, found in zip(full.samples, half.samples, strict=True):
        finite = np.isfinite(expected)
        if expected.shape != found.shape or (finite != np.isfinite(found)).any():
            return 1.0
        if difference := float(np.abs(found[finite] - expected[finite]).max(initial=0)):
            errors.append(difference / max(float(np.abs(expected[finite]).max()), difference))
    return max(errors)


def prefers_half(full: Trial, half: Trial, tolerance: float) -> bool:
    return relative_error(full, half) <= tolerance and half.seconds < _CLEARLY_FASTER * full.seconds


def synthetic_input(tensor: Tensor) -> Array:
    """Seeded values from 0 to 1, or ones for integers. It takes almost no memory, since its axes overlap."""
    if tensor.dtype.kind != "f":
        return np.broadcast_to(np.array("a" if tensor.dtype.kind == "O" else 1, tensor.dtype), tensor.shape)
    steps = [math.prod(range(2, 2 + min(axis, 4))) + 6 * axis for axis in reversed(range(len(tensor.shape)))]
    length = 1 + sum(step * size for step, size in zip(steps, tensor.shape, strict=True))
    values = np.random.default_rng(0).random(length, np.float32).astype(tensor.dtype)
    strides = [step * values.itemsize for step in steps]
    return np.lib.stride_tricks.as_strided(values, tensor.shape, strides, writeable=False)
