"""Makes a traced tensor say where it is, move between the host and the card, and give up values.

These are patches on `torch.Tensor` itself, since a function mode is off during backward.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netfit.formats.pytorch import internals
from netfit.formats.pytorch.internals import TensorBase, device_interceptor, is_traced, without_modes
from netfit.formats.pytorch.weightless import HOST, META, map_tensors
from netfit.runtimes.pytorch.pretend.patches import Patches
from netfit.runtimes.pytorch.tracing.ledger import Place
from netfit.runtimes.pytorch.tracing.placement import CARD, DEVICES, place_named
from netfit.runtimes.pytorch.tracing.recorder import Recorder
from netfit.runtimes.pytorch.tracing.values import MOST_BYTES

_FIRST_ADDRESS = 1 << 62
"""No processor maps it, so C code that follows a made-up pointer faults and changes nothing."""

_MOST_FLOATS_KEPT = 64
"""More floats than this in a parameter are weights, whose values do not matter."""

_TYPE_NAMES = {
    torch.float32: "Float",
    torch.float64: "Double",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Long",
    torch.int32: "Int",
    torch.int16: "Short",
    torch.int8: "Char",
    torch.uint8: "Byte",
    torch.bool: "Bool",
}


def as_device(value: Any) -> torch.device:
    """A build of PyTorch without CUDA does not take a bare number for a card."""
    return torch.device("cuda", value) if isinstance(value, int) else torch.device(value)


def as_tensor_type(value: Any) -> Any:
    """`torch.cuda.FloatTensor` and its like, given one or its name."""
    if not isinstance(value, str):
        return value
    return getattr(torch.cuda if ".cuda." in value else torch, value.rpartition(".")[2])


class TracedTensors:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.placement, self.ledger = recorder, recorder.placement, recorder.ledger
        self._addresses = itertools.count(_FIRST_ADDRESS, 1 << 40)

    def install(self, patches: Patches) -> None:
        for name, answer in {
            "device": DEVICES.__getitem__,
            "is_cuda": lambda place: place is Place.CARD,
            "is_cpu": lambda place: place is Place.HOST,
            "is_meta": lambda place: place is Place.META,
        }.items():
            patches.replace(Tensor, name, self._property(getattr(TensorBase, name).__get__, answer))
        patches.replace(Tensor, "data", property(TensorBase.data.__get__, self._set_data))
        for name in ("to", "type", "tolist", "numpy", "data_ptr", "requires_grad_"):
            patches.wrap(Tensor, name, getattr(self, f"_{name}"))
        patches.wrap(Tensor, "__deepcopy__", self._deep_copy)
        patches.wrap(Tensor, "__reduce_ex__", _as_it_is)
        patches.wrap(Tensor, "__repr__", self._repr)
        patches.answer(Tensor, self._methods())
        patches.wrap(*internals.MAKE_SUBCLASS, self._make_subclass, static=True)
        patches.wrap(torch.UntypedStorage, "resize_", self._resize_storage)
        patches.wrap(torch.UntypedStorage, "data_ptr", self._storage_address)
        patches.wrap(*internals.GROUP_BY_DEVICE, self._group_by_device)
        internals.factories()
        for name in ("tensor", "as_tensor"):
            patches.wrap(torch, name, self._from_data)
        if self.recorder.device.is_gpu:
            for dtype, name in _TYPE_NAMES.items():
                patches.replace(torch.cuda, f"{name}Tensor", _CardType(f"{name}Tensor", (), {"dtype": dtype}))

    def _methods(self) -> dict[str, Callable[..., Any]]:
        def new_tensor(like: Tensor, data: Any, dtype: Any = None, device: Any = None, **kwargs: Any) -> Tensor:
            return torch.tensor(data, dtype=dtype or like.dtype, device=device or like.device, **kwargs)

        def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
            return tensor.to(CARD if device is None else device, **kwargs)

        return {
            "cuda": cuda,
            "cpu": lambda tensor, **kwargs: tensor.to(HOST, **kwargs),
            "type_as": lambda tensor, other: tensor.to(other),
            "new_tensor": new_tensor,
            "get_device": lambda tensor: 0 if tensor.is_cuda else -1,
            "pin_memory": lambda tensor, *_args, **_kwargs: tensor,
            "is_pinned": lambda *_args, **_kwargs: False,
            "record_stream": lambda *_args: None,
            "share_memory_": lambda tensor: tensor,
        }

    def _property(self, original: Callable[[Tensor], Any], answer: Callable[[Place], Any]) -> property:
        def get(tensor: Tensor) -> Any:
            return answer(self.placement.of(tensor)) if is_traced(tensor) and device_interceptor() else original(tensor)

        return property(get)

    def traced(self, tensor: Tensor, *, keeps_values: bool = False) -> Tensor:
        """The tensor if it is traced, and else a traced one on the host with its values."""
        if is_traced(tensor) or tensor.layout is not torch.strided:
            return tensor
        own = self.ledger.entry(tensor)
        buffer = own and own.buffer
        if own:
            own.buffer = None
        with without_modes():
            twin = torch.empty_like(tensor.detach(), device=META)
            entry = self.ledger.watch(twin.untyped_storage(), Place.HOST)
            if keeps_values or not tensor.is_floating_point() or tensor.numel() <= _MOST_FLOATS_KEPT:
                self.recorder.values.learn(twin, entry, tensor.detach().clone(), exact=True)
        if buffer:
            entry.buffer = buffer
        else:
            self.ledger.charge(entry, twin.nbytes, self.recorder.origin(), "tensor")
        return twin

    def _to(self, original: Any, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
        if self.placement.destination:
            return original(tensor, *args, copy=copy, **kwargs)
        if nn.parameter.is_lazy(tensor):
            tensor = tensor.data
        if args and isinstance(args[0], Tensor):
            args = args[0].device, args[0].dtype, *args[1:]
        elif args and type(args[0]) is int:
            args = as_device(args[0]), *args[1:]
        if type(kwargs.get("device")) is int:
            kwargs["device"] = as_device(kwargs["device"])
        flags = [each for each in args if type(each) is bool]
        args, copy = (args[:-1], flags[1]) if len(flags) == 2 else (args, copy)
        device, dtype, _, layout = internals.parse_to(*args, **kwargs)
        changes = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
        if device is None or (place := place_named(device)) is self.placement.of(tensor):
            return original(tensor, copy=copy, **changes)
        if place is Place.CARD:
            self._check_card(device)
        with self.placement.sending_to(place):
            return original(tensor, device=META, copy=True, **changes)

    def _check_card(self, device: torch.device) -> None:
        if not self.recorder.device.is_gpu:
            raise RuntimeError("the program asks for a CUDA card, and the device to estimate for is the CPU")
        self.recorder.check_card(device)

    def _type(self, original: Any, tensor: Tensor, dtype: Any = None, *_args: Any, **_kwargs: Any) -> Any:
        if dtype is None:
            name = _TYPE_NAMES.get(tensor.dtype)
            return f"torch.{'cuda.' * tensor.is_cuda}{name}Tensor" if name else original(tensor)
        if isinstance(dtype, torch.dtype):
            return tensor.to(dtype)
        kind = as_tensor_type(dtype)
        return tensor.to(CARD if kind.is_cuda else HOST, kind.dtype)

    def _values(self, tensor: Tensor) -> Tensor:
        if self.placement.of(tensor) is Place.META:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        with without_modes():
            if tensor.nbytes > MOST_BYTES:  # Zeros take no memory until they are written to.
                return torch.from_numpy(np.zeros(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape)
            return self.recorder.read(tensor).clone(memory_format=torch.contiguous_format)

    def _tolist(self, original: Any, tensor: Tensor) -> Any:
        real = self._values(tensor) if is_traced(tensor) else tensor
        with without_modes():
            return original(real)

    def _numpy(self, original: Any, tensor: Tensor, *, force: bool = False) -> Any:
        if tensor.is_cuda and not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it first.")
        real = self._values(tensor) if is_traced(tensor) else tensor
        with without_modes():
            return original(real, force=force)

    def _repr(self, original: Any, tensor: Tensor, **kwargs: Any) -> Any:
        if is_traced(tensor) and self.placement.of(tensor) is not Place.META:
            return f"tensor(..., size={tuple(tensor.shape)}, device='{tensor.device}', dtype={tensor.dtype})"
        return original(tensor, **kwargs)

    def _set_data(self, tensor: Tensor, new: Tensor) -> None:
        """PyTorch does not let `.data` cross between a real tensor and a meta one."""
        if not device_interceptor() or not isinstance(new, Tensor) or is_traced(tensor) == is_traced(new):
            TensorBase.data.__set__(tensor, new)
        elif is_traced(tensor):
            TensorBase.data.__set__(tensor, self.traced(new))
        else:
            internals.swap_contents(tensor, TensorBase.requires_grad_(new.detach(), tensor.requires_grad))

    def _requires_grad_(self, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """On the CPU, a tensor that gets gradients must be traced, or they could not be added to it."""
        if self.ledger.home is Place.HOST and not is_traced(tensor) and tensor.is_leaf and tensor.is_floating_point():
            self._set_data(tensor, self.traced(tensor))
        return original(tensor, *args, **kwargs)

    def _make_subclass(self, original: Any, kind: type, data: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A parameter is always traced, so that its weights are never filled."""
        is_parameter = issubclass(kind, nn.Parameter) and isinstance(data, Tensor)
        return original(kind, self.traced(data) if is_parameter else data, *args, **kwargs)

    def _deep_copy(self, original: Any, tensor: Tensor, memo: dict[int, Any]) -> Any:
        if not tensor.is_leaf or not is_traced(tensor):
            with without_modes():
                return original(tensor, memo)
        twin = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        twin.grad = copy.deepcopy(tensor.grad, memo)
        vars(twin).update(copy.deepcopy(vars(tensor), memo))
        return twin

    def _data_ptr(self, original: Any, tensor: Tensor) -> Any:
        if not is_traced(tensor):
            return original(tensor)
        return tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.element_size()

    def _storage_address(self, original: Any, storage: torch.UntypedStorage) -> Any:
        """Libraries find shared weights by their addresses, so each storage needs one of its own."""
        entry = self.ledger.entries.get(internals.id_of_storage(storage))
        if storage.device != META or entry is None or entry.place is Place.META or not storage.nbytes():
            return original(storage)
        entry.address = entry.address or next(self._addresses)
        return entry.address

    def _resize_storage(self, original: Any, storage: torch.UntypedStorage, size: int) -> Any:
        """This is how FSDP frees a parameter, and brings it back."""
        before = storage.nbytes()
        with without_modes():
            result = original(storage, size)
        if size != before and (entry := self.ledger.entries.get(internals.id_of_storage(storage))):
            self.ledger.settle()
            entry.contents = None
            self.ledger.charge(entry, size, self.recorder.origin(), "resized storage")
        return result

    def _group_by_device(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        groups = original(*args, **kwargs).items()
        return {(next(each for each in group[0][0] if each is not None).device, key[1]): group for key, group in groups}

    def _from_data(self, original: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        """`torch.tensor` and `torch.as_tensor`, whose C++ would read traced values and pin memory."""
        kwargs.pop("pin_memory", None)
        device = kwargs.pop("device", None)
        device = internals.default_device() if device is None else as_device(device)
        if isinstance(data, Tensor):
            is_copy = original.__name__ == "tensor"
            dtype = args[0] if args else kwargs.get("dtype")
            moved = (data.detach() if is_copy else data).to(device or data.device, dtype, copy=is_copy)
            return moved.requires_grad_() if kwargs.get("requires_grad") else moved
        wants_gradient = kwargs.pop("requires_grad", False)
        if isinstance(data, list | tuple) and data and not isinstance(data[0], int | float):
            data = map_tensors(lambda each: self._values(each) if is_traced(each) else each, data)
        made = original(data, *args, device=HOST, **kwargs).to(device or HOST)
        if not self.placement.real_floats and not self.placement.stays_real(made):
            made = self.traced(made, keeps_values=True)
        return made.requires_grad_() if wants_gradient else made


def _as_it_is(original: Any, *args: Any) -> Any:
    """A traced tensor is pickled as the meta tensor that it is."""
    with without_modes():
        return original(*args)


class _CardType(type):
    """`torch.cuda.FloatTensor` and its like."""

    dtype: torch.dtype
    is_cuda = True

    def __call__(cls, *args: Any) -> Any:
        is_shape = all(type(each) is int for each in args) or isinstance(args[0], torch.Size)
        make: Any = partial(torch.empty, *(args or (0,))) if is_shape else partial(torch.tensor, args[0])
        return make(dtype=cls.dtype, device=CARD)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.is_cuda and value.dtype == cls.dtype
