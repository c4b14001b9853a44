"""Several GPUs as settings: their defaults, how `fit` adds cards, and the lines that do so."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from netfit.errors import SettingError
from netfit.formats.pytorch import Network
from netfit.memory import Category, Role
from netfit.memory.trace import LIVE
from netfit.runtimes import Harm, Knob, Scale, Step
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.parallel.options import GPU_COUNTS
from netfit.runtimes.pytorch.parallel.units import shard_units
from netfit.runtimes.pytorch.recording import Recording
from netfit.runtimes.pytorch.roles import TensorRole

_USUAL_COUNTS = (2, 4, 8, 16, 32, 64)
_SHARDED: tuple[Category | Role, ...] = (Category.WEIGHTS, Category.OPTIMIZER, TensorRole.PARAMETER_GRADIENTS)
_STATE = (Category.WEIGHTS, Category.GRADIENTS, Category.OPTIMIZER)
_WORTH_SHARDING = 0.4
"""The share of the budget that weights, gradients and optimizer state must take."""


def resolve_parallel(settings: PyTorchSettings) -> PyTorchSettings:
    options = settings.options
    if options.parallel is None:
        if (options.gpus or 1) > 1:
            raise SettingError(
                "gpus: say how they share the work; add --set parallel=ddp for a copy of the model on each, or "
                "parallel=fsdp for a share of it"
            )
        return settings.changed({"gpus": None})
    if settings.mode == "generate":
        raise SettingError(
            "parallel: generation on several cards splits layers or tensors, which is not modelled; leave it out"
        )
    if options.parallel == "ddp" and not settings.training:
        raise SettingError("parallel: ddp is for training; in inference each card needs what one alone does")
    if options.parallel == "fsdp1" and options.quantize:
        raise SettingError("parallel: fsdp1 is not modelled with quantized weights; use fsdp")
    return settings.changed({"gpus": options.gpus or 2})


def _sharded_over(settings: PyTorchSettings, count: int) -> dict[str, Any]:
    options = settings.options
    if count == 1:
        return {"parallel": None, "gpus": None}
    return {"parallel": options.parallel if options.is_sharded else "fsdp", "gpus": count}


def _can_shard(settings: PyTorchSettings) -> bool:
    """In inference a server would split the layers or the tensors instead, and a user's step is for one card."""
    is_ours = settings.training and settings.device.is_gpu and settings.options.step is None
    return bool(settings.options.parallel) or is_ours


def gpus_knobs(settings: PyTorchSettings, recording: Recording) -> list[Knob]:
    """The last resort, since it takes hardware; and none where it is not the weights that fill the card."""
    if not _can_shard(settings):
        return []
    options, present, steps = settings.options, settings.options.gpus or 1, []
    shared_by = present if options.is_sharded else 1
    counts = sorted(each for each in {present, *_USUAL_COUNTS} if each >= present and each > shared_by)
    state = sum(each.size for each in recording.trace.buffers if each.end == LIVE and each.category in _STATE)
    for count in counts if state > _WORTH_SHARDING * (settings.budget or 0) else ():
        cost = f"{count} cards share the weights, with FSDP"
        cost += "; each takes a batch of its own" if count > present else ""
        harm = Harm.HARDWARE if count > present else Harm.TIME
        leaves = dict.fromkeys(_SHARDED, shared_by / count)
        steps.append(Step(count, _sharded_over(settings, count), harm, cost, leaves=leaves))
    return [Knob("gpus", f"{present} with DDP" if options.parallel == "ddp" else present, steps, ordered=True)]


def gpus_scales(settings: PyTorchSettings) -> list[Scale]:
    """Only FSDP needs less on more cards, so under DDP no value is the present one."""
    present = settings.options.gpus or 1
    counts = sorted({present, *GPU_COUNTS}, reverse=True)
    value = None if settings.options.parallel == "ddp" else present
    return [Scale("gpus", counts, partial(_sharded_over, settings), value)] if _can_shard(settings) else []


def parallel_lines(network: Network, before: PyTorchSettings, after: PyTorchSettings) -> Iterator[str]:
    options = after.options
    if (before.options.parallel, before.options.gpus) == (options.parallel, options.gpus):
        return
    count = options.gpus or 1
    start = f"--nproc-per-node {count}" if count <= 8 else f"--nnodes {-(-count // 8)} --nproc-per-node 8"
    yield f"# start it with: torchrun {start} train.py" if count > 1 else "# one card is enough"
    if options.parallel == "fsdp" and before.options.parallel != "fsdp":
        template = network.template(options.num_classes)
        units = set(shard_units(template))
        kinds = sorted({type(unit).__name__ for unit in units})
        yield "from torch.distributed.fsdp import fully_shard"
        yield 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'
        if sum(type(each).__name__ in kinds for each in template.modules()) == len(units):
            yield f"for block in [m for m in model.modules() if type(m).__name__ in {kinds}]:"
        else:
            names = [name for name, each in template.named_modules() if each in units]
            yield f"for block in map(model.get_submodule, {names}):"
        yield "    fully_shard(block)"
        yield "fully_shard(model)  # in place of model.cuda(), and before the optimizer is made"
