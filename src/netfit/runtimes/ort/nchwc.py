"""The layout level of graph optimisation on x86 (core/optimizer/nchwc_transformer.cc, commit 00ca168).

Convolutions and pools move to a layout with channels in blocks. Each kernel is rewritten, through three copies,
while all the old kernels are still held. The rules for channels and activations are those seen in version 1.32.0.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from netfit.runtimes.ort.graph import Graph, Op, Tensor
from netfit.runtimes.ort.loading import Form
from netfit.units import round_up

_CHANNEL_STEP = 4
_FUSED = ("Relu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish")
_ACTIVATIONS = (*_FUSED, "Gelu", "QuickGelu")
_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


@functools.cache
def local_block(cpuinfo: Path = Path("/proc/cpuinfo")) -> int:
    """mlas/lib/platform.cpp `NchwcBlockSize`: 16 with AVX-512, else 8. Only Linux says which it has."""
    return 16 if cpuinfo.exists() and b"avx512f" in cpuinfo.read_bytes().split() else 8


@dataclass
class _BlockedForm:
    """A tensor's blocked form."""

    tensor: Tensor
    readers: int
    """How many nodes read the original when this was made."""


class NchwcTransformer:
    """`block` is the number of channels in a block. It also decides which grouped convolutions can move."""

    def __init__(self, graph: Graph, block: int) -> None:
        self._graph, self._block = graph, block
        self._forms: dict[Tensor, _BlockedForm] = {}
        self._reordered_inputs: dict[Tensor, Tensor] = {}
        self._kernels: dict[Tensor, Tensor] = {}

    def run(self) -> None:
        rules = {"Conv": self._convolution, "BatchNormalization": self._normalisation, "Concat": self._concat}
        rules |= {"Resize": self._resize, "Upsample": self._resize}
        rules |= dict.fromkeys(("Add", "Sum", "Mul"), self._binary) | dict.fromkeys(_POOLS, self._pool)
        rules |= dict.fromkeys(_ACTIVATIONS, self._activation)
        for op in self._graph.visit(*rules):
            if op.output.dtype == ir.DataType.FLOAT and len(op.output.shape) == 4 and len(op.outputs) == 1:
                rules[op.kind](op)
        for original, blocked in self._forms.items():
            if original.users or original.is_output:
                self._reorder_output(original, blocked.tensor)
        self._graph.sweep()

    def _convolution(self, op: Op) -> None:
        data, kernel = op.inputs[:2]
        if len(kernel.shape) != 4 or kernel.implicit or not all(tensor.constant for tensor in op.inputs[1:]):
            return
        (filters, channels), groups = kernel.shape[:2], op.attributes.get("group", 1)
        depthwise, plain_input = channels == 1 and filters == groups, groups == 1 and channels < self._block
        if groups > 1:
            whole = channels % self._block == filters // groups % self._block == 0
            suits = filters % _CHANNEL_STEP == 0 and (depthwise or whole)
        else:
            suits = plain_input or channels % _CHANNEL_STEP == 0
        if not suits:
            return
        if kernel not in self._kernels:
            padded = channels if depthwise or plain_input else round_up(channels, self._block)
            new = kernel.like((round_up(filters, self._block), padded, *kernel.shape[2:]))
            copies = [(kernel.size, True), (new.size, False), (new.size, False)]
            self._kernels[kernel] = self._graph.add_weight(new, op.layer, Form.REORDERED, copies)
        inputs = [data if plain_input else self._blocked(data, op), self._kernels[kernel], *op.inputs[2:]]
        self._replace(op, "NchwcConv", inputs)

    def _pool(self, op: Op) -> None:
        data = op.inputs[0]
        if op.output.shape[1] % self._block == 0 and not (op.kind.startswith("Global") and data.made_by("Transpose")):
            self._replace(op, f"Nchwc{op.kind}", [self._blocked(data, op)])

    def _normalisation(self, op: Op) -> None:
        """It becomes a depthwise convolution, into which an activation can then be fused."""
        if op.inputs[0] in self._forms and all(tensor.constant for tensor in op.inputs[1:]):
            self._replace(op, "NchwcConv", [self._forms[op.inputs[0]].tensor, *op.inputs[1:3]])

    def _resize(self, op: Op) -> None:
        data = op.inputs[0]
        whole = all(new % max(old, 1) == 0 for old, new in zip(data.shape, op.output.shape, strict=False))
        plain = op.attributes.get("mode") == "linear" or op.attributes.get("nearest_mode", "floor") == "floor"
        if data in self._forms and whole and plain and all(tensor.constant for tensor in op.inputs[1:]):
            self._replace(op, "NchwcUpsample", [self._forms[data].tensor])

    def _concat(self, op: Op) -> None:
        whole = all(tensor in self._forms and tensor.shape[1] % self._block == 0 for tensor in op.inputs)
        if whole and op.attributes.get("axis") == 1:
            self._convert(op)

    def _binary(self, op: Op) -> None:
        if not all(tensor in self._forms and tensor.shape == op.output.shape for tensor in op.inputs):
            return
        for tensor in op.inputs if op.kind != "Mul" and len(set(op.inputs)) == 2 else ():
            conv = self._open_convolution(tensor)
            if conv and not conv.attributes.get("sum"):
                conv.attributes = {**conv.attributes, "sum": True}
                self._graph.rewire(conv, [*conv.inputs, self._forms[op.other(tensor)].tensor])
                self._merge(op, conv)
                return
        self._convert(op)

    def _activation(self, op: Op) -> None:
        if op.inputs[0] not in self._forms:
            return
        conv = self._open_convolution(op.inputs[0])
        if conv and op.kind in _FUSED:
            conv.activated = True
            self._merge(op, conv)
        else:
            self._convert(op)

    def _open_convolution(self, tensor: Tensor) -> Op | None:
        """The convolution that makes `tensor`, if more can be fused into it."""
        blocked = self._forms[tensor]
        conv = blocked.tensor.made_by("NchwcConv")
        return conv if conv and blocked.readers == 1 and not conv.activated else None

    def _merge(self, op: Op, conv: Op) -> None:
        self._new_blocked(op.output, conv.output)
        self._graph.remove(op)

    def _new_blocked(self, original: Tensor, tensor: Tensor | None = None) -> Tensor:
        self._forms[original] = _BlockedForm(
            tensor or _padded(original, self._block), len(original.users) + original.is_output
        )
        return self._forms[original].tensor

    def _replace(self, op: Op, kind: str, inputs: list[Tensor]) -> None:
        new = Op(kind, inputs, [self._new_blocked(op.output)], op.layer, op.attributes, activated=op.activated)
        self._graph.remove(op)
        self._graph.add(new)

    def _convert(self, op: Op) -> None:
        """An elementwise node works on either layout."""
        self._graph.rewire(op, [self._forms[tensor].tensor for tensor in op.inputs], [self._new_blocked(op.output)])

    def _blocked(self, tensor: Tensor, reader: Op) -> Tensor:
        if tensor in self._forms:
            return self._forms[tensor].tensor
        if tensor not in self._reordered_inputs:
            source, transpose = tensor, tensor.made_by("Transpose")
            if transpose and tuple(transpose.attributes.get("perm", ())) == _TO_FIRST and tensor.only_user(reader.kind):
                source = transpose.inputs[0]
                self._graph.remove(transpose)
            self._reordered_inputs[tensor] = _padded(tensor, self._block)
            self._graph.add(Op("ReorderInput", [source], [self._reordered_inputs[tensor]], reader.layer))
        return self._reordered_inputs[tensor]

    def _reorder_output(self, original: Tensor, blocked: Tensor) -> None:
        layer = blocked.producer.layer if blocked.producer else 0
        reorder = self._graph.add(Op("ReorderOutput", [blocked], [original], layer))
        transpose = original.only_user("Transpose")
        if transpose and tuple(transpose.attributes.get("perm", ())) == _TO_LAST:
            self._graph.absorb(reorder, transpose)


def _padded(tensor: Tensor, block: int) -> Tensor:
    shape = tensor.shape if len(tensor.shape) == 4 else (1, math.prod(tensor.shape), 1, 1)
    return tensor.like((shape[0], round_up(shape[1], block), *shape[2:]))
