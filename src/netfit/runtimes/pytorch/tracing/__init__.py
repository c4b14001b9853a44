"""Runs a job's loop on the meta device, and gives what the real device would have allocated."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from netfit.errors import NetfitError, SettingError
from netfit.formats.pytorch import Network
from netfit.formats.pytorch.network import isolated_globals, summary
from netfit.formats.pytorch.weightless import META, copy_with
from netfit.memory import Category, Phase, Trace
from netfit.runtimes import Layer
from netfit.runtimes.pytorch import resident
from netfit.runtimes.pytorch.feeding import tensors_in
from netfit.runtimes.pytorch.loop import Loop, converted_dtype
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.pressure import Capacities, find_capacities
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.tracing.choices import choosing_for
from netfit.runtimes.pytorch.tracing.dependent import model_line
from netfit.runtimes.pytorch.tracing.layers import LayerWatch, Visit
from netfit.runtimes.pytorch.tracing.meta_copies import MetaCopies, running_user_code
from netfit.runtimes.pytorch.tracing.recorder import Recorder
from netfit.units import format_names, format_value

_MOST_PASSES = 2
"""With accumulation, every pass after the second allocates as the second does."""


@dataclass(frozen=True)
class Recording:
    trace: Trace
    """On a GPU the context in it is a stand-in: see `resident.with_context`."""
    layers: Sequence[Layer]
    visits: Sequence[Visit]
    """Every submodule, including those that are not among the layers."""
    first_backward: int | None
    unused: dict[str, int]
    """Bytes of each parameter that wants a gradient and gets none."""
    assumptions: Sequence[str]

    @cached_property
    def capacities(self) -> Capacities:
        """Of the CUDA cache. They take a search, which every card that shares the recording is spared."""
        return find_capacities(self.trace)

    @property
    def kept_bytes(self) -> int:
        """Activations that the first step leaves to the second."""
        moment = self.trace.phase_span(Phase.STEADY).start
        kept = (each for each in self.trace.buffers if each.start < moment <= each.end)
        return sum(b.size for b in kept if b.category is Category.ACTIVATIONS and b.role is not TensorRole.INPUT)


def record(network: Network, settings: PyTorchSettings) -> Recording:
    template = network.template(settings.options.num_classes)
    recorder = Recorder(resident.new_trace(settings.device), settings)
    explaining = _explaining(network, settings, recorder)
    with isolated_globals(), explaining, recorder, choosing_for(recorder):
        loop = _run(network, template, settings, recorder)
        recorder.ledger.close()
    trained = settings.training and not loop.own_step
    parameters = loop.module.named_parameters() if trained else ()
    return Recording(
        recorder.trace,
        _layers(recorder, settings.batch or 1),
        recorder.layers.visits,
        recorder.first_backward,
        {name: each.nbytes for name, each in parameters if each.requires_grad and each.grad is None},
        list(recorder.assumptions.made),
    )


def _run(network: Network, template: nn.Module, settings: PyTorchSettings, recorder: Recorder) -> Loop:
    copies = MetaCopies(recorder, converted_dtype(template, settings))
    with resident.moving_to(settings.device, template, recorder.trace):
        module = copy_with(template, copies)
    for each in module.modules():
        if isinstance(each, nn.TransformerEncoder):
            each.use_nested_tensor = False  # Leaving out padding saves nothing on a batch of full sequences.
    recorder.layers = LayerWatch(module)
    loop = Loop(network, module, settings, META)
    loop.passes = min(loop.passes, _MOST_PASSES)
    _make_optimizer(loop, recorder)
    _assign(recorder, tensors_in(loop.feed), None, TensorRole.INPUT)
    runs_user_code = network.runs_user_code or loop.own_step or loop.objective.function
    for phase in (Phase.FIRST_RUN, Phase.STEADY):
        recorder.trace.begin(phase)
        with running_user_code(copies) if runs_user_code else nullcontext():
            loop.step()
        gc.collect(0)
        recorder.ledger.settle()
        recorder.layers.in_first_pass = False
        _assign_state(recorder, loop)
    return loop


def _make_optimizer(loop: Loop, recorder: Recorder) -> None:
    def switch(category: Category) -> None:
        recorder.category = category

    switch(Category.OPTIMIZER)
    loop.make_optimizer()
    switch(Category.ACTIVATIONS)
    if loop.optimizer:
        loop.optimizer.register_step_pre_hook(lambda *_: switch(Category.OPTIMIZER))
        loop.optimizer.register_step_post_hook(lambda *_: switch(Category.ACTIVATIONS))


def _assign_state(recorder: Recorder, loop: Loop) -> None:
    """Give each layer its weights, their gradients and their optimizer state. A shared weight has one owner."""
    seen: set[Tensor] = set()
    state = loop.optimizer.state if loop.optimizer else {}
    for layer, module in enumerate(recorder.layers.modules):
        parameters = [each for each in module.parameters(recurse=False) if each not in seen]
        parameters = [each for each in parameters if not nn.parameter.is_lazy(each)]
        seen.update(parameters)
        recorder.layers.visits[layer].parameters = sum(each.numel() for each in parameters)
        _assign(recorder, parameters, layer, TensorRole.PARAMETERS, Category.WEIGHTS)
        _assign(recorder, tensors_in(module._buffers), layer, TensorRole.BUFFERS, Category.WEIGHTS)
        _assign(recorder, tensors_in([each.grad for each in parameters]), layer, TensorRole.PARAMETER_GRADIENTS)
        _assign(recorder, tensors_in([state.get(each) for each in parameters]), layer, TensorRole.OPTIMIZER_STATE)


def _assign(
    recorder: Recorder, tensors: Sequence[Tensor], layer: int | None, role: TensorRole, category: Category | None = None
) -> None:
    for tensor in tensors:
        if buffer := recorder.ledger.buffer(tensor):
            buffer.layer, buffer.label, buffer.role = layer, role.value, role
            buffer.category = category or buffer.category


def _layers(recorder: Recorder, batch: int) -> list[Layer]:
    """The leaves that ran and whatever else owns memory, in the order of their first calls. Buffers are renumbered."""
    visits, buffers = recorder.layers.visits, recorder.trace.buffers
    owners = {buffer.layer for buffer in buffers}
    kept = [i for i, visit in enumerate(visits) if i in owners or (visit.is_leaf and visit.order is not None)]
    kept.sort(key=lambda i: (visits[i].order is None, visits[i].order))
    positions: dict[int | None, int] = {layer: position for position, layer in enumerate(kept)}
    for buffer in buffers:
        buffer.layer = positions.get(buffer.layer)
    rows = (visits[layer] for layer in kept)
    return [Layer(row.name or row.kind, row.kind, row.shape, row.parameters, row.flops // batch) for row in rows]


@contextmanager
def _explaining(network: Network, settings: PyTorchSettings, recorder: Recorder) -> Iterator[None]:
    try:
        yield
    except NetfitError:
        raise
    except (Exception, SystemExit) as error:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        layer = recorder.layers.innermost(frames)
        place = f" in {layer.title}" if layer and layer.name else ""
        if line := model_line(frames):
            place += f" at {line}"
        shape = format_value(settings.input or ())
        remedy = "Check --input and --batch, or pass real inputs as the option `example`"
        own = [f"`{name}`" for name in ("loss", "target", "step") if name in settings.options.to_dict()]
        if own and not layer:
            remedy = f"Check your {format_names(own)}, and --input"
        raise SettingError(
            f"{network.name} fails{place} on a batch of {settings.batch} with input {shape} "
            f"({summary(error)}). {remedy}"
        ) from error
