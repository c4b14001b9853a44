"""Layers that hold what quantized ones hold, and allocate what their products do. They can only be traced.

nf4 and int8 follow bitsandbytes, with which a test compares them. GPTQ's and AWQ's tensors are those of their
checkpoints; their kernels either unpack one matrix at a time or, like Marlin, none. FP8 follows transformers'
integrations/finegrained_fp8.py, and MXFP4 its integrations/mxfp4.py.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from netfit.formats.pytorch.internals import device_interceptor, without_modes
from netfit.formats.pytorch.quantization import Quantization
from netfit.formats.pytorch.weightless import META
from netfit.memory import Category
from netfit.runtimes.pytorch.pretend.libraries import bitsandbytes_kernels as kernels
from netfit.runtimes.pytorch.tracing.recorder import Recorder

BITSANDBYTES = ("nf4", "int8")
LEAST_CAPABILITY = {"fp8": (8, 9), "mxfp4": (7, 5)}
"""On an older card, or the CPU, transformers expands these weights as it loads them (`validate_environment`)."""

_NESTED_BLOCK = 256
_OUTLIER_THRESHOLD = 6.0
"""`llm_int8_threshold`, by default."""


class Packing(NamedTuple):
    """What a packed parameter stands for. It is the parameter's `quant_state`, as in bitsandbytes."""

    scheme: Quantization
    shape: torch.Size
    dtype: torch.dtype


def quantize(model: Any, scheme: Quantization) -> None:
    for name, stack, shape in list(to_quantize(model, scheme)):
        module = model.get_submodule(name)
        if stack:
            _quantize_stack(module, stack, scheme)
        else:
            model.set_submodule(name, QuantizedLinear(Packing(scheme, shape, module.weight.dtype), module.bias))


def to_quantize(model: Any, scheme: Quantization) -> Iterator[tuple[str, str | None, torch.Size]]:
    """The linear layers, but for the head and what the scheme skips, as transformers picks them; and the experts.

    Each is a module's name, the name of its stack of experts if it is one, and the weights' shape, outputs first.
    """
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.base import get_keys_to_not_convert

    skipped = [*get_keys_to_not_convert(model), *(model._keep_in_fp32_modules or ()), *scheme.skipped]
    takes_subclasses = scheme.method in ("gptq", "awq")
    if takes_subclasses:  # Their tools work through the decoder's blocks alone, and spare its routers.
        skipped += [f"*{word}*" for word in ("vision", "visual", "projector", "audio")] + ["gate", "router"]
    for name, module in model.named_modules():
        is_linear = type(module) in (nn.Linear, Conv1D) or (takes_subclasses and isinstance(module, nn.Linear))
        is_linear &= scheme.method != "mxfp4"
        stacks = stacked_experts(module) if scheme.experts else []
        if (is_linear or stacks) and not any(fnmatchcase(f".{name}.", f"*.{each}.*") for each in skipped):
            yield from ((name, stack, module.get_parameter(stack).shape) for stack in stacks)
            if is_linear:
                yield name, None, module.weight.shape[:: -1 if type(module) is Conv1D else 1]


def packed_bytes(scheme: Quantization, shape: torch.Size) -> int:
    """Of some weights with their scales."""
    return math.ceil(shape.numel() * scheme.bits / 8) + sum(_scale_bytes(scheme, shape).values())


def stacked_experts(module: nn.Module) -> list[str]:
    """The names of a module's own parameters that hold a matrix for each expert."""
    parameters = module.named_parameters(recurse=False) if "Experts" in type(module).__name__ else ()
    return [name for name, each in parameters if each.dim() == 3]


def _packed(packing: Packing, owner: nn.Module) -> nn.Parameter:
    """The packed weights. Their scales become buffers of `owner`."""
    for name, size in _scale_bytes(packing.scheme, packing.shape).items():
        owner.register_buffer(name, torch.empty(size, dtype=torch.uint8, device=META))
    size = math.ceil(packing.shape.numel() * packing.scheme.bits / 8)
    weight = nn.Parameter(torch.empty(size, 1, dtype=torch.uint8, device=META), requires_grad=False)
    vars(weight)["quant_state"] = packing
    return weight


def _scale_bytes(scheme: Quantization, shape: torch.Size) -> dict[str, int]:
    *stack, rows, columns = shape
    if scheme.method == "nf4":
        blocks = math.ceil(shape.numel() / scheme.group)
        nested = {"nested_absmax": 4 * math.ceil(blocks / _NESTED_BLOCK), "nested_code": 4 * 256, "offset": 4}
        return {"absmax": blocks, "code": 4 * 16, **nested} if scheme.double else {"absmax": 4 * blocks, "code": 4 * 16}
    matrices = math.prod(stack)
    groups = matrices * math.ceil(rows / (scheme.rows or rows)) * math.ceil(columns / (scheme.group or columns))
    if scheme.method in ("gptq", "awq"):
        order = {"g_idx": 4 * matrices * columns} if scheme.method == "gptq" else {}
        return {"scales": 2 * groups, "qzeros": math.ceil(groups * scheme.bits / 8), **order}
    return {"scales": groups if scheme.method == "mxfp4" else 4 * groups}


