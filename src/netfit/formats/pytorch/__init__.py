"""PyTorch modules: a user's own, or one built by name with no weights behind it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from netfit.errors import SettingError
from netfit.formats.model import Model
from netfit.formats.pytorch.huggingface import HuggingFace
from netfit.formats.pytorch.libraries import Timm, Torchvision
from netfit.formats.pytorch.network import Feed, Network
from netfit.formats.pytorch.own import Factory, Instance

__all__ = ["Feed", "Network", "load"]

_LIBRARIES: dict[str, Callable[[str, str], Network]] = {"torchvision": Torchvision, "timm": Timm, "hf": HuggingFace}


def load(source: Any) -> Model[Network]:
    """An `nn.Module`, `torchvision:NAME`, `timm:NAME`, `hf:REPO`, `file.py:factory` or `package.module:factory`."""
    if isinstance(source, nn.Module):
        return Model(type(source).__name__, "pytorch", Instance(source))
    library, _, name = source.partition(":")
    if library not in _LIBRARIES:
        return Model(source, "pytorch", Factory(source))
    if not name.strip():
        raise SettingError(f"model: {source} names no model; write it like torchvision:resnet50 or hf:gpt2")
    network = _LIBRARIES[library](source, name.strip())
    return Model(source, "pytorch", network, warnings=network.warnings)
