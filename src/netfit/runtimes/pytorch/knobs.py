"""What `fit` may turn, and what `--vary` may scale."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

from netfit.errors import NetfitError
from netfit.formats.pytorch import Network, detectors
from netfit.formats.pytorch.internals import BatchNorm
from netfit.memory import Category, Role
from netfit.runtimes import Harm, Knob, Scale, Step
from netfit.runtimes.knobs import divisors, smaller_data
from netfit.runtimes.pytorch.blocks import WHOLE_PASS, find_blocks
from netfit.runtimes.pytorch.language.knobs import every_block_knob, prompt_shapes
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.parallel.settings import gpus_knobs
from netfit.runtimes.pytorch.plans import checkpoint_plans
from netfit.runtimes.pytorch.recording import Recording
from netfit.runtimes.pytorch.recordings import recording_of
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.settings import FUSABLE
from netfit.runtimes.size_knobs import (
    MOST_TOKENS,
    PIXEL_STEP,
    TOKEN_STEP,
    batch_knob,
    batch_scale,
    input_knob,
    input_scale,
    scaled,
)
from netfit.shapes import Shape

_LARGEST_SIDE = 1 << 13

# Rough shares of a step's time. They only rank the changes that cost time against each other.
_PASS_OVERHEAD = 0.05
_FORWARD_SHARE = 1 / 3

# What steps leave, roughly. These only choose what to replay.
_STATE_ALONE: dict[Category | Role, float] = {Category.OPTIMIZER: 0, TensorRole.OPTIMIZER_STATE: 1}
_AUTOCAST = smaller_data(0.55)
_HALF = {**smaller_data(0.5), Category.WEIGHTS: 0.5}

# Shares of the budget.
_NEGLIGIBLE = 0.002
_FAR_FROM_FULL = 0.25


def knobs(network: Network, settings: PyTorchSettings) -> list[Knob]:
    """A user's own step decides its passes, its precision and what it keeps, so those are left alone."""
    found = [_implementation(settings), _checkpoint(network, settings)] if settings.training else []
    if settings.options.step is None:
        found += [_micro_batch(network, settings), _keep_output(network, settings), _precision(settings)]
    found = [_if_it_matters(knob, network, settings) for knob in (*found, _input(network, settings)) if knob.steps]
    return [*found, *gpus_knobs(settings, recording_of(network, settings))]


def _if_it_matters(knob: Knob, network: Network, settings: PyTorchSettings) -> Knob:
    """A knob that can save nothing to speak of loses its steps: it would double the search, and fit only by luck."""
    recording, budget = recording_of(network, settings), settings.budget or 0
    if knob.name == "keep_output" and recording.kept_bytes < _NEGLIGIBLE * budget:
        return replace(knob, steps=[])
    if knob.name == "implementation" and _in_the_update(recording) < _FAR_FROM_FULL * budget:
        return replace(knob, steps=[])
    return knob


def _in_the_update(recording: Recording) -> int:
    """The process while the optimizer's temporary tensors are at their most, its context and cache aside."""
    live = most = 0
    for _, buffer, change in recording.trace.changes():
        if not buffer.pool.host:
            live += change
        if buffer.category is Category.OPTIMIZER:
            most = max(most, live)
    return most


def _most_activations(recording: Recording) -> int:
    changes = (change for _, buffer, change in recording.trace.changes() if buffer.category is Category.ACTIVATIONS)
    return max(accumulate(changes, initial=0))


def scales(network: Network, settings: PyTorchSettings) -> list[Scale]:
    assert settings.batch is not None
    found = [batch_scale(settings.batch, _least_batch(network, settings))]
    if shapes := _input_shapes(network, settings):
        found.append(input_scale(settings.input, shapes))
    return found


def _normalises_batches(network: Network, settings: PyTorchSettings) -> bool:
    modules = network.template(settings.options.num_classes).modules()
    return settings.training and any(isinstance(each, BatchNorm) for each in modules)


def _least_batch(network: Network, settings: PyTorchSettings) -> int:
    return 2 if _normalises_batches(network, settings) else 1


