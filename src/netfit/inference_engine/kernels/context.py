"""What a kernel is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netfit.formats.onnx.weights import Array
from netfit.inference_engine.graph.operators import ClampedRelu, Operator, WithEpilogue
from netfit.inference_engine.kernels.arrays import NumpyArrays, Values
from netfit.inference_engine.kernels.views import Band, Strip, View, strips, unbroken
from netfit.inference_engine.kernels.workers import WorkerPool
from netfit.inference_engine.planning.allowances import band_rows, block_rows
from netfit.inference_engine.planning.methods import ConvMethod
from netfit.inference_engine.planning.request import PlanRequest


class Task(NamedTuple):
    """The rows of an operator's result to make. An operator that cannot go by rows is asked for all."""

    top: int
    bottom: int
    filters: range | None = None
    """The filters that a convolution's weights now hold, if not all."""


Kernel: TypeAlias = Callable[[Task], None]


@dataclass
class CallerArrays:
    """The caller's arrays in the present run, and the slice of them that is being run."""

    feeds: Mapping[str, Array] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    first_sample: int = 0
    samples: int = 1


@dataclass(frozen=True)
class Context:
    """Shared by a plan's kernels."""

    request: PlanRequest
    arrays: NumpyArrays
    pool: WorkerPool
    scratch: Sequence[Values]
    """Each thread's share of the workspace."""
    caller: CallerArrays


@dataclass(frozen=True)
class Operands:
    """One operator's memory."""

    context: Context
    inputs: Sequence[View]
    outputs: Sequence[View]
    method: ConvMethod | None = None
    scale: Values | None = None
    bias: Values | None = None

    @property
    def xp(self) -> Any:
        return self.context.arrays.xp

    def by_strips(self, op: Operator, views: Sequence[View], function: Callable[[Strip], None]) -> Kernel:
        """A kernel that shares strips among the threads. `views` are those that are read or written row for row."""
        most_rows, pool = block_rows(op, self.context.request), self.context.pool
        return lambda task: pool.each(lambda strip, _: function(strip), strips(views, task.top, task.bottom, most_rows))

    def by_bands(
        self, op: Operator, function: Callable[..., None], *, reads: bool = True, shared: bool = True
    ) -> Kernel:
        """A kernel that calls `function(band, *outputs, *inputs)` with the pieces that the operator's cut gives.

        The arrays have ONNX's axes. The band is None if there is no cut. Without `reads` the inputs are left out.
        Bands are `shared` among the threads, or else run on the calling one.
        """
        views, cut, pool = [*self.outputs, *(self.inputs if reads else ())], op.row_cut, self.context.pool
        if cut is None:
            return self.at_once(lambda: function(None, *(view.logical for view in views)))
        axes = [op.primary.row_axis for _ in self.outputs] + [read.axis if read else None for read in cut.reads]
        most_rows = band_rows(op, self.context.request)

        def run(band: Band, _worker: int = 0) -> None:
            function(band, *(view.band(axis, band) for view, axis in zip(views, axes, strict=False)))

        def kernel(task: Task) -> None:
            bands = list(unbroken(task.top, task.bottom, most_rows, views))
            if shared and len(bands) > 1 and task.bottom - task.top > most_rows:
                pool.each(run, bands)
            else:
                for band in bands:
                    run(band)

        return kernel

    def at_once(self, function: Callable[[], object]) -> Kernel:
        """A kernel that makes the whole result on the calling thread."""

        def kernel(_task: Task) -> None:
            function()

        return kernel

    def store(self, op: WithEpilogue, values: Values, strip: Strip, span: range, first: int, spare: Values) -> None:
        """Apply the epilogue to `values` in place; store them in the columns `span`, from the channel `first` on."""
        columns, channels = slice(span.start, span.stop, span.step), slice(first, first + values.shape[2])
        if self.scale is not None:
            values *= self.scale[channels]
        if self.bias is not None:
            values += self.bias[channels]
        self._clamped_relu(op.epilogue.first, values, spare)
        if op.epilogue.residual:
            values += self.inputs[-1].rows(strip)[:, columns, channels]
        self._clamped_relu(op.epilogue.last, values, spare)
        self.outputs[0].rows(strip)[:, columns, channels] = values

    def _clamped_relu(self, relu: ClampedRelu | None, values: Values, spare: Values) -> None:
        if relu and relu.slope != 1:
            self.xp.maximum(values, self.xp.multiply(values, relu.slope, out=spare), out=values)
        if relu and relu[1:] != ClampedRelu()[1:]:
            self.xp.clip(values, relu.low, relu.high, out=values)

    def row_views(self, op: WithEpilogue) -> list[View]:
        """The result and the residual."""
        return [*self.outputs, *self.inputs[len(self.inputs) - len(op.residuals) :]]


def epilogue_vectors(op: Operator) -> tuple[Array | None, Array | None]:
    """The operator's affine steps as one scale and one bias for each channel; None for one that changes nothing."""
    if not isinstance(op, WithEpilogue) or not op.epilogue.affines:
        return None, None
    scale, bias = np.ones(op.primary.extent.channels), np.zeros(op.primary.extent.channels)
    with np.errstate(all="ignore"):
        for affine in op.epilogue.affines:
            factor, term = affine()
            scale, bias = scale * factor, bias * factor + term
        return None if (scale == 1).all() else scale.astype(np.float32), bias.astype(np.float32) if bias.any() else None
