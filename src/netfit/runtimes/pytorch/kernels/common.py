"""Copies that the CPU's and CUDA's kernels both make of operands laid out as they cannot read them."""

from __future__ import annotations

from netfit.runtimes.pytorch.kernels.call import Call, Rule, layout_of

MATRIX_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "addbmm": (1, 2)}
"""The positions of each one's two matrices."""


def _contiguous(*positions: int) -> Rule:
    """layer_norm.cpp and SoftMax.cpp in ATen/native, and their CUDA twins."""

    def rule(call: Call) -> None:
        for position in positions:
            call.contiguous(call.args[position])

    return rule


def _dense(*positions: int) -> Rule:
    """Pooling takes either layout of an image, but no gaps in it."""

    def rule(call: Call) -> None:
        call.output()
        for position in positions:
            call.contiguous(call.args[position], layout_of(call.args[positions[-1]]))

    return rule


def _matrices(*positions: int) -> Rule:
    """BLAS takes rows or columns with a unit stride (`prepare_matrix_for_cublas`, `addmm_impl_cpu_`)."""

    def rule(call: Call) -> None:
        call.output()
        for matrix in (call.args[position] for position in positions):
            if 1 not in matrix.stride()[-2:] and 1 not in matrix.shape[-2:]:
                call.take(matrix.nbytes)

    return rule


def _one_like_the_input(call: Call) -> None:
    """A reduction that first works out a value for every element."""
    call.output()
    call.take(call.args[0].nbytes)


def _shrunk_loss(call: Call) -> None:
    """The output first holds every element's loss, and keeps that storage when it is reduced to one (Loss.cpp)."""
    call.widen(0, call.args[0].nbytes)
    if call.outputs[0] is not None and not call.outputs[0].dim():
        call.take(call.args[0].nbytes)


def _roll(call: Call) -> None:
    """`roll_common` rolls one axis after another."""
    call.take(call.args[0].nbytes if len(call.args[1]) > 1 else 0)


RULES: dict[str, Rule] = {
    "native_layer_norm": _contiguous(0),
    "native_layer_norm_backward": _contiguous(0, 1),
    "_softmax": _contiguous(0),
    "_log_softmax": _contiguous(0),
    "_softmax_backward_data": _contiguous(0, 1),
    "_log_softmax_backward_data": _contiguous(0, 1),
    "embedding_dense_backward": _contiguous(0),
    "logsumexp": _one_like_the_input,
    "huber_loss": _one_like_the_input,
    "mse_loss": _shrunk_loss,
    "smooth_l1_loss": _shrunk_loss,
    "roll": _roll,
    "max_pool2d_with_indices": _dense(0),
    "max_pool2d_with_indices_backward": _dense(0, 1),
    "avg_pool2d": _dense(0),
    "avg_pool2d_backward": _dense(0, 1),
    **{name: _matrices(*positions) for name, positions in MATRIX_PRODUCTS.items()},
}
