"""The options for several GPUs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from netfit.errors import SettingError
from netfit.runtimes import Options, option
from netfit.runtimes.options import choice, count

MOST_GPUS = 4096
GPU_COUNTS = (*range(1, 9), 16, 24, 32, 64, 128)
"""What `--vary gpus` tries: any number of cards in one machine, and then whole machines of eight."""

_NOT_MODELLED = {
    "tp": "tensor parallelism",
    "tensor": "tensor parallelism",
    "pp": "pipeline parallelism",
    "pipeline": "pipeline parallelism",
    "deepspeed": "DeepSpeed",
    "zero": "DeepSpeed",
}


def _parallel(value: Any, name: str) -> str:
    word = str(value).strip().lower()
    if kind := _NOT_MODELLED.get(word.rstrip("-_0123")):
        raise SettingError(
            f"{name}: {kind} is not among the settings; use ddp, or fsdp, which shards as ZeRO stage 3 does. "
            "A script under torchrun may use PyTorch's own tensor parallelism"
        )
    return str(choice("ddp", "fsdp", "fsdp1")("fsdp" if word == "fsdp2" else value, name))


def _gpus(value: Any, name: str) -> int:
    number: int = count()(value, name)
    if number > MOST_GPUS:
        raise SettingError(f"{name}: {number:,} is over the limit; give at most {MOST_GPUS:,}")
    return number


@dataclass(frozen=True)
class ParallelOptions(Options):
    parallel: str | None = option(_parallel, "ddp, fsdp (fully_shard) or fsdp1. The batch and figures are one card's.")
    gpus: int | None = option(_gpus, "Cards, or processes on the CPU, that share the work. Default with parallel: 2.")

    @property
    def is_sharded(self) -> bool:
        return self.parallel in ("fsdp", "fsdp1")
