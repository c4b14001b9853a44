"""Sections written for other Darknets, restated in the terms of the modelled one, each with a warning.

The original is pjreddie/darknet at f6afaab (src/parser.c). The PyTorch ports are read as WongKinYiu/yolor at 3ca250a
reads them (models/models.py `create_modules`).
"""

from __future__ import annotations

from collections.abc import Iterable

from netfit.formats.darknet.cfg import Section

ORIGINAL, PORT = "the original Darknet", "a PyTorch port"

_ORIGINAL_KINDS = ("deconvolutional", "deconv", "logistic", "l2norm", "iseg")
_PORT_KINDS: dict[str, tuple[str, dict[str, str]]] = {
    **{f"implicit_{way}{rank}": ("implicit", {}) for way in ("add", "mul", "cat") for rank in ("", "_2d")},
    **{f"{way}_channels{rank}": (f"{way}_channels", {}) for way in ("shift", "control") for rank in ("", "_2d")},
    "route2": ("route", {}),
    "route3": ("route", {}),
    "route_lhalf": ("route", {"groups": "2"}),
    "dwt": ("reorg", {"stride": "2"}),
    "batchnorm2d": ("batchnorm", {}),
}
"""The kind that has the same output, and the keys that it needs for that."""

KEEP_SHAPE = ("logistic", "l2norm", "iseg", "shift_channels", "control_channels")

_ORIGINAL_KEYS = {"shortcut": ("alpha", "beta"), "reorg": ("flatten", "extra"), "gru": ("tanh",)}


def is_ported(sections: Iterable[Section]) -> bool:
    """Whether only a port can run the file, so that its reading of every section is the one that counts."""
    return any(section.name.lower() in _PORT_KINDS for section in sections)


def translate(section: Section, *, ported: bool) -> str:
    """Rewrite `section` where another fork's reading is taken, and return that fork."""
    kind = section.name.lower()
    if kind in _ORIGINAL_KINDS:
        _warn_of_kind(section, ORIGINAL, "as the original makes it")
        return ORIGINAL
    if kind in _PORT_KINDS:
        _warn_of_kind(section, PORT, "as Darknet's nearest layer; the port's own need will differ")
        section.name, keys = _PORT_KINDS[kind]
        section.values |= keys
        return PORT
    for key in _ORIGINAL_KEYS.get(kind, ()):
        if key in section.values:
            section.warn(f"Darknet ignores {key} in [{kind}], as this estimate does; only {ORIGINAL} reads it", key)
    if kind == "crnn" and "output_filters" in section.values and "output" not in section.values:
        return _original_crnn(section)
    if kind == "rnn" and "hidden" not in section.values:
        section.warn(f"Darknet reads an [rnn] without hidden as hidden=1; for {ORIGINAL}'s size, set it to output")
    if kind == "reorg" and "stride" not in section.values:
        return _ambiguous(section, "[reorg] without a stride", "stride", ("1", "2"), ported=ported)
    if section.values.get("activation") == "silu":
        return _ambiguous(section, "activation=silu", "activation", ("relu", "swish"), ported=ported)
    return ""


def _warn_of_kind(section: Section, fork: str, counted: str) -> None:
    section.warn(f"[{section.name}] is a layer of {fork}, and Darknet itself cannot run it. It is counted {counted}")


def _original_crnn(section: Section) -> str:
    section.warn(
        f"output_filters and hidden_filters are taken as {ORIGINAL} takes them. Darknet itself would ignore them and "
        "make one filter; for it, write output=, hidden= and pad=1"
    )
    values = section.values
    values |= {"output": values["output_filters"], "hidden": values.get("hidden_filters", "1"), "size": "3", "pad": "1"}
    return ORIGINAL


def _ambiguous(section: Section, written: str, key: str, values: tuple[str, str], *, ported: bool) -> str:
    """`values` has Darknet's reading, then a port's."""
    own, other = (f"{key}={value}" for value in values)
    section.warn(
        f"{written} means {other} in {PORT}, and Darknet reads it as {own}. This estimate takes "
        f"{other if ported else own}; write {other} to have the port's meaning in both",
        key,
    )
    section.values[key] = values[ported]
    return PORT if ported else ""
