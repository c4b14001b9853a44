"""A language model's second training step, written from its first, which halves the time of a trace.

The second frees the first's gradients and then allocates just what the first did, less what that made for good.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from netfit.formats.pytorch import Network
from netfit.formats.pytorch.huggingface import HuggingFace
from netfit.memory import Buffer, Category, Phase, Trace
from netfit.memory.trace import LIVE, Alloc, Free
from netfit.runtimes.pytorch.language.options import LanguageOptions
from netfit.runtimes.pytorch.language.stretching import allocate_like
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.roles import TensorRole

_ALIKE_IN_EVERY_STEP = frozenset(
    {*LanguageOptions.help(), "accumulate", "allocator", "checkpoint", "foreach", "freeze", "fused", "keep_output"}
)
"""Options under which that is known to hold."""


def steps_repeat(network: Network, settings: PyTorchSettings) -> bool:
    is_language_model = isinstance(network, HuggingFace) and network.takes_tokens() and network.head.can_generate()
    given = {name for name, value in settings.options.to_dict().items() if not isinstance(value, int | float) or value}
    return is_language_model and settings.training and settings.device.is_gpu and given <= _ALIKE_IN_EVERY_STEP


@contextmanager
def repeated(module: nn.Module, trace: Trace, *, keeps_output: bool) -> Iterator[None]:
    """Around the first step. On leaving, the second is added to the trace."""
    returns: list[int] = []
    with module.register_forward_hook(lambda *_: returns.append(len(trace.events))):
        yield
    start = trace.phase_starts[Phase.FIRST_RUN]
    events = trace.events[start:]
    left = [event.buffer for event in events if isinstance(event, Alloc) and event.buffer.end == LIVE]
    gradients = [each for each in left if each.role is TensorRole.PARAMETER_GRADIENTS]
    output = [each for each in left if each.category is Category.ACTIVATIONS and keeps_output]
    for_good = set(left).difference(gradients, output)
    trace.begin(Phase.STEADY)
    for buffer in gradients:
        trace.free(buffer)
    copies: dict[Buffer, Buffer] = {}
    for moment, event in enumerate(events, start):
        for buffer in output if moment == returns[0] else ():
            trace.free(buffer)
        if isinstance(event, Alloc) and event.buffer not in for_good:
            copies[event.buffer] = allocate_like(trace, event.buffer, event.buffer.size)
        elif isinstance(event, Free) and event.buffer in copies:
            trace.free(copies[event.buffer])
