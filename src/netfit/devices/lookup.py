"""From what a user writes after `--device` to a device."""

from __future__ import annotations

import os
import re
from pathlib import Path

from netfit.devices.catalogue import cards, matching_cards
from netfit.devices.device import CPU, CUDA, OPENCL, Device
from netfit.devices.local import local_device
from netfit.devices.profile import read_profile
from netfit.errors import FileError, SettingError, suggestion
from netfit.units import format_size

_GENERAL = {"cpu": CPU, "cuda": CUDA, "gpu": CUDA, "opencl": OPENCL}
_LOCAL = re.compile(r"local(?::([0-9]{1,4}))?")
_LONGEST_NAME = 100

_OTHER_MAKERS = {
    r"\b(amd|radeon|instinct|vega|rocm|ryzen|rx[ -]?\d|mi[ -]?\d\d|gfx\d|\d{3,4}[ -]?(xt|gre))": (
        "is AMD's, and netfit models NVIDIA's GPUs only. ROCm's context and MIOpen's workspaces are not modelled. "
        "Weights, activations and gradients are the same, so --device cuda --budget SIZE gives a rough guide; "
        "Leela Zero's buffers are modelled with --device opencl --budget SIZE."
    ),
    r"\b(apple|mac|macbook|metal|mps|m[1-9]([ -]?(pro|max|ultra))?)\b": (
        "is Apple's, and netfit models NVIDIA's GPUs only. Metal and PyTorch's MPS allocator are not modelled. "
        "--device cpu --budget SIZE gives the need of a run on the CPU, in the memory that the GPU shares."
    ),
    r"\b(intel|arc|iris|xpu|gaudi\d?|tpu|mali|adreno)\b": (
        "is not NVIDIA's, and netfit models no other maker's context, allocator or workspaces. Weights, activations "
        "and gradients are the same, so --device cuda --budget SIZE gives a rough guide."
    ),
}


def find_device(name: str | os.PathLike[str]) -> Device:
    """A kind of device, a card, `local` or a profile file. A name wins over a file that is called the same."""
    if isinstance(name, os.PathLike):
        return _from_file(os.fspath(name))
    if not isinstance(name, str):
        raise SettingError(f"device: {name!r} is not a name or a path; write it like cuda, rtx-3060 or local")
    word = name.strip().lower()
    if word in _GENERAL:
        return _GENERAL[word]
    if local := _LOCAL.fullmatch(word):
        return local_device(word, None if local[1] is None else int(local[1]))
    matches = matching_cards(word) if len(word) <= _LONGEST_NAME else []
    if len(matches) == 1:
        return matches[0]
    if os.path.exists(name) or word.endswith(".json") or os.sep in name:
        return _from_file(name)
    if matches:
        choices = " or ".join(f"{card.name} ({format_size(card.memory or 0)})" for card in matches)
        raise SettingError(f"device: {name!r} comes in several sizes; use {choices}")
    for pattern, advice in _OTHER_MAKERS.items():
        if re.search(pattern, word[:_LONGEST_NAME].replace("_", " ")):
            raise SettingError(f"device: {name[:_LONGEST_NAME]!r} {advice}")
    raise SettingError(f"device: {name[:_LONGEST_NAME]!r} is not known. {_advice(word)}")


def _advice(word: str) -> str:
    if word.startswith("cuda:"):
        return "Use cuda for no particular card, or local:N for this machine's card N."
    names = ["cpu", "cuda", "opencl", "local", *(card.name for card in cards())]
    nearest = suggestion(re.sub(r"\b(nvidia|geforce|tesla)\s*", "", word).replace(" ", "-"), names, listed=6)
    return f"{nearest} `netfit devices` lists the cards; for another, use --device cuda --budget SIZE."


def _from_file(name: str) -> Device:
    if not os.path.isfile(name):
        problem = "is not a regular file" if os.path.exists(name) else "does not exist"
        raise FileError(name, f"{problem}; give a profile from `netfit calibrate`, or a card from `netfit devices`")
    return Device.from_profile(name, read_profile(Path(name)))