class QuantizedLinear(nn.Linear):
    def __init__(self, packing: Packing, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.packing, (self.out_features, self.in_features) = packing, packing.shape
        self.weight = _packed(packing, self)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        cast = input if self.packing.scheme.method == "int8" else input.to(self.packing.dtype)
        output: Tensor = _Product.apply(cast, self)  # type: ignore[no-untyped-call]
        return output.to(input.dtype)


class _Product(torch.autograd.Function):
    """The backward pass unpacks the weights again, so that nothing is kept of them."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer, ctx.dtype = layer, source.dtype
        ctx.kept = source if layer.packing.scheme.method == "int8" and source.requires_grad else None
        with torch.autocast("cuda", enabled=False):
            return _multiply(source, layer)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        weights = _unpack(ctx.layer.weight, ctx.layer.packing._replace(dtype=ctx.dtype))
        return torch.matmul(gradient, weights.to(gradient.dtype)), None


def _multiply(source: Tensor, layer: QuantizedLinear) -> Tensor:
    scheme, shape, _ = layer.packing
    if scheme.method == "nf4":
        nested = layer.get_buffer("absmax") if scheme.double else None
        return kernels.gemm_4bit(source, layer.weight, shape, absmax_8bit=nested)
    if scheme.method == "int8":
        rows = source.reshape(-1, shape[1])
        rounded, _scales, _ = kernels.int8_vectorwise_quant(rows.to(torch.float16), _OUTLIER_THRESHOLD)
        return kernels.int8_mixed_scaled_mm(rows, rounded, layer.weight.view(shape))[0].view(*source.shape[:-1], -1)
    if scheme.method == "fp8":  # The input is quantized too, with a scale for each group of each token.
        groups = math.ceil(shape[1] / (scheme.group or shape[1]))
        _rounded = torch.empty_like(source, dtype=torch.uint8)
        _scales = source.new_empty(*source.shape[:-1], groups, dtype=torch.float32)
        return source.new_empty(*source.shape[:-1], shape[0])
    return functional.linear(source, kernels.unpacked(source, shape, source.dtype, optional=True))


def _unpack(packed: Tensor, packing: Packing) -> Tensor:
    """`dequantize_4bit` in bitsandbytes' functional.py, which unpacks nested scales first."""
    blocks = packing.shape.numel() // packing.scheme.group if packing.scheme.double else 0
    _scales = kernels.unpacked(packed, [blocks], torch.float32)
    return kernels.unpacked(packed, packing.shape, packing.dtype)


def _quantize_stack(experts: nn.Module, name: str, scheme: Quantization) -> None:
    """As `replace_parameter_4bit` in bitsandbytes' nn/parametrize.py: unpacked once for each call of the module."""
    full = experts.get_parameter(name)
    unpacking = _Unpacking(Packing(scheme, full.shape, full.dtype))
    setattr(experts, name, _packed(unpacking.packing, unpacking))
    if not parametrize.is_parametrized(experts):
        experts.forward = _UnpackingOnce(experts)
    parametrize.register_parametrization(experts, name, unpacking, unsafe=True)


class _Unpacking(nn.Module):
    def __init__(self, packing: Packing) -> None:
        super().__init__()
        self.packing = packing

    def forward(self, packed: Tensor) -> Tensor:
        recorder = device_interceptor()
        if recorder and self.packing.scheme.method in BITSANDBYTES:
            return _unpack(packed, self.packing)
        with without_modes():  # The other formats' kernels read the packed weights, so this takes no memory.
            shape_alone = torch.empty(self.packing.shape, dtype=self.packing.dtype, device=META)
            if recorder:
                recorder.ledger.watch(shape_alone.untyped_storage(), recorder.ledger.home)
        return shape_alone


class _UnpackingOnce:
    """Stands in for a module's `forward`. A class, so that the module can still be copied."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with parametrize.cached():
            return type(self.module).forward(self.module, *args, **kwargs)


def packings(model: nn.Module) -> list[Packing]:
    return [packing for each in model.parameters() if isinstance(packing := vars(each).get("quant_state"), Packing)]


@contextmanager
def from_pretrained(model: nn.Module, recorder: Recorder) -> Iterator[None]:
    """Around the copy of a model to the card: what else `from_pretrained` takes there for a quantized one.

    `caching_allocator_warmup` reserves one block for all the parameters. bitsandbytes then brings each matrix to the
    card at full size, to quantize it there.
    """
    packed: Sequence[Packing] = packings(model)
    if packed:
        recorder.trace.briefly(sum(each.nbytes for each in model.parameters()), Category.WEIGHTS, None, "warm-up")
    yield
    if packed and packed[-1].scheme.method in BITSANDBYTES:
        size = packed[-1].shape.numel() * packed[-1].dtype.itemsize
        recorder.trace.briefly(size, Category.WORKSPACE, None, "weights before quantizing")
