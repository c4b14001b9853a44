"""Copies that the CPU's and CUDA's kernels both make of operands laid out as they cannot read them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from netfit.runtimes.pytorch.kernels.call import Call, Rule, layout_of

MATRIX_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "addbmm": (1, 2)}
"""The positions of each one's two matrices."""


def _contiguous(positions: Sequence[int], call: Call) -> None:
    """layer_norm.cpp and SoftMax.cpp in ATen/native, and their CUDA counterparts."""
    for position in positions:
        call.contiguous(call.args[position])


def _dense(positions: Sequence[int], call: Call) -> None:
    """Pooling takes either layout of an image, but no gaps in it."""
    call.output()
    for position in positions:
        call.contiguous(call.args[position], layout_of(call.args[positions[-1]]))


def _matrices(positions: Sequence[int], call: Call) -> None:
    """BLAS takes rows or columns with a unit stride (`prepare_matrix_for_cublas`, `addmm_impl_cpu_`)."""
    call.output()
    for matrix in (call.args[position] for position in positions):
        if 1 not in matrix.stride()[-2:] and 1 not in matrix.shape[-2:]:
            call.take(matrix.nbytes)


def _one_like_the_input(call: Call) -> None:
    """A reduction that first works out a value for every element."""
    call.output()
    call.take(call.args[0].nbytes)


def _shrunk_loss(call: Call) -> None:
    """The output first holds every element's loss, and keeps that storage when it is reduced to one (Loss.cpp)."""
    call.output(0, size=call.args[0].nbytes)
    if call.outputs[0] is not None and not call.outputs[0].dim():
        call.take(call.args[0].nbytes)


def _roll(call: Call) -> None:
    """`roll_common` rolls one axis after another."""
    call.take(call.args[0].nbytes if len(call.args[1]) > 1 else 0)


_BACKWARD_BY_ROWS = ("native_layer_norm_backward", "_softmax_backward_data", "_log_softmax_backward_data")

RULES: dict[str, Rule] = {
    **dict.fromkeys(("native_layer_norm", "_softmax", "_log_softmax"), partial(_contiguous, [0])),
    **dict.fromkeys(_BACKWARD_BY_ROWS, partial(_contiguous, [0, 1])),
    **dict.fromkeys(("logsumexp", "huber_loss"), _one_like_the_input),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss"), _shrunk_loss),
    **dict.fromkeys(("max_pool2d_with_indices", "avg_pool2d"), partial(_dense, [0])),
    **dict.fromkeys(("max_pool2d_with_indices_backward", "avg_pool2d_backward"), partial(_dense, [0, 1])),
    **{name: partial(_matrices, positions) for name, positions in MATRIX_PRODUCTS.items()},
    "embedding_dense_backward": partial(_contiguous, [0]),
    "roll": _roll,
}
