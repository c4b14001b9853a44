"""`torch.save`, `torch.load` and safetensors, with shapes in place of weights."""

from __future__ import annotations

import json
import os
import struct
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from netfit.formats.pytorch import internals
from netfit.formats.pytorch.internals import without_modes
from netfit.formats.pytorch.weightless import HOST, META
from netfit.runtimes.pytorch.pretend import PretendDevice
from netfit.runtimes.pytorch.pretend.tensors import as_device
from netfit.runtimes.pytorch.script.child.overlay import Overlay
from netfit.runtimes.pytorch.tracing.ledger import Place
from netfit.runtimes.pytorch.tracing.placement import place_named

_SAFETENSORS_TYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64,
    "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
}  # fmt: skip
_MOST_FLOATS_READ = 64


class WeightFiles:
    def __init__(self, pretend: PretendDevice, overlay: Overlay) -> None:
        self.patches, self.overlay, self.placement = pretend.patches, overlay, pretend.recorder.placement
        self._home = pretend.recorder.ledger.home
        self.patches.wrap(torch, "save", self._save)
        self.patches.wrap(torch, "load", self._load)

    def stand_in_for_safetensors(self, module: Any) -> None:
        """Given `safetensors.torch`."""
        self.patches.wrap(module, "load_file", self._load_safetensors)
        self.patches.answer(module, {"save_file": self._save_safetensors})

    def stand_in_for_safe_open(self, module: Any) -> None:
        """Given `safetensors`. Its own reader maps the file, and reads only what is used."""
        self.patches.wrap(
            module, "safe_open", lambda opens, name, *a, **k: opens(self.overlay.for_reading(name), *a, **k)
        )

    def _save(self, original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """Traced tensors are saved as the meta tensors that they are, with no data."""
        with without_modes():
            original(obj, self.overlay.for_writing(f) if isinstance(f, str | os.PathLike) else f, *args, **kwargs)

    def _load(self, original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The file is mapped into memory, and only its integers and scalars are read."""
        if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            f, kwargs["mmap"] = self.overlay.for_reading(os.fspath(f)), True
        named = as_device(map_location) if isinstance(map_location, str | int | torch.device) else None
        devices: dict[int, torch.device] = {}
        made: dict[Any, Tensor] = {}
        owner, name = internals.REBUILD_TENSOR
        rebuild = getattr(owner, name)

        def locate(storage: Any, tag: str) -> Any:
            tag = map_location.get(tag, tag) if isinstance(map_location, Mapping) else tag
            devices[internals.id_of_storage(storage)] = named or (HOST if callable(map_location) else as_device(tag))
            return storage

        def place(*parts: Any) -> Tensor:
            with without_modes():
                stored = rebuild(*parts)
            key = internals.storage_id(stored), *parts[1:]
            if key not in made:
                made[key] = self._placed(stored, devices.get(key[0], named or HOST))
            return made[key].detach()

        setattr(owner, name, place)
        try:  # What this very run saved is in the file as meta tensors.
            with self.placement.sending_to(place_named(named) if named else self._home):
                return original(f, locate, *args, **kwargs)
        finally:
            setattr(owner, name, rebuild)

    def _placed(self, stored: Tensor, device: torch.device) -> Tensor:
        has_values = not stored.is_floating_point() or stored.numel() <= _MOST_FLOATS_READ
        with self.placement.sending_to(place := place_named(device)):
            if has_values:
                return stored.to(HOST if place is Place.HOST else META, copy=True)
            return torch.empty_like(stored, device=META)

    def _load_safetensors(self, original: Any, filename: Any, device: Any = "cpu", **kwargs: Any) -> dict[str, Tensor]:
        with without_modes():
            stored = original(self.overlay.for_reading(os.fspath(filename)), **kwargs)
        return {name: self._placed(tensor, as_device(device)) for name, tensor in stored.items()}

    def _save_safetensors(self, tensors: Mapping[str, Tensor], filename: Any, metadata: Any = None, **_: Any) -> None:
        """A header, and a hole in the file for the data."""
        names = {dtype: name for name, dtype in _SAFETENSORS_TYPES.items()}
        header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
        end = 0
        for name, tensor in sorted(tensors.items(), key=lambda each: -each[1].element_size()):
            offsets = [end, end := end + tensor.nbytes]
            header[name] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(filename, "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)
