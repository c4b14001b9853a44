"""Fused kernels that the meta device lacks, and would take apart into many operators that each keep their input."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from netfit.bounds import Bounded
from netfit.runtimes.pytorch.kernel_roles import KernelRole
from netfit.runtimes.pytorch.tracing.recorder import Recorder

LSTM, GRU, PLAIN = 4, 3, 1
"""Each kind of recurrent layer, by its number of gates."""

State: TypeAlias = Tensor | Sequence[Tensor]


class _Opaque(torch.autograd.Function):
    """Makes outputs and a reserve, keeps the reserve and the inputs, and gives each input a gradient."""

    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, shapes: Sequence[Sequence[int]], reserve: Bounded, scratch: int, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        outputs = tuple(inputs[0].new_empty(shape) for shape in shapes)
        kept = inputs[0].new_empty(reserve.likely, dtype=torch.uint8)
        if buffer := recorder.ledger.buffer(kept):
            buffer.low, buffer.high = reserve.low, reserve.high
            buffer.role, buffer.label = KernelRole.RESERVE, KernelRole.RESERVE.value
        ctx.save_for_backward(kept, *inputs)
        ctx.take_scratch = partial(recorder.scratch, scratch, KernelRole.RECURRENT_WORKSPACE)
        ctx.take_scratch()
        return outputs

    @staticmethod
    def backward(ctx: Any, *_gradients: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors[1:], ctx.needs_input_grad[4:], strict=True)
        gradients = [torch.empty_like(each) if wanted else None for each, wanted in pairs]
        ctx.take_scratch()
        return None, None, None, None, *gradients


_opaque: Any = _Opaque.apply


def rms_norm(recorder: Recorder, source: Tensor, shape: Sequence[int], weight: Tensor | None = None, *_eps: Any) -> Any:
    """CUDA's `_fused_rms_norm` keeps one float32 for each row."""
    if not recorder.device.is_gpu or recorder.is_compiling or (weight is not None and weight.dtype != source.dtype):
        return NotImplemented
    rows = Bounded.exactly(4 * source.shape[: -len(shape)].numel())
    inputs = [source.contiguous()] + ([] if weight is None else [weight])
    return _opaque(recorder, [source.shape], rows, 0, *inputs)[0]


def recurrent(gates: int, recorder: Recorder, sequence: Tensor, state: State, *rest: Any, packed: bool = False) -> Any:
    """A whole RNN in one call, as cuDNN and oneDNN run it. The CPU's other kinds keep what one call would."""
    weights, _, layers, _, _, bidirectional, batch_first = rest
    states = [state] if isinstance(state, Tensor) else list(state)
    sequence = (sequence.transpose(0, 1) if batch_first else sequence).contiguous()
    steps, batch, features = sequence.shape
    directions, width = 1 + bidirectional, states[-1].shape[-1]
    column = steps * batch * sequence.element_size()
    reserve = Bounded.exactly(0)
    if torch.is_grad_enabled():
        for layer, inputs in enumerate([features] + [width * directions] * (layers - 1), 1):
            output = Bounded.exactly(width if layer < layers else 0)
            reserve += (_reserve(recorder, gates, inputs, width, packed) + output) * (column * directions)
    scratch = column * width * _scratch(recorder, gates, layers, directions)
    shapes = [(steps, batch, states[0].shape[-1] * directions), *(each.shape for each in states)]
    result, *last = _opaque(recorder, shapes, reserve, scratch, sequence, *states, *weights)
    recorder.count_flops(2 * steps * batch * sum(each.numel() for each in weights if each.dim() > 1))
    recorder.use_blas()
    return result.transpose(0, 1) if batch_first else result, *last


def packed_recurrent(gates: int, recorder: Recorder, rows: Tensor, _sizes: Tensor, state: State, *rest: Any) -> Any:
    result, *last = recurrent(gates, recorder, rows.unsqueeze(1), state, *rest, False, packed=True)
    return result.squeeze(1), *last


def pack(_recorder: Recorder, padded: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """`_pack_padded_sequence`, whose lengths are real and stay on the host."""
    counts = lengths.tolist()
    sizes = torch.tensor([sum(count > step for count in counts) for step in range(max(counts))])
    rows = (padded.transpose(0, 1) if batch_first else padded).flatten(0, 1)
    return rows[: sum(counts)].clone(), sizes


def _reserve(recorder: Recorder, gates: int, inputs: int, width: int, packed: bool) -> Bounded:
    """Numbers kept for one layer, direction, step and sample, beside the layer's output."""
    if recorder.device.is_gpu:
        # Not measured, and cuDNN does not document it: at least the gates must be kept, and likely the cell.
        return Bounded(gates + 1, gates, 2 * (gates + 2)) * width
    # As the profiler shows them (see `kernels.cpu`). oneDNN runs only an LSTM whose sequences are not packed.
    if gates == LSTM and not packed:
        return Bounded.exactly(5 * width + 10 * max(inputs, width))
    return Bounded.exactly(width if gates == PLAIN else (2 * gates + 1) * width)


def _scratch(recorder: Recorder, gates: int, layers: int, directions: int) -> int:
    """In units of one direction's output: every step's gates, and the outputs on their way to the next layer."""
    between = directions * min(layers - 1, 1) + directions - 1
    if recorder.device.is_gpu:
        return gates * directions + between
    if torch.is_grad_enabled():
        return gates + 1 if gates == LSTM else gates - 1
    return gates + (gates != LSTM) + between
