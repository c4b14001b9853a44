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

_GENERAL = {"cpu": CPU, "cuda": CUDA, "gpu": CUDA, "opencl": OPENCL}
_LOCAL = re.compile(r"local(?::([0-9]{1,4}))?")
_LONGEST_NAME = 100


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
        raise SettingError(f"device: {name!r} comes in several sizes; use {' or '.join(c.name for c in matches)}")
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
