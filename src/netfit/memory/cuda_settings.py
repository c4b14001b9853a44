"""The environment variables that change what PyTorch takes from a card.

The allocator's are read as in c10/core/AllocatorConfig.cpp at pytorch/pytorch 009e6da94624, with the keys that
c10/cuda/CUDAAllocatorConfig.h adds in 2.14.1. What PyTorch would refuse is refused.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from netfit.errors import SettingError, suggestion
from netfit.memory.cuda_cache import OWN_SEGMENT_FROM, ROUNDING_INTERVALS, CudaCacheConfig
from netfit.units import KIB, MIB

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""PyTorch reads the first of these that is set, and no other."""

_LONGEST = 4096
_SETTING = re.compile(r"(\w+):(\[[^\[\]]*\]|[^,:\[\]]+)(?:,|$)")

_MODELLED = (
    "expandable_segments",
    "large_segment_size_mb",
    "max_non_split_rounding_mb",
    "max_split_size_mb",
    "roundup_power2_divisions",
)
_NOT_MODELLED = {
    "backend": "the figures are those of PyTorch's own allocator",
    "garbage_collection_threshold": "it gives the cache back sooner, which may lower the peak but hardly the need",
    "per_process_memory_fraction": "PyTorch may reserve only that share of the card, so give the share as the budget",
}
_NO_EFFECT_ON_THE_CARD = (
    "graph_capture_record_stream_reuse",
    "pinned_free_catch_all",
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
    "pinned_use_background_threads",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
    "throw_on_cudamalloc_oom",
)


def cache_config_in(environment: Mapping[str, str]) -> CudaCacheConfig:
    """The settings that a process with this environment starts with."""
    name = next((name for name in _VARIABLES if name in environment), None)
    return parse_cache_config(environment[name], name) if name else CudaCacheConfig()


def parse_cache_config(text: str, name: str = "allocator") -> CudaCacheConfig:
    """Text such as `expandable_segments:True,max_split_size_mb:128`. A refusal begins with `name`."""
    try:
        return _config(_settings("".join(text.split())))
    except ValueError as error:
        raise SettingError(f"{name}: {error}") from error


def cublas_workspace_in(environment: Mapping[str, str]) -> int | None:
    """The bytes that CUBLAS_WORKSPACE_CONFIG asks for; None where the card's default holds.

    `parseChosenWorkspaceSize` in ATen/cuda/CublasHandlePool.cpp adds up each `:KiB:count`, and passes over the rest.
    """
    pairs = re.findall(r":([0-9]{1,18}):([0-9]{1,18})", environment.get("CUBLAS_WORKSPACE_CONFIG", ""))
    return sum(int(size) * KIB * int(count) for size, count in pairs) if pairs else None


def _settings(text: str) -> dict[str, str]:
    if len(text) > _LONGEST:
        raise ValueError(f"it is past the limit of {_LONGEST} characters; give only the allocator's settings")
    if rest := _SETTING.sub("", text):
        raise ValueError(f"{rest!r:.60} is not a setting; write it like expandable_segments:True,max_split_size_mb:128")
    settings = dict(_SETTING.findall(text))
    known = (*_MODELLED, *_NOT_MODELLED, *_NO_EFFECT_ON_THE_CARD)
    for key in settings:
        if key not in known:
            raise ValueError(f"PyTorch's allocator has no setting {key!r:.60}. {suggestion(key, known)}")
    return settings


def _config(settings: Mapping[str, str]) -> CudaCacheConfig:
    default = CudaCacheConfig()

    def size(key: str, unset: int, least: int) -> int:
        if key in settings and _count(key, settings[key]) * MIB < least:
            raise ValueError(f"{key} is {settings[key]}, which PyTorch refuses; give at least {least // MIB}")
        return int(settings[key]) * MIB if key in settings else unset

    if (expandable := settings.get("expandable_segments", "False")) not in ("True", "False"):
        raise ValueError(f"expandable_segments is {expandable!r:.60}; PyTorch takes only True or False, spelled so")
    if (backend := settings.get("backend", "native")) not in ("native", "cudaMallocAsync"):
        raise ValueError(f"backend is {backend!r:.60}; PyTorch takes only native or cudaMallocAsync")
    segment = size("large_segment_size_mb", default.large_segment_size, OWN_SEGMENT_FROM + MIB)
    ignored = [key for key in settings if key in _NOT_MODELLED and settings[key] != "native"]
    config = CudaCacheConfig(
        large_segment_size=segment,
        expandable_segments=expandable == "True",
        max_split_size=size("max_split_size_mb", default.max_split_size, segment),
        max_non_split_rounding=size("max_non_split_rounding_mb", segment, segment),
        caveats=tuple(
            f"The allocator's {key}:{settings[key]} is not modelled: {_NOT_MODELLED[key]}." for key in ignored
        ),
    )
    if divisions := settings.get("roundup_power2_divisions"):
        return replace(config, roundup_divisions=_divisions(divisions))
    return config


def _divisions(text: str) -> tuple[int, ...]:
    """parseRoundUpPower2Divisions: one number for every size, or `[MiB:number,...,>:number]`."""
    if not text.startswith("["):
        return (_power_of_two(text),) * ROUNDING_INTERVALS
    divisions, last = [0] * ROUNDING_INTERVALS, None
    for entry in filter(None, text[1:-1].split(",")):
        boundary, _, number = entry.partition(":")
        value = 0 if number == "0" else _power_of_two(number)
        if boundary == ">":
            span = range((last or 0) + 1, ROUNDING_INTERVALS)
        else:
            interval = min(_power_of_two(boundary).bit_length(), ROUNDING_INTERVALS) - 1
            span, last = range(0 if last is None else interval, interval + 1), interval
        divisions[span.start : span.stop] = [value] * len(span)
    return tuple(divisions)


def _power_of_two(text: str) -> int:
    if (number := _count("roundup_power2_divisions", text)).bit_count() != 1:
        raise ValueError(f"roundup_power2_divisions has {number}; PyTorch takes only powers of two")
    return number


def _count(key: str, text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise ValueError(f"{key} has {text!r:.60}; give a whole number")
    return int(text)
