"""The real card, driven through PyTorch and read through NVML. Tested against mocks of both; not yet run on a GPU."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import ModuleType

import torch

from netfit import __version__
from netfit.analysis.job import Job
from netfit.devices.cudnn import Convolution, Direction
from netfit.devices.local import describe, nvml_session
from netfit.errors import SettingError
from netfit.measure.gpu import Gpus

_REMEDY = "run it on the machine that has the GPU, then copy the profile here"
_STEPS = 3
_HEADROOM = 8
"""With less room than this many times its tensors, PyTorch may quietly fall back to a leaner algorithm."""


@contextlib.contextmanager
def open_gpu() -> Iterator[TorchGpu]:
    """The first card that CUDA sees. A failure of CUDA while it is open becomes a refusal."""
    with nvml_session("calibrate", _REMEDY) as nvml:
        if not torch.cuda.is_available():
            cause = (
                "finds no GPU; check CUDA_VISIBLE_DEVICES" if torch.version.cuda else "lacks CUDA; install a CUDA build"
            )
            raise SettingError(f"calibrate: PyTorch {torch.__version__} {cause}")
        try:
            yield TorchGpu(nvml, torch.device("cuda"))
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise SettingError(
                f"calibrate: PyTorch failed on the card ({cause}); stop other programs that use it, "
                "and check that this PyTorch supports it"
            ) from error


class TorchGpu:
    """A `procedure.Gpu`. Make it before anything else in the process has used CUDA."""

    def __init__(self, nvml: ModuleType, where: torch.device) -> None:
        self._nvml, self._where = nvml, where
        properties = torch.cuda.get_device_properties(0)
        self._handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
        self._used_before = self._used_by_all()
        self._read_whole_card = False
        self.card = replace(describe(nvml, self._handle, "local"), memory=properties.total_memory)
        self.software: Mapping[str, str] = {
            "netfit": __version__,
            "torch": str(torch.__version__),
            "cuda": str(torch.version.cuda),
            "cudnn": str(torch.backends.cudnn.version()),  # type: ignore[no-untyped-call]
            "driver": nvml.nvmlSystemGetDriverVersion(),
        }

    def context(self) -> int:
        torch.zeros(1, device=self._where)
        torch.cuda.synchronize()
        return max(self._used_by_process() - torch.cuda.memory_reserved(), 0)

    def caveats(self) -> list[str]:
        if not self._read_whole_card:
            return []
        return ["The driver did not list this process, so its context is the growth in the whole card's use."]

    def cublas_workspace(self) -> int:
        matrix = torch.zeros(64, 64, device=self._where)
        before = _requested("current")
        torch.mm(matrix, matrix)
        return _requested("current") - before

    def workspace(self, conv: Convolution, direction: Direction) -> int | None:
        torch.cuda.empty_cache()
        elements = conv.batch * (conv.channels * conv.height * conv.width + conv.filters * conv.pixels)
        if _HEADROOM * elements * conv.element_size > torch.cuda.mem_get_info()[0]:
            return None
        refusals = torch.cuda.memory_stats()["num_ooms"]
        with (
            contextlib.suppress(torch.OutOfMemoryError),
            torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=conv.tensor_cores),
        ):
            size = _scratch(self._kernel(conv, direction))
            if torch.cuda.memory_stats()["num_ooms"] == refusals:
                return size
        return None

    def peak(self, job: Job) -> int:
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # A fresh process, which is what is predicted, starts without them.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        run = job.runtime.real_run(job.model, job.settings)
        run.load()
        for _ in range(_STEPS):
            run.step()
        return torch.cuda.max_memory_reserved() + self.context()

    def _kernel(self, conv: Convolution, direction: Direction) -> Callable[[], object]:
        """One direction of `conv`, with its operands already on the card."""

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, device=self._where, dtype=torch.half if conv.element_size == 2 else torch.float)

        images = zeros(conv.batch, conv.channels, conv.height, conv.width)
        filters = zeros(conv.filters, conv.channels // conv.groups, *conv.kernel)
        geometry = (conv.stride, conv.padding, conv.dilation, False, (0, 0), conv.groups)
        if direction is Direction.FORWARD:
            return lambda: torch.ops.aten.convolution(images, filters, None, *geometry)
        gradient = zeros(conv.batch, conv.filters, *conv.output)
        wanted = (direction is Direction.BACKWARD_DATA, direction is Direction.BACKWARD_FILTER, False)
        return lambda: torch.ops.aten.convolution_backward(gradient, images, filters, None, *geometry, wanted)

    def _used_by_all(self) -> int:
        return int(self._nvml.nvmlDeviceGetMemoryInfo(self._handle).used)

    def _used_by_process(self) -> int:
        """In a container the driver lists the host's process ids, and on Windows it gives no sizes."""
        if listed := Gpus(self._nvml).used({os.getpid()}):
            return listed
        self._read_whole_card = True
        return self._used_by_all() - self._used_before


def _scratch(kernel: Callable[[], object]) -> int:
    """What `kernel` holds at its peak beyond its result, which is still alive when that is read."""
    torch.cuda.reset_peak_memory_stats()
    _result = kernel()
    return _requested("peak") - _requested("current")


def _requested(moment: str) -> int:
    """Bytes asked of PyTorch's allocator, before its rounding."""
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{moment}"])
