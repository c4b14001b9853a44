"""ONNX Runtime's options under their own names, and the lines of Python that set them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from netfit.errors import SettingError
from netfit.formats.onnx.shapes import ANY
from netfit.runtimes import Settings, option
from netfit.runtimes.onnx_source import Frozen
from netfit.runtimes.options import Parser, choice, count, flag, size
from netfit.runtimes.serving import ServingOptions
from netfit.shapes import InputSpec, Shape, parse_input, parse_shape

LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")
DOUBLING, AS_REQUESTED = STRATEGIES = ("kNextPowerOfTwo", "kSameAsRequested")
NO_PACKING = "session.disable_prepacking"

_MOST_SHAPES = 1000


def _named(names: Iterable[str], aliases: Mapping[str, str]) -> Parser:
    """One of `names`, given also as ONNX Runtime's own enum member, its number or a short word."""
    parse = choice(*names)

    def parse_named(value: Any, name: str) -> Any:
        word = str(getattr(value, "name", value)).strip()
        return parse(aliases.get(word.lower(), word), name)

    return parse_named


def _pairs(text: str, name: str, example: str) -> dict[str, str]:
    pairs = [re.fullmatch(r"(.+)[=:]([^=:]+)", item.strip()) for item in text.split(",")]
    if not all(pairs):
        raise SettingError(f"{name}: {text!r} is not understood; write it like {example}")
    return {pair[1].strip(): pair[2] for pair in pairs if pair}


def _bounds(value: Any, name: str) -> dict[str, Shape]:
    if isinstance(value, str) and not value.strip().isdigit():
        value = _pairs(value, name, "100, or boxes:100,masks:100x28x28")
    pairs = value.items() if isinstance(value, Mapping) else [(ANY, value)]
    return {str(tensor): parse_shape(bound, name) for tensor, bound in pairs}


def _shapes(value: Any, name: str) -> tuple[InputSpec, ...]:
    if isinstance(value, str):
        items = re.split(r"[;\s]+" if "=" in value else r"[;,\s]+", value.strip())
        value = [_pairs(item, name, "ids=1x64,mask=1x64;ids=1x96,mask=1x96") if "=" in item else item for item in items]
    if not isinstance(value, list | tuple) or len(value) > _MOST_SHAPES:
        raise SettingError(f"{name}: give a list of at most {_MOST_SHAPES} shapes, such as 416x416,608x608")
    return tuple(map(parse_input, value))


def _files(value: Any, name: str) -> tuple[str, ...]:
    items = [value] if isinstance(value, str | os.PathLike) else value
    if not isinstance(items, list | tuple) or not items or not all(isinstance(i, str | os.PathLike) for i in items):
        raise SettingError(f"{name}: give a list of files, such as ['image.png'] or ['ids=ids.npy', 'mask=mask.npy']")
    return tuple(map(os.fspath, items))


_LEVEL_WORDS = {"0": 0, "disable": 0, "none": 0, "1": 1, "basic": 1, "2": 2, "extended": 2, "3": 3, "99": 3, "all": 3}
_LEVEL_WORDS |= {"layout": 3, "ort_enable_layout": 3}
_level = _named(LEVELS, {word: LEVELS[level] for word, level in _LEVEL_WORDS.items()})
_strategy = _named(STRATEGIES, {"0": DOUBLING, "1": AS_REQUESTED})


