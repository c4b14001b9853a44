"""`torch.cuda` and `torch.accelerator` as they would be with one card of the chosen kind, or with none."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from uuid import UUID

import torch
from torch import Tensor

from netfit.devices.cudnn.sizes import AMPERE
from netfit.formats.pytorch import internals
from netfit.formats.pytorch.internals import without_modes
from netfit.runtimes.pytorch.pretend import streams
from netfit.runtimes.pytorch.pretend.memory import CardMemory
from netfit.runtimes.pytorch.pretend.patches import Patches, always
from netfit.runtimes.pytorch.pretend.tensors import as_device
from netfit.runtimes.pytorch.tracing.placement import CARD
from netfit.runtimes.pytorch.tracing.recorder import Recorder

_DOING_NOTHING = (
    "init", "set_device", "set_device_index", "synchronize", "ipc_collect", "seed", "seed_all", "set_sync_debug_mode",
    "reset_accumulated_memory_stats",
)  # fmt: skip

_HOST_GENERATOR = torch.Generator


def hide_cards(patches: Patches) -> None:
    """For a job on the CPU, on a machine that may have a card."""
    patches.answer(torch.cuda, {"is_available": always(False), "device_count": always(0)})
    patches.answer(torch.accelerator, {"is_available": always(False), "current_accelerator": always(None)})


class PretendCard:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.card = recorder, recorder.device
        self.memory = CardMemory(recorder)

    def install(self, patches: Patches) -> None:
        functions = {**self._queries(), **self._random_numbers(), **self.memory.functions()}
        functions |= dict.fromkeys(_DOING_NOTHING, always(None))
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator):
            patches.answer(module, functions)
        patches.answer(torch.cuda.nvtx, dict.fromkeys(("range_push", "range_pop", "mark"), always(0)))
        patches.answer(torch.cuda, dict.fromkeys(internals.CUDA_STARTERS, always(None)))
        patches.answer(torch.backends.cudnn, {"is_acceptable": always(False), "version": always(_CUDNN_VERSION)})
        patches.answer(torch.backends.cuda, {"is_built": always(True)})
        patches.wrap(torch.cuda, "set_per_process_memory_fraction", self._limit)
        patches.replace(*internals.CUDA_STARTED, True)
        patches.replace(torch.cuda, "Stream", streams.Stream)
        patches.replace(torch.cuda, "Event", streams.Event)
        patches.replace(torch.cuda, "device", _OnDevice)
        patches.replace(torch.cuda, "device_of", _OnDevice)
        patches.replace(torch, "Generator", _Generator)
        patches.callback(_forget_answers)
        _forget_answers()

    def _queries(self) -> dict[str, Callable[..., Any]]:
        capability, properties = self.recorder.target.capability, _Properties(self.recorder, self.memory)

        def is_bf16_supported(including_emulation: bool = True) -> bool:
            return including_emulation or capability[0] >= AMPERE

        return {
            "is_available": always(True),
            "is_initialized": always(True),
            "device_count": lambda: self.recorder.cards,
            "current_device": always(0),
            "current_device_index": always(0),
            "current_accelerator": always(torch.device("cuda")),
            "device_index": always(nullcontext()),
            "get_device_capability": always(capability),
            "get_device_name": lambda *_args, **_kwargs: properties.name,
            "get_device_properties": always(properties),
            "get_arch_list": always([f"sm_{capability[0]}{capability[1]}"]),
            "is_bf16_supported": is_bf16_supported,
            "is_tf32_supported": always(capability[0] >= AMPERE),
            "is_current_stream_capturing": always(False),
            "current_stream": streams.current_stream,
            "default_stream": streams.default_stream,
            "set_stream": streams.set_stream,
            "stream": streams.on_stream,
        }

    def _random_numbers(self) -> dict[str, Callable[..., Any]]:
        generator = self.recorder.generator

        def get_state(*_args: Any, **_kwargs: Any) -> Tensor:
            with without_modes():
                return generator.get_state()

        def set_state(state: Tensor, *_args: Any, **_kwargs: Any) -> None:
            with without_modes():
                generator.set_state(state)

        return {
            "manual_seed": generator.manual_seed,
            "manual_seed_all": generator.manual_seed,
            "initial_seed": generator.initial_seed,
            "get_rng_state": get_state,
            "get_rng_state_all": lambda: [get_state()],
            "set_rng_state": set_state,
            "set_rng_state_all": lambda states: set_state(states[0]),
        }

    def _limit(self, _original: Any, fraction: float, *_args: Any, **_kwargs: Any) -> None:
        share = f"{fraction:.0%} of the card"
        self.recorder.assumptions.note(f"The program limits itself to {share}, at {{}}. Give that as the --budget.")


_USUAL_MULTIPROCESSORS = 80
_BYTES_PER_SECOND = 8 * 10**9
"""Of memory traffic for each multiprocessor: a T4 has 320 GB/s and 40, and an RTX 4090 1,008 GB/s and 128."""

_GUESSED = {
    "L2_cache_size": 6 << 20,
    "clock_rate": 1_500_000,
    "max_threads_per_multi_processor": 1536,
    "memory_bus_width": 256,
    "regs_per_multiprocessor": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 99 << 10,
    "shared_memory_per_multiprocessor": 100 << 10,
}
"""Properties that the table of cards does not hold, at middling values."""

_CUDNN_VERSION = 91002
"""As in the wheels of PyTorch 2.8 to 2.10. Programs only print it, or test that it is recent."""


class _Properties:
    """What `get_device_properties` gives. All but the compute capability ties a trace to this very card."""

    warp_size, is_integrated, is_multi_gpu_board, uuid = 32, 0, 0, UUID(int=0)

    def __init__(self, recorder: Recorder, memory: CardMemory) -> None:
        self._recorder, self._memory = recorder, memory
        self.major, self.minor = recorder.target.capability

    def __getattr__(self, name: str) -> int:
        if name not in _GUESSED:
            raise AttributeError(f"the card's properties have no {name!r}", name=name, obj=self)
        self._recorder.assumptions.note(f"The card's {name} is asked for at {{}}, and is guessed.")
        return _GUESSED[name]

    @property
    def name(self) -> str:
        self._memory.was_sized = True
        return f"NVIDIA {self._memory.card.description or self._memory.card.name}"

    @property
    def total_memory(self) -> int:
        return self._memory.total

    @property
    def multi_processor_count(self) -> int:
        self._memory.was_sized = True
        return self._memory.card.multiprocessors or _USUAL_MULTIPROCESSORS

    @property
    def memory_clock_rate(self) -> int:
        """In kHz, at two transfers to a cycle."""
        self._recorder.assumptions.note("The speed of the card's memory is asked for at {}, and is guessed.")
        return self.multi_processor_count * _BYTES_PER_SECOND * 8 // (2_000 * _GUESSED["memory_bus_width"])


class _OnDevice(nullcontext[None]):
    """`torch.cuda.device`, with one card to choose from."""

    def __init__(self, _device: Any = None) -> None:
        super().__init__()
        self.idx = 0


class _AnyGenerator(type(_HOST_GENERATOR)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _HOST_GENERATOR)


class _Generator(_HOST_GENERATOR, metaclass=_AnyGenerator):
    """A generator for the card is the host's, under another name."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _HOST_GENERATOR.__new__(cls) if as_device(device).type == "cuda" else _HOST_GENERATOR(device)

    def __init__(self, device: Any = "cpu") -> None:
        pass

    device = CARD


def _forget_answers() -> None:
    """transformers remembers whether there is a card, and must do so neither from before nor afterwards."""
    for name, function in vars(sys.modules.get("transformers.utils.import_utils", sys)).items():
        if name.startswith(("is_torch_cuda", "is_torch_bf16", "is_torch_tf32", "is_cuda")):
            getattr(function, "cache_clear", always(None))()
