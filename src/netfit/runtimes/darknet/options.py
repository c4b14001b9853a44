"""Darknet's options, and how they and netfit's keywords settle into one set of settings."""

from __future__ import annotations

import re
from dataclasses import dataclass, make_dataclass, replace
from typing import Any, TypeAlias

from netfit.errors import SettingError
from netfit.formats.darknet.network import Detection, Head, Layer, NetOptions, Network
from netfit.formats.darknet.shapes import infer_shapes, input_dims
from netfit.runtimes.options import Options, choice, count, flag, number, option, size
from netfit.runtimes.settings import Settings
from netfit.shapes import InputSpec

_OTHER_NET_KEYS = (
    "max_batches learning_rate learning_rate_min sgdr_cycle sgdr_mult momentum decay track augment_speed "
    "sequential_subdivisions try_fix_nan weights_reject_freq equidistant_point badlabels_rejection_percentage "
    "num_sigmas_reject_badlabels ema_alpha use_cuda_graph B1 B2 eps max_crop min_crop flip blur gaussian_noise mixup "
    "cutmix mosaic letter_box mosaic_bound contrastive_jit_flip contrastive_color unsupervised label_smooth_eps "
    "attention max_chart_loss angle aspect saturation exposure hue power policy burn_in step scale steps scales "
    "seq_scales gamma show_receptive_field"
)
_SIDES = ("channels", "height", "width")


def _cfg_value(value: Any, name: str) -> str:
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    text = str(int(value) if isinstance(value, bool) else value).replace(" ", "")
    if not re.fullmatch(r"[\w.,+-]{1,1000}", text, re.ASCII):
        raise SettingError(f"{name}: {value!r} cannot stand in a cfg; give a number, a word or a list of numbers")
    return text


def _switch(value: Any, name: str) -> int:
    return int(flag(value, name))


def _level(value: Any, name: str) -> int:
    return int(choice("0", "1", "2", "3")(int(value) if isinstance(value, bool) else value, name))


def _random(value: Any, name: str) -> float:
    return tidy(number(0, 1000)(value, name))


def tidy(value: float) -> float:
    """A whole number without its '.0', as a cfg has it."""
    return int(value) if value == int(value) else value


@dataclass(frozen=True)
class DarknetOptions(Options):
    """The command, the build, and the keys of [net] that bear on memory."""

    entry: str | None = option(choice("detector", "classifier", "rnn"), "the command; by default what the cfg is for")
    cudnn: bool | None = option(flag, "built with CUDNN=1 (the default on a GPU)")
    cudnn_half: bool | None = option(flag, "built with CUDNN_HALF=1; the same as precision fp16")
    cudnn_workspace: int | None = option(size, "the workspace that Darknet's log gives, in place of the modelled one")
    map: bool | None = option(flag, "train with -map")
    batch: int | None = option(count(), "[net] images in one training update; inference ignores it")
    subdivisions: int | None = option(count(), "[net] passes that one training batch is split into")
    width: int | None = option(count(), "[net] input width")
    height: int | None = option(count(), "[net] input height")
    channels: int | None = option(count(), "[net] input channels")
    inputs: int | None = option(count(), "[net] input values of a network that takes no image")
    time_steps: int | None = option(count(), "[net] steps of a recurrent network held at once")
    adam: int | None = option(_switch, "[net] keep Adam's state, even in inference")
    optimized_memory: int | None = option(_level, "[net] 1 shares gradient buffers; 2 and 3 use pinned host memory")
    workspace_size_limit_MB: float | None = option(number(0, 1 << 30), "[net] cap at optimized_memory 2 or 3")
    resize_step: int | None = option(count(), "[net] the multiple that `random` rounds sizes to")
    dynamic_minibatch: int | None = option(_switch, "[net] larger mini-batches at the smaller sizes of `random`")
    loss_scale: float | None = option(number(), "[net] other than 1, CUDNN_HALF trains in half precision after burn-in")
    adversarial_lr: float | None = option(number(), "[net] other than 0, training also keeps the input's gradient")
    contrastive: int | None = option(_switch, "[net] contrastive loss, which needs a mini-batch of 2 or more")
    random: float | None = option(_random, "the heads' `random`: 0 off, 1 resizes by up to 1.4, or the factor itself")


AllOptions: type[DarknetOptions] = make_dataclass(
    "AllOptions",
    [(key, str | None, option(_cfg_value, "[net] no effect on memory")) for key in _OTHER_NET_KEYS.split()],
    bases=(DarknetOptions,),
    namespace={"__module__": __name__},
    frozen=True,
)
"""Adds the keys of [net] that no rule reads, which `fit --write` passes on to the cfg."""

DarknetSettings: TypeAlias = Settings[DarknetOptions]
_NET_KEYS = frozenset([*NetOptions._fields, *_OTHER_NET_KEYS.split()])


