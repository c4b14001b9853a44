"""Tells weights, gradients and optimizer state from other tensors, by the modules and optimizers that hold them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from netfit.memory import Category
from netfit.runtimes.pytorch.feeding import tensors_in
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.tracing.recorder import Recorder


@contextmanager
def allocating(recorder: Recorder, category: Category) -> Iterator[None]:
    before, recorder.category = recorder.category, category
    try:
        yield
    finally:
        recorder.category = before


def _count(parameter: Tensor) -> int:
    """A quantized parameter packs several weights into each element, and knows their shape."""
    return math.prod((getattr(parameter, "quant_state", None) or parameter).shape)


def assign_state(recorder: Recorder, optimizers: Iterable[Optimizer]) -> None:
    """Give each layer its weights, their gradients and their optimizer state. A shared weight has one owner."""
    seen: set[Tensor] = set()
    states, assign = [each.state for each in optimizers], recorder.ledger.assign
    for layer, module in recorder.layers.alive():
        parameters = [each for each in module.parameters(recurse=False) if each not in seen]
        parameters = [each for each in parameters if not nn.parameter.is_lazy(each)]
        seen.update(parameters)
        if layer not in recorder.layers.sharded:
            recorder.layers.visits[layer].parameters = sum(map(_count, parameters))
        for buffer in module.buffers(recurse=False):
            assign(buffer, TensorRole.BUFFERS, Category.WEIGHTS, layer)
        for parameter in parameters:
            assign(parameter, TensorRole.PARAMETERS, Category.WEIGHTS, layer)
            if parameter.is_leaf and parameter.grad is not None:
                assign(parameter.grad, TensorRole.PARAMETER_GRADIENTS, Category.GRADIENTS, layer)
            for tensor in tensors_in([state[parameter] for state in states if parameter in state]):
                assign(tensor, TensorRole.OPTIMIZER_STATE, Category.OPTIMIZER, layer)


def count_before_sharding(recorder: Recorder, module: nn.Module) -> None:
    """FSDP may leave each layer only its share of the parameters."""
    layers = recorder.layers
    if layers.layer_of(module) is None:
        layers.add(module, type(module).__name__ if layers.roots else "")
    if layers.layer_of(module) not in layers.sharded:
        assign_state(recorder, [])
        layers.sharded.update(map(layers.layer_of, module.modules()))