@dataclass(frozen=True)
class OrtOptions(ServingOptions):
    """Those of `SessionOptions`, of the CUDA provider, and netfit's own for describing a job."""

    enable_mem_pattern: bool = option(
        flag, "Place a run's tensors in one block from the second run of a shape on.", True
    )
    arena_extend_strategy: str = option(
        _strategy, "How the arena grows: kNextPowerOfTwo or kSameAsRequested.", DOUBLING
    )
    graph_optimization_level: str = option(
        _level, "ORT_DISABLE_ALL, ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED or ORT_ENABLE_ALL.", LEVELS[-1]
    )
    enable_cpu_mem_arena: bool = option(flag, "Take tensors from an arena on the CPU, not from malloc.", True)
    disable_prepacking: bool = option(flag, "Leave matrices as they are stored, on the CPU.", False, name=NO_PACKING)
    intra_op_num_threads: int = option(
        count(0), "Threads of one kernel. 0, ONNX Runtime's default, is counted as 4.", 0
    )
    channel_block: int | None = option(
        lambda value, name: int(choice("8", "16")(value, name)),
        "Channels in a block of the CPU's layout: 8 with AVX2, 16 with AVX-512. Default: this machine's.",
    )
    input_shapes: tuple[InputSpec, ...] | None = option(
        _shapes, "Further inputs that the session runs, in order, such as 416x416,608x608."
    )
    input_files: tuple[str, ...] | None = option(
        _files, "Real inputs, as `netfit run` takes them. One real run settles sizes that depend on the data."
    )
    bound: Mapping[str, Shape] | None = option(
        _bounds, "The most that a size which depends on the data can be: N, or NAME:N,NAME:SHAPE."
    )
    tiling: int | None = option(size, "Rewrite the model into loops whose tensors take about this much at a time.")
    gpu_mem_limit: int | None = option(size, "The most that the arena may take on the GPU.")
    cudnn_conv_algo_search: str | None = option(
        choice("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
        "How cuDNN's algorithms are chosen: EXHAUSTIVE (the default), HEURISTIC or DEFAULT.",
    )

    @property
    def level(self) -> int:
        return LEVELS.index(self.graph_optimization_level)

    @property
    def bounds(self) -> Frozen:
        return tuple((self.bound or {}).items())

    @property
    def cuda(self) -> dict[str, str]:
        """The options that only the CUDA provider has, where they are set."""
        given = {"gpu_mem_limit": self.gpu_mem_limit, "cudnn_conv_algo_search": self.cudnn_conv_algo_search}
        return {name: str(value) for name, value in given.items() if value is not None}


OrtSettings: TypeAlias = Settings[OrtOptions]


def providers(settings: OrtSettings) -> list[Any]:
    """The `providers` argument of `InferenceSession`."""
    cuda = {"arena_extend_strategy": settings.options.arena_extend_strategy, **settings.options.cuda}
    return [*[("CUDAExecutionProvider", cuda)] * settings.device.is_gpu, "CPUExecutionProvider"]


def session_lines(settings: OrtSettings, path: str) -> list[str]:
    """Python that makes the session, setting only what is not the default. Real runs execute these same lines."""
    options = settings.options
    lines = ["import onnxruntime as ort", "options = ort.SessionOptions()"]
    if not options.enable_cpu_mem_arena:
        lines.append("options.enable_cpu_mem_arena = False")
    if not options.enable_mem_pattern:
        lines.append("options.enable_mem_pattern = False")
    if options.intra_op_num_threads:
        lines.append(f"options.intra_op_num_threads = {options.intra_op_num_threads}")
    if (level := options.graph_optimization_level) != LEVELS[-1]:
        lines.append(f"options.graph_optimization_level = ort.GraphOptimizationLevel.{level}")
    if options.disable_prepacking:
        lines.append(f"options.add_session_config_entry({NO_PACKING!r}, '1')")
    # The CPU's arena takes a strategy only if it is registered with the environment.
    if options.arena_extend_strategy != DOUBLING and options.enable_cpu_mem_arena and not settings.device.is_gpu:
        lines += [
            "cpu = ort.OrtMemoryInfo('Cpu', ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)",
            "ort.create_and_register_allocator(cpu, ort.OrtArenaCfg({'arena_extend_strategy': 1}))",
            "options.add_session_config_entry('session.use_env_allocators', '1')",
        ]
    return [
        *lines,
        f"providers = {providers(settings)!r}",
        f"session = ort.InferenceSession({path!r}, options, providers)",
    ]
