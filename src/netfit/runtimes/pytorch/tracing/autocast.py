"""Autocast for meta tensors, which PyTorch's own leaves alone.

CUDA's lists are those of ATen/autocast_mode.h at pytorch/pytorch cf30153c4c13, less the deprecated operators, with
cuDNN's recurrent layers. The CPU's are the commoner part of autocast_mode.cpp's. Whether it is on, and its type, are
read from PyTorch's own switches.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from netfit.formats.pytorch.internals import is_traced, is_view
from netfit.runtimes.pytorch.feeding import tensors_in


class Policy(Enum):
    LOWER = auto()
    FLOAT = auto()
    FLOAT_RESULT = auto()
    """Ask the operator for a float32 result, unless the caller named a type."""
    WIDEST = auto()
    FLOAT_AND_BACK = auto()
    """Work in float32, and convert the result to the input's type."""


_LOWER = """conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input prelu addmm
    matmul mm linalg_vecdot linear addbmm baddbmm bmm scaled_dot_product_attention"""
_LOSSES = """poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss mse_loss
    smooth_l1_loss huber_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
    multi_margin_loss binary_cross_entropy_with_logits cdist"""


def _policies(lists: dict[Policy, str]) -> dict[str, Policy]:
    return {name: policy for policy, names in lists.items() for name in names.split()}


CUDA = _policies(
    {
        Policy.LOWER: f"""{_LOWER} convolution addmv addr einsum mv linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell
            rnn_relu_cell lstm.input gru.input rnn_tanh.input rnn_relu.input lstm.data gru.data""",
        Policy.FLOAT: f"""{_LOSSES} acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
            pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm rms_norm group_norm cosine_similarity
            dist pdist renorm logsumexp upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
            _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bilinear2d
            _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa""",
        Policy.FLOAT_RESULT: """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
            linalg_matrix_norm sum sum.dim_IntList""",
        Policy.WIDEST: "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add",
    }
)

CPU = _policies(
    {
        Policy.LOWER: f"{_LOWER} conv1d.padding conv2d.padding conv3d.padding lstm.input",
        Policy.FLOAT: f"""{_LOSSES} avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d binary_cross_entropy
            cross_entropy_loss ctc_loss.IntList ctc_loss.Tensor grid_sampler polar prod prod.dim_int quantile stft trace
            view_as_complex inverse max_unpool2d max_unpool3d reflection_pad1d reflection_pad2d replication_pad1d
            replication_pad2d replication_pad3d fft_fft fft_ifft fft_fft2 fft_ifft2 fft_fftn fft_ifftn fft_rfft
            fft_irfft fft_rfft2 fft_irfft2 fft_rfftn fft_irfftn""",
        Policy.WIDEST: "stack cat index_copy",
    }
)

TORCHVISION = _policies(
    {Policy.FLOAT: "torchvision::nms", Policy.FLOAT_AND_BACK: "torchvision::roi_align torchvision::deform_conv2d"}
)
"""From torchvision/csrc/ops/autocast."""

_SOFTMAXES = ("softmax.int", "log_softmax.int")


class Autocast:
    def __init__(self, on_gpu: bool) -> None:
        self.kind = "cuda" if on_gpu else "cpu"
        self.policies = (CUDA if on_gpu else CPU) | TORCHVISION
        self._weights: dict[Tensor, Tensor] = {}

    def applies(self, name: str) -> bool:
        return name in self.policies and torch.is_autocast_enabled(self.kind)

    def call(self, name: str, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Cast the arguments and call the operator, with autocast off inside it."""
        torch.set_autocast_enabled(self.kind, False)
        try:
            policy = self.policies[name]
            if policy is Policy.FLOAT_RESULT:
                names_type = "dtype" in kwargs or isinstance(args[-1], torch.dtype)
                return (
                    op(*args, **kwargs)
                    if names_type or not self._eligible(args[0])
                    else _in_float(name, op, args, kwargs)
                )
            if policy is Policy.FLOAT_AND_BACK:
                return op(*(self._cast(each, torch.float32) for each in args), **kwargs).to(args[0].dtype)
            dtype = torch.get_autocast_dtype(self.kind)
            if policy is Policy.FLOAT or (policy is Policy.WIDEST and self._has_float(args)):
                dtype = torch.float32
            return op(*(self._cast(each, dtype) for each in args), **kwargs)
        finally:
            torch.set_autocast_enabled(self.kind, True)

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        """`cached_cast`: a trained weight's narrow copy is kept until the outermost autocast ends."""
        if isinstance(value, list):
            return [self._cast(each, dtype) for each in value]
        if not self._eligible(value) or value.dtype == dtype:
            return value
        is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not is_view(value)
        if not is_weight or not torch.is_autocast_cache_enabled() or torch.is_inference_mode_enabled():
            return value.to(dtype)
        if value not in self._weights:
            with torch.enable_grad():
                self._weights[value] = value.to(dtype)
        return self._weights[value]

    def clear(self) -> None:
        self._weights.clear()

    def _eligible(self, value: Any) -> bool:
        is_float = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return bool(is_float and (value.is_cuda if self.kind == "cuda" else is_traced(value) or value.dim()))

    def _has_float(self, args: Sequence[Any]) -> bool:
        return any(self._eligible(tensor) and tensor.dtype == torch.float32 for tensor in tensors_in(args))


def _in_float(name: str, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name not in _SOFTMAXES:
        return op(*args, **kwargs, dtype=torch.float32)
    if args[0].dtype != torch.float16:
        return op(*args[:2], torch.float32)
    # CUDA's kernels read float16 and write float32, with no copy between (SoftMax.cpp).
    return (torch._softmax if name == "softmax.int" else torch._log_softmax)(args[0], args[1], True)