def deciding_head(network: Network) -> Layer | None:
    """The layer whose `random` counts (detector.c `train_detector`)."""
    last = network.layers[-1]
    heads = (layer for layer in reversed(network.layers) if isinstance(layer.op, Head))
    return next(heads, last if isinstance(last.op, Detection) else None)


def own_random(network: Network) -> float:
    head = deciding_head(network)
    return tidy(max(head.op.random, 0)) if head and isinstance(head.op, Head | Detection) else 0


def resolve(network: Network, settings: DarknetSettings) -> DarknetSettings:
    """Fill in the defaults. An option that says what a keyword says is folded into the keyword."""
    given, net, gpu = settings.options, network.net, settings.device.is_gpu
    first = input_dims(network, _input(network, settings.input, given))
    infer_shapes(network, first)
    entry = given.entry or ("detector" if deciding_head(network) else "classifier" if first.c else "rnn")
    if given.map and not (settings.training and entry == "detector"):
        raise SettingError("map: only `detector train` has -map; add --mode train for a detector, or leave it out")
    settings = replace(settings, input=first.shape, precision=_precision(settings))
    options = replace(given, entry=entry, cudnn=given.cudnn is not False if gpu else None, cudnn_half=None)
    options = replace(options, width=None, height=None, channels=None, inputs=None)
    if not settings.training:
        adam = int(net.adam != 0) if given.adam is None else given.adam
        return replace(settings, batch=settings.batch or 1, options=replace(options, adam=adam))

    options = replace(options, batch=None, adam=None, subdivisions=given.subdivisions or net.subdivisions)
    if gpu and given.optimized_memory is None:
        options = replace(options, optimized_memory=min(net.optimized_memory, 3))
    if entry == "detector" and given.random is None:
        options = replace(options, random=own_random(network))
    if given.batch and settings.batch not in (None, given.batch):
        raise _contradiction(f"batch={given.batch}", f"--batch {settings.batch}")
    if settings.optimizer and given.adam not in (None, settings.optimizer == "adam"):
        raise _contradiction(f"adam={given.adam}", f"--optimizer {settings.optimizer}")
    optimizer = settings.optimizer or ("adam" if (net.adam if given.adam is None else given.adam) else "sgd")
    batch = given.batch or settings.batch or max(net.batch, 1)
    return replace(settings, batch=batch, optimizer=optimizer, options=options)


def _input(network: Network, given: InputSpec | None, options: DarknetOptions) -> InputSpec | None:
    values = zip((*_SIDES, "inputs"), (options.channels, options.height, options.width, options.inputs), strict=True)
    sides: dict[str, Any] = {key: value for key, value in values if value}
    if not sides:
        return given
    own = network.net if given is None else network.net._replace(**_as_keys(input_dims(network, given).shape))
    net = own._replace(**sides)
    if given is not None and net != own:
        raise _contradiction(" ".join(f"{key}={value}" for key, value in sides.items()), "--input")
    shape = (net.channels, net.height, net.width)
    if not all(shape) and not sides.keys() & set(_SIDES):
        return (net.inputs,)
    if not all(shape) or sides.get("inputs") not in (None, net.channels * net.height * net.width):
        raise SettingError("width, height, channels and inputs do not make one input; pass --input CxHxW instead")
    return shape


def _as_keys(shape: tuple[int, ...]) -> dict[str, Any]:
    return dict(zip(_SIDES if len(shape) == 3 else ("inputs",), shape, strict=True))


def _precision(settings: DarknetSettings) -> str:
    options, asked = settings.options, settings.precision not in (None, "fp32")
    half = asked if options.cudnn_half is None else options.cudnn_half
    if settings.precision and half != asked:
        raise _contradiction(f"cudnn_half={int(half)}", f"--precision {settings.precision}")
    needs_cudnn = half or options.cudnn_workspace is not None
    if not settings.device.is_gpu and (needs_cudnn or options.cudnn):
        raise SettingError("device: cuDNN and half precision need a GPU; use --device cuda, or leave them out")
    if needs_cudnn and options.cudnn is False:
        raise SettingError("cudnn: half precision and cudnn_workspace need cuDNN; leave them out, or leave cudnn on")
    return settings.precision or ("fp16" if half else "fp32")


def _contradiction(option: str, keyword: str) -> SettingError:
    return SettingError(f"the option {option} contradicts {keyword}; give one of them")


def net_values(settings: DarknetSettings) -> dict[str, Any]:
    """The [net] keys that resolved settings stand for."""
    assert isinstance(settings.input, tuple)
    values = {key: value for key, value in settings.options.to_dict().items() if key in _NET_KEYS}
    if settings.training:
        values |= {"batch": settings.batch, "adam": int(settings.optimizer == "adam")}
    return values | _as_keys(settings.input)
