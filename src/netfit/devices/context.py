"""What a process holds on a GPU before it allocates anything of its own.

The figures are readings of nvidia-smi that users published; `netfit calibrate` measures them for one machine.
"""

from __future__ import annotations

from enum import StrEnum

from netfit.bounds import Bounded
from netfit.devices.cudnn.sizes import VOLTA, generation
from netfit.devices.device import Device
from netfit.units import KIB, MIB


class Stack(StrEnum):
    """The libraries that a process loads onto the device."""

    CUDA = "cuda"
    """The CUDA runtime and cuBLAS."""
    CUDNN = "cudnn"
    """Those, and cuDNN with its first handle."""
    PYTORCH = "pytorch"
    """Those, and PyTorch's own kernels."""
    OPENCL = "opencl"


# An idle context took 256 MiB on an RTX 3090, which has 82 multiprocessors (invoke-ai/InvokeAI issue 9413), and
# 426 MiB on an RTX 6000 Ada, which has 142 (unslothai/unsloth-zoo pull request 1053).
_PER_MULTIPROCESSOR = 3 * MIB
_ANY_CARD_MULTIPROCESSORS = Bounded(68, 24, 188)

# Kernels and handles on top of that.
_LIBRARIES = {
    # PyCUDA took 319 MiB in all on a TITAN V (pytorch/pytorch issue 28394).
    Stack.CUDA: Bounded(80, 0, 200) * MIB,
    # Darknet with cuDNN 8.0 showed 800 MiB for yolov4-tiny on an RTX 2080 Ti. CUDA 11.7 and later load far less.
    Stack.CUDNN: Bounded(330, 60, 600) * MIB,
    # 300 to 400 MB in all since CUDA 11.7 loads kernels on demand (pytorch/pytorch issues 107667 and 109888).
    Stack.PYTORCH: Bounded(128, 0, 320) * MIB,
}
# Caffe showed 184 MiB with CaffeNet loaded on a Titan X, and Darknet 300 MB for yolov4-tiny on a GTX 1060.
_CUDNN_BEFORE_VOLTA = Bounded(110, 40, 300) * MIB

# Leela Zero's buffers fell about 200 MB short of what a user saw with one context alive, and 360 MB with two.
_OPENCL = Bounded(200, 100, 320) * MIB

# On that Titan X, 72 more handles and 21 more workspaces took 45 MiB; how it divides is not known.
_CUDNN_HANDLE = Bounded(400, 100, 1024) * KIB

_HOPPER = 9


def context_cost(device: Device, stack: Stack) -> Bounded:
    """One context with `stack` loaded."""
    if not device.is_gpu:
        return Bounded.exactly(0)
    if device.context is not None:
        return Bounded.exactly(device.context)
    if stack is Stack.OPENCL:
        return _OPENCL
    libraries = _CUDNN_BEFORE_VOLTA if stack is Stack.CUDNN and generation(device) < VOLTA else _LIBRARIES[stack]
    if device.profile is None:
        count = device.multiprocessors
        return (
            _ANY_CARD_MULTIPROCESSORS if count is None else Bounded.exactly(count)
        ) * _PER_MULTIPROCESSOR + libraries
    measured = device.profile.context
    if stack is Stack.PYTORCH:
        return Bounded(measured.networks, min(measured.cudnn, measured.networks), max(measured))
    # Other runtimes link their own copies of the libraries, which may be older and load all their kernels.
    likely = measured.cudnn if stack is Stack.CUDNN else measured.cublas
    return Bounded(likely, min(likely, measured.idle + libraries.low), max(likely, measured.idle + libraries.high))


def cudnn_handle_cost(device: Device) -> Bounded:
    """Each further cuDNN handle, with its stream."""
    return _CUDNN_HANDLE if device.is_gpu else Bounded.exactly(0)


def cublas_workspace(device: Device) -> int:
    """What PyTorch takes from its allocator for each cuBLAS handle and stream.

    aten/src/ATen/cuda/CublasHandlePool.cpp, parseChosenWorkspaceSize, with CUBLAS_WORKSPACE_CONFIG unset.
    """
    if device.profile is not None:
        return device.profile.cublas_workspace
    return 8 * 4096 * KIB if generation(device) >= _HOPPER else 2 * 4096 * KIB + 8 * 16 * KIB
