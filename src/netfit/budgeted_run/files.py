"""A run's outputs, written as .npz."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from netfit.files import atomic_write


def _members(results: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, result in results.items():
        if isinstance(result, list):
            yield from ((f"{name}/{index}", each) for index, each in enumerate(result))
        elif result is not None:
            yield name, result


def write_outputs(path: Path, results: Mapping[str, Any], *, force: bool) -> None:
    """As `numpy.savez` would, but with no copy of any array, and under any name. A sequence gives NAME/0, NAME/1..."""
    with atomic_write(path, force=force) as file, zipfile.ZipFile(file, "w") as archive:
        for name, result in _members(results):
            array = np.asarray(result, order="C") if isinstance(result, np.ndarray) else np.array(str(result))
            if array.dtype.hasobject:
                array = array.astype(str)
            elif array.dtype.isbuiltin == 2:  # A .npy file cannot name bfloat16 and its kin; float32 holds them all.
                array = array.astype(np.float32)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(array))
                member.write(array.reshape(-1).view(np.uint8).data)
