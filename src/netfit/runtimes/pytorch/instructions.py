"""The lines of Python that take a program from one set of settings to another."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping

from netfit.formats.pytorch import Network, detectors
from netfit.runtimes.pytorch.allocator_knob import allocator_lines
from netfit.runtimes.pytorch.language.instructions import language_lines, trainer_comments
from netfit.runtimes.pytorch.loop import DTYPES, OPTIMIZERS, optimizer_keywords
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.parallel.settings import parallel_lines
from netfit.units import format_shape

_WIDTH = 72


def instructions(network: Network, before: PyTorchSettings, after: PyTorchSettings) -> list[str]:
    first, sharding = allocator_lines(before, after), parallel_lines(network, before, after)
    if (lines := language_lines(network, before, after)) is not None:
        return [*first, *lines, *sharding]
    loop = _training_step(network, before, after) if after.training else _inference(before, after)
    return [*first, *sharding, *_setup(before, after), *loop, *trainer_comments(network, before, after)]


def _setup(before: PyTorchSettings, after: PyTorchSettings) -> Iterator[str]:
    if before.batch != after.batch:
        yield f"batch_size = {after.batch}"
    if before.input != after.input and after.input and not isinstance(after.input, Mapping):
        if len(after.input) > 2:
            yield f"image_size = {after.input[-2:]}  # resize or crop each image to this"
        else:
            yield f"input_shape = {after.input}  # cut each sample to {format_shape(after.input)}"
    if before.precision != after.precision and after.precision in DTYPES:
        yield f"model.to({DTYPES[after.precision]})  # and the floating-point inputs"
    if before.options.checkpoint != after.options.checkpoint:
        names = ", ".join(f'"{name}"' for name in after.options.checkpoint or ())
        yield "netfit.checkpoint_blocks(model, ["
        yield from textwrap.wrap(names, _WIDTH, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
        yield "])"
    if after.optimizer in OPTIMIZERS and optimizer_keywords(before) != optimizer_keywords(after):
        keywords = ", ".join(f"{name}={value}" for name, value in optimizer_keywords(after).items())
        yield f"optimizer = torch.optim.{OPTIMIZERS[after.optimizer]}(model.parameters(), lr=lr, {keywords})"


def _training_step(network: Network, before: PyTorchSettings, after: PyTorchSettings) -> Iterator[str]:
    amp, passes, kept = after.precision == "amp", after.options.passes, after.options.keep_output
    if (amp, passes, kept) == (before.precision == "amp", before.options.passes, before.options.keep_output):
        return
    scaled = amp and after.device.is_gpu
    if network.has_own_loss() and after.options.loss is None:
        batch, body = "inputs", ["output = model(**inputs)", "loss = output.loss"]
    elif detectors.is_detector(network.template(after.options.num_classes)) and after.options.loss is None:
        batch, body = "(images, targets)", ["output = model(images, targets)", "loss = sum(output.values())"]
    else:
        batch, body = "(inputs, target)", ["output = model(inputs)", "loss = criterion(output, target)"]
    if amp:
        body = [f'with torch.autocast("{after.device.kind}"):', *(f"    {line}" for line in body)]
    if not kept:
        body.append("del output")
    loss = f"loss / {passes}" if passes > 1 else "loss"
    body.append(f"scaler.scale({loss}).backward()" if scaled else f"{f'({loss})' if passes > 1 else loss}.backward()")
    update = ["scaler.step(optimizer)", "scaler.update()"] if scaled else ["optimizer.step()"]
    update.append("optimizer.zero_grad()")
    if scaled:
        yield "scaler = torch.amp.GradScaler()"
    if passes > 1:
        yield f"for count, {batch} in enumerate(loader, 1):"
        update = [f"if count % {passes} == 0:", *(f"    {line}" for line in update)]
    else:
        yield f"for {batch.strip('()')} in loader:"
    yield from (f"    {line}" for line in (*body, *update))


def _inference(before: PyTorchSettings, after: PyTorchSettings) -> Iterator[str]:
    if before.options.keep_output != after.options.keep_output:
        yield "del output  # before the next call of the model"
