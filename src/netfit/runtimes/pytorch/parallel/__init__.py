"""Several GPUs. PyTorch's own DDP and FSDP run as rank 0 of a process group whose other ranks do not exist.

They take a while to import, so a job on one card does not.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import nn

    from netfit.runtimes.pytorch.pretend import PretendDevice


def among_ranks(pretend: PretendDevice, ranks: int | None) -> AbstractContextManager[None]:
    """The default process group, for as long as the built-in loop runs."""
    if ranks is None:
        return nullcontext()
    from netfit.runtimes.pytorch.parallel.group import default_group

    return default_group(pretend, ranks)


def spread(module: nn.Module, parallel: str | None, device: torch.device) -> nn.Module:
    """What to call in place of `module`. For FSDP it may be on the host, from where it is moved a block at a time."""
    if parallel is None:
        return module
    from netfit.runtimes.pytorch.parallel.wrapping import wrapped

    return wrapped(module, parallel, device)
