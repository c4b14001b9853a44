"""What `--set` may say for CNTK."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from netfit.runtimes.options import Options, choice, count, number, option
from netfit.runtimes.settings import Settings

CAP = "maxTempMemSizeInSamples"


@dataclass(frozen=True)
class CntkOptions(Options):
    threads: int | None = option(count(), "CPU threads; by default this machine's cores")
    mkl_kernels: str | None = option(
        choice("generic", "avx2"), "MKL's kernels: generic on AMD (the default), avx2 on Intel"
    )
    sample_cap: int | None = option(
        count(0), "cap on each convolution's workspace, in samples; 0 is none; by default the file's", name=CAP
    )
    momentum: float | None = option(number(0, 1), "of the sgd optimizer; above 0 it keeps a copy of the weights")
    sequence_length: int | None = option(count(), "steps in each sequence, for inputs that have a sequence axis")


CntkSettings: TypeAlias = Settings[CntkOptions]
