"""The cards that can be named, from cards.csv.

Its columns:

- `mib` and `basis`. A `usable` size is the lowest total that CUDA was seen to report for the card. A `total` is the
  size on the box or in nvidia-smi, from which the driver's share is taken here. Of a `shared` size the system takes
  more. From Turing on, a log under an older driver does not count as `usable`, since later ones keep more.
- `source`: where `mib` was read, as an address, or as a program's name and the words that it printed in a public log.
- `specification`: the source of `capability`, `multiprocessors` and `gb`, the size on the box, where `source` does not
  give them.
- `ask`: set if the card's name is shared with another size that is as common.
- `aliases`: other names for it, between semicolons.
"""

from __future__ import annotations

import csv
import re
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from netfit.devices.device import Device
from netfit.units import MIB

_BRANDING = re.compile(
    r"nvidia|geforce|tesla|quadro|grid|jetson|[gr]tx(?=[ -]?\w)|gpu|generation|with|design|pcie|sxm\d?|hbm\de?"
    r"|blackwell|workstation|server|edition"
)
_GIGABYTES = re.compile(r"(?<![a-z0-9])(\d{1,3})[ -]?gi?b?(?![a-z0-9])")

_FIXED_RESERVE_MIB = (((10, 0), 480), ((7, 5), 400), ((7, 0), 160), ((0, 0), 48))
"""From each compute capability on."""


class _Name(NamedTuple):
    model: str
    gigabytes: int | None
    pcie: bool


class _Entry(NamedTuple):
    card: Device
    names: tuple[_Name, ...]
    """Its own first."""
    gigabytes: int
    ask: bool


def cards() -> list[Device]:
    """The catalogue, smallest first."""
    return [entry.card for entry in _entries()]


def matching_cards(name: str) -> list[Device]:
    """The cards that `name` could mean, whatever its case, spacing and branding: 'NVIDIA GeForce RTX 3060', '3060'.

    A size in the name picks among a card's variants. Without one they all match, unless one is by far the most
    common; that one then has a note which names the others.
    """
    if exact := [card for card in cards() if card.name == name]:
        return exact
    wanted = _parse(name)
    variants = _variants(wanted) or _variants(wanted._replace(model=wanted.model.replace("maxq", "laptop")))
    if wanted.gigabytes is not None:
        return [each.card for each in variants if wanted.gigabytes == each.gigabytes or wanted in each.names]
    usual = next((each.card for each in variants if each.names[0].gigabytes is None and not each.ask), None)
    if usual is None or len(variants) == 1:
        return [each.card for each in variants]
    others = " or ".join(each.card.name for each in variants if each.card is not usual)
    return [replace(usual, note=f"taken to be the {usual.description}; for its other size, use {others}.")]


def driver_reserve(total: int, capability: tuple[int, int]) -> int:
    """The most that a driver keeps of a card: a line above the cards for which both figures are on record."""
    return next(fixed for least, fixed in _FIXED_RESERVE_MIB if capability >= least) * MIB + total // 150


def _variants(wanted: _Name) -> list[_Entry]:
    """A model's sizes. 'PCIe' matters only where the catalogue has a card of its own for it."""
    found = [entry for entry in _entries() if any(name.model == wanted.model for name in entry.names)]
    return [entry for entry in found if entry.names[0].pcie == wanted.pcie] or found


@lru_cache(maxsize=256)
def _parse(name: str) -> _Name:
    text = name.lower().replace("_", "-")
    size = _GIGABYTES.search(text)
    model = re.sub("mobile|notebook", "laptop", _BRANDING.sub("", _GIGABYTES.sub("", text).strip(" -")))
    return _Name(re.sub(r"[\s()-]", "", model), int(size[1]) if size else None, "pcie" in text)


@cache
def _entries() -> tuple[_Entry, ...]:
    with Path(__file__).with_name("cards.csv").open(encoding="utf-8", newline="") as file:
        return tuple(sorted(map(_entry, csv.DictReader(file)), key=lambda entry: entry.card.memory or 0))


def _entry(row: dict[str, str]) -> _Entry:
    major, minor = map(int, row["capability"].split("."))
    size = int(float(row["mib"]) * MIB)
    # An Orin Nano's CUDA has reported 7,290 of its 8,192 MiB.
    reserve = {"usable": 0, "total": driver_reserve(size, (major, minor)), "shared": size // 9}[row["basis"]]
    card = Device(
        name=row["name"],
        kind="cuda",
        memory=(size - reserve) // MIB * MIB if reserve else size,
        compute_capability=(major, minor),
        description=row["description"],
        multiprocessors=int(row["multiprocessors"]),
        memory_is_derived=bool(reserve),
        note="its memory is also the host's, whose needs the verdict does not count."
        * ("shared" in row["description"]),
    )
    names = [row["name"], *filter(None, row["aliases"].split(";"))]
    return _Entry(card, tuple(map(_parse, names)), int(row["gb"]), bool(row["ask"]))
