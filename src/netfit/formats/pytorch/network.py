"""What netfit needs to know of a PyTorch model: how to build it and what to feed it."""

from __future__ import annotations

import gc
import logging
import random
import sys
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import nn

from netfit.errors import NetfitError, SettingError
from netfit.formats.pytorch import detectors
from netfit.formats.pytorch.internals import own_parameters, submodules
from netfit.formats.pytorch.weightless import without_weights
from netfit.shapes import Shape

IMAGE_SIDE = 224
TOKENS = 128

_one_at_a_time = threading.RLock()


class Feed(NamedTuple):
    """The arguments of one call of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Network(ABC):
    """A way to build one model, and to make up inputs for it."""

    runs_user_code: ClassVar[bool] = False
    takes_arguments: ClassVar[bool] = False
    """Whether its name can be followed by arguments in brackets."""

    def __init__(self, source: str | nn.Module) -> None:
        self.source = source
        self.name = source if isinstance(source, str) else type(source).__name__
        self.warnings: tuple[str, ...] = ()
        self._templates: dict[int | None, nn.Module] = {}

    @abstractmethod
    def build(self, classes: int | None) -> nn.Module:
        """A new module with real weights, and a head for `classes` if that is given."""

    def template(self, classes: int | None = None) -> nn.Module:
        """The module to copy for each trace. It is never run or changed."""
        if classes not in self._templates:
            with refusing(f"{self.name} could not be built"), isolated_globals(), without_weights():
                self._templates[classes] = self.build(classes)
        return self._templates[classes]

    def default_shape(self) -> Shape | None:
        """One sample's shape, where the model says what it is."""
        if detectors.is_detector(self.template()):
            return detectors.PHOTO
        first = first_layer(self.template())
        if isinstance(first, nn.Conv2d):
            return first.in_channels or 3, IMAGE_SIDE, IMAGE_SIDE
        if isinstance(first, nn.Linear) and first.in_features:
            return (first.in_features,)
        return (TOKENS,) if isinstance(first, nn.Embedding) else None

    def variant(self, classes: int | None, *, training: bool) -> str:
        """A sentence on what was built, where the name leaves a choice that changes the memory."""
        return ""

    def other_input(self, shape: Shape) -> str:
        """How to build it for samples of this shape, if it is built for one size and that is not it."""
        return ""

    def longest_sequence(self) -> int | None:
        return None

    def has_own_loss(self) -> bool:
        """Whether it takes its labels as keywords and returns the loss."""
        return False

    def takes_tokens(self) -> bool:
        return isinstance(first_layer(self.template()), nn.Embedding | nn.EmbeddingBag)

    def feed(self, module: nn.Module, shape: Shape, dtype: torch.dtype, device: torch.device) -> Feed:
        """Made-up inputs of a full `shape`."""
        if detectors.is_detector(module):
            return Feed(detectors.images_and_targets(module, shape, dtype, device), {})
        are_tokens = self.takes_tokens() and len(shape) <= 2
        return Feed((made_up(shape, torch.long if are_tokens else dtype, device),), {})


def first_layer(module: nn.Module) -> nn.Module | None:
    """The first leaf that has parameters. Attention counts as one, since the layer inside it is its last."""
    leaves = (each for each in module.modules() if not submodules(each) or isinstance(each, nn.MultiheadAttention))
    return next((each for each in leaves if own_parameters(each)), None)


def made_up(shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, device=device)
    return torch.randint(2, shape, dtype=dtype, device=device)


def summary(error: BaseException) -> str:
    """An exception of PyTorch's or a user's, as part of a sentence."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('. ')}" if lines else type(error).__name__


@contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Turn whatever other people's code raises into a refusal."""
    try:
        yield
    except NetfitError:
        raise
    except (Exception, SystemExit) as error:
        raise SettingError(f"{problem} ({summary(error)})") from error


@contextmanager
def isolated_globals() -> Iterator[None]:
    """Run a model's code the same way each time, quietly, and leaving the caller's random numbers alone.

    All of that is the whole process's state, so threads take turns.
    """
    with _one_at_a_time, warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr), ExitStack() as restore:
        restore.enter_context(torch.inference_mode(False))
        restore.callback(torch.set_autocast_enabled, "cpu", torch.is_autocast_enabled("cpu"))
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # The little that is really computed is slower on several, if the cores are busy.
        restore.callback(logging.disable, logging.root.manager.disable)
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(random.setstate, random.getstate())
        restore.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()  # Tensors held in cycles go at the end of a step, not whenever the collector happens to run.
        torch.set_autocast_enabled("cpu", False)
        logging.disable(max(logging.root.manager.disable, logging.WARNING))
        for seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
            seed(0)
        yield
