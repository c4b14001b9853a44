"""Runs the built-in loop on the pretend device."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn

from netfit.errors import NetfitError, SettingError
from netfit.formats.pytorch import Network
from netfit.formats.pytorch.network import isolated_globals, summary
from netfit.formats.pytorch.weightless import copy_with
from netfit.memory import Category, Phase, Trace
from netfit.memory.cuda_settings import parse_cache_config
from netfit.runtimes.pytorch import resident
from netfit.runtimes.pytorch.feeding import tensors_in
from netfit.runtimes.pytorch.language.generating import trace_generation
from netfit.runtimes.pytorch.language.loading import as_loaded
from netfit.runtimes.pytorch.language.repeating import repeated, steps_repeat
from netfit.runtimes.pytorch.loop import Loop, converted_dtype
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.parallel import among_ranks
from netfit.runtimes.pytorch.pretend import PretendDevice
from netfit.runtimes.pytorch.pretend.copies import TracedCopies, running_user_code
from netfit.runtimes.pytorch.pretend.libraries.quantized_layers import from_pretrained
from netfit.runtimes.pytorch.recording import Recording, number_layers
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.tracing.ledger import Place
from netfit.runtimes.pytorch.tracing.recorder import Recorder
from netfit.runtimes.pytorch.tracing.sites import model_line
from netfit.runtimes.pytorch.tracing.state import allocating, assign_state, count_before_sharding
from netfit.units import format_names, format_value

_MOST_PASSES = 2
"""With accumulation, every pass after the second allocates as the second does."""


def record(network: Network, settings: PyTorchSettings, steps: int = 2) -> Recording:
    """Load the model, and take one or two steps."""
    options = settings.options
    network = as_loaded(network, settings)
    template = network.template(options.num_classes)
    allocator = parse_cache_config(options.allocator) if options.allocator else None
    pretend = PretendDevice(settings.device, threads=options.threads or 1, allocator=allocator)
    recorder = pretend.recorder
    recorder.assumptions.selected, recorder.assumptions.item = options.selected, options.item
    with isolated_globals(), _explaining(network, settings, recorder), pretend, among_ranks(pretend, options.gpus):
        loop, trace = _run(network, template, settings, pretend, steps)
    trained = settings.training and not loop.own_step
    parameters = loop.module.named_parameters() if trained else ()
    return Recording(
        trace,
        number_layers(recorder.layers.visits, trace, settings.batch or 1),
        recorder.layers.visits,
        recorder.first_backward,
        {name: each.nbytes for name, each in parameters if each.requires_grad and each.grad is None and each.numel()},
        recorder.assumptions.sentences(),
        pretend.was_sized,
    )


def _run(
    network: Network, template: nn.Module, settings: PyTorchSettings, pretend: PretendDevice, steps: int
) -> tuple[Loop, Trace]:
    recorder = pretend.recorder
    copies = TracedCopies(recorder, converted_dtype(template, settings))
    loading: AbstractContextManager[None] = from_pretrained(template, recorder)
    if settings.options.is_sharded:  # FSDP itself moves it to the card, a block at a time.
        copies.place, loading = Place.HOST, nullcontext()
    with resident.moving_to(settings.device, template, recorder.trace), loading:
        module = copy_with(template, copies)
    recorder.layers.hook(module)
    if settings.options.is_sharded:
        copies = TracedCopies(recorder, copies.dtype)  # Nothing else may hold the whole weights.
        count_before_sharding(recorder, module)
    loop = Loop(network, module, settings, pretend.device)
    loop.passes = min(loop.passes, _MOST_PASSES)
    _make_optimizer(loop, recorder)
    for tensor in tensors_in(loop.feed):
        recorder.ledger.assign(tensor, TensorRole.INPUT)
    if settings.mode == "generate":
        assign_state(recorder, [])
        return loop, trace_generation(loop.module, loop.feed.kwargs, settings, recorder)
    runs_user_code = network.runs_user_code or loop.own_step or loop.objective.function

    def step(phase: Phase) -> None:
        recorder.trace.begin(phase)
        with running_user_code(copies) if runs_user_code else nullcontext():
            loop.step()
        gc.collect(0)
        recorder.ledger.settle()
        recorder.layers.in_first_pass = False
        assign_state(recorder, [loop.optimizer] if loop.optimizer else [])

    if steps > 1 and steps_repeat(network, settings):
        with repeated(module, recorder.trace, keeps_output=bool(settings.options.keep_output)):
            step(Phase.FIRST_RUN)
    else:
        for phase in (Phase.FIRST_RUN, Phase.STEADY)[:steps]:
            step(phase)
    return loop, recorder.trace


def _make_optimizer(loop: Loop, recorder: Recorder) -> None:
    def switch(category: Category) -> None:
        recorder.category = category

    with allocating(recorder, Category.OPTIMIZER):
        loop.make_optimizer()
    if loop.optimizer:
        loop.optimizer.register_step_pre_hook(lambda *_: switch(Category.OPTIMIZER))
        loop.optimizer.register_step_post_hook(lambda *_: switch(Category.ACTIVATIONS))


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
        own = [
            f"`{name}`" for name in ("loss", "target", "step", "optimizer_class") if name in settings.options.to_dict()
        ]
        if own and not layer:
            remedy = f"Check your {format_names(own)}, and --input"
        elif isinstance(settings.input, tuple) and (other := network.other_input(settings.input)):
            remedy = f"It is built for one size of input; for this one, write {other}"
        elif settings.batch == 1 and layer and "BatchNorm" in layer.kind and isinstance(error, ValueError):
            remedy = "Batch norm cannot train on one value; add --batch 2, or more"
        if settings.options.parallel:
            remedy += (
                f". If it runs without `parallel`, the model or optimizer may not suit {settings.options.parallel}"
            )
        raise SettingError(
            f"{network.name} fails{place} on a batch of {settings.batch} with input {shape} "
            f"({summary(error)}). {remedy}"
        ) from error