def _micro_batch(network: Network, settings: PyTorchSettings) -> Knob:
    batch, least = settings.batch or 1, _least_batch(network, settings)
    if not settings.training:
        return batch_knob(batch_scale(batch), divisors(batch), "slower: {size} at a time")
    steps = []
    for size in (size for size in divisors(batch)[::-1] if least <= size < batch):
        passes = settings.options.passes * batch // size
        cost = f"slower: {passes} passes for each update"
        cost += f", and batch norm sees {size} samples at a time" if least > 1 else ""
        # With batch norm a smaller batch changes the gradients, so any recomputation is preferred.
        slowdown = _PASS_OVERHEAD * (batch // size - 1) + (least > 1)
        changes = {"batch": size, "accumulate": passes}
        steps.append(Step(size, changes, Harm.TIME, cost, slowdown, smaller_data(size / batch)))
    return Knob("batch", batch, steps, ordered=True)


def _implementation(settings: PyTorchSettings) -> Knob:
    options, steps = settings.options, []
    if settings.optimizer in FUSABLE and not options.fused:
        changes = {"fused": True, "foreach": False}
        steps.append(
            Step("fused", changes, Harm.NOTHING, "nothing: the same update, in one kernel", leaves=_STATE_ALONE)
        )
    elif options.foreach and settings.optimizer != "none":
        steps.append(
            Step("loop", {"foreach": False}, Harm.TIME, "slower: one parameter at a time", _PASS_OVERHEAD, _STATE_ALONE)
        )
    present = "fused" if options.fused else "foreach" if options.foreach else "loop"
    return Knob("implementation", present, steps, ordered=True)


def _keep_output(network: Network, settings: PyTorchSettings) -> Knob:
    recording = recording_of(network, settings)
    left = 1 - recording.kept_bytes / max(_most_activations(recording), 1)
    cost = "nothing: the output is deleted once it has been used"
    step = Step(False, {"keep_output": False}, Harm.NOTHING, cost, leaves={Category.ACTIVATIONS: left})
    return Knob("keep_output", True, [step] if settings.options.keep_output else [], ordered=True)


def _checkpoint(network: Network, settings: PyTorchSettings) -> Knob:
    """Plans that save more and more. One that the user gave is left as it is, since blocks may not overlap."""
    if planned := settings.options.checkpoint:
        return Knob("checkpoint", ",".join(planned), [])
    if whole := every_block_knob(network, settings, recording_of(network, settings)):
        return whole
    template = network.template(settings.options.num_classes)
    recording = recording_of(network, settings)
    steps = []
    for plan in checkpoint_plans(find_blocks(template, recording, settings.batch or 1), recording):
        names, work = plan.names, plan.work / WHOLE_PASS
        cost = f"slower: about {work:.0%} of the forward pass runs twice"
        leaves: dict[Category | Role, float] = {Category.ACTIVATIONS: plan.left, Category.GRADIENTS: plan.left}
        title = f"{len(names)} of {plan.among} blocks"
        steps.append(Step(title, {"checkpoint": names}, Harm.TIME, cost, work * _FORWARD_SHARE, leaves))
    return Knob("checkpoint", "none", steps, ordered=True)


def _precision(settings: PyTorchSettings) -> Knob:
    half = "fp16" if settings.device.is_gpu else "bf16"
    steps = []
    if settings.training and settings.precision == "fp32":
        steps.append(
            Step("amp", {"precision": "amp"}, Harm.PRECISION, f"most arithmetic is done in {half}", leaves=_AUTOCAST)
        )
    elif not settings.training and settings.precision in ("fp32", "amp"):
        steps.append(
            Step(half, {"precision": half}, Harm.PRECISION, f"weights and arithmetic are in {half}", leaves=_HALF)
        )
    return Knob("precision", settings.precision, steps)


def _input(network: Network, settings: PyTorchSettings) -> Knob:
    scale = input_scale(settings.input, _input_shapes(network, settings))
    return input_knob(scale, cost="each sample is cut down to {shape}")


def _input_shapes(network: Network, settings: PyTorchSettings) -> list[Shape]:
    """The present shape among smaller and larger ones that the model takes, or nothing if it takes no other."""
    shape = settings.input
    if shape is None or isinstance(shape, Mapping) or settings.options.example is not None:
        return []
    if detectors.is_detector(network.template(settings.options.num_classes)):
        return []  # It resizes its images itself.
    if prompts := prompt_shapes(network, settings):
        return prompts
    # An image's height and width; or a sequence's length, which may come first or last.
    for axes in [(len(shape) - 2, len(shape) - 1)] if len(shape) > 2 else [(axis,) for axis in range(len(shape))]:
        present = max(shape[axis] for axis in axes)
        step = PIXEL_STEP if present > 2 * PIXEL_STEP else TOKEN_STEP
        most = _LARGEST_SIDE if len(axes) > 1 else network.longest_sequence() or MOST_TOKENS
        shapes = [scaled(shape, axes, size, step) for size in sorted({present, *range(step, most + 1, step)})]
        here = shapes.index(shape)
        if any(_takes(network, settings, other) for other in shapes[here + 1 : here + 2] or shapes[here - 1 : here]):
            least = next((i for i in range(min(here, 4)) if _takes(network, settings, shapes[i])), min(here, 4))
            return shapes[least:]
    return []


def _takes(network: Network, settings: PyTorchSettings, shape: Shape) -> bool:
    mode = settings.mode if settings.options.step else "infer"
    try:
        recording_of(network, replace(settings, mode=mode, input=shape), steps=1)
    except NetfitError:
        return False
    return True
