"""Inputs from .npy, .npz and image files, and outputs to .npz. Shapes are known before any value is read."""

from __future__ import annotations

import contextlib
import math
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from PIL import Image, ImageOps, UnidentifiedImageError

from netfit.errors import FileError, SettingError, suggestion
from netfit.files import atomic_write
from netfit.formats.onnx.inputs import Dims
from netfit.formats.onnx.weights import Array
from netfit.shapes import Shape
from netfit.text import unreadable
from netfit.units import format_names, format_shape

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ORIENTATION = 0x0112
_DECODING_BYTES = 12
"""For each pixel of an image: Pillow's four bytes, once decoded, once turned upright and once converted."""


class Part(NamedTuple):
    """One file's values for one input."""

    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[], Array]
    passing_bytes: int = 0
    """What reading takes beside the values."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def find_parts(
    files: Sequence[str], declared: Mapping[str, Dims | None], sizes: Mapping[str, Shape]
) -> dict[str, Part]:
    """What the files give for each input. `sizes` has the shapes that are already settled, to which images are cut."""
    found: dict[str, list[Part]] = {name: [] for name in declared}
    for index, text in enumerate(files):
        name, _, rest = text.partition("=")
        named = bool(rest) and name in declared
        path = Path(rest if named else text)
        if not named:
            name = [*declared, ""][index if len(declared) == len(files) else 0]
        for member, part in _parts_of(path, declared.get(name), sizes.get(name)).items():
            target = name if member is None or ((len(declared) == 1 or named) and member not in declared) else member
            if target not in declared:
                raise FileError(path, f"the model has no input {target!r}. {suggestion(target, declared)}")
            batched = len(part.shape) + 1 == len(declared[target] or ())
            found[target].append(part._replace(shape=(1, *part.shape)) if batched else part)
    if missing := [name for name, parts in found.items() if not parts]:
        raise SettingError(f"no file gives {format_names(missing)}; add NAME=FILE for each, or one .npz with all")
    return {name: _batch(name, parts) for name, parts in found.items()}


def _batch(name: str, parts: Sequence[Part]) -> Part:
    first = parts[0]
    if len(parts) == 1:
        return first._replace(read=lambda: first.read().reshape(first.shape))
    if not first.shape or any((part.shape[1:], part.dtype) != (first.shape[1:], first.dtype) for part in parts):
        found = format_names(dict.fromkeys(f"{format_shape(part.shape)} {part.dtype}" for part in parts))
        raise SettingError(f"the files for {name} make no batch, being {found}; give --input, or run them one by one")
    shape = (sum(part.shape[0] for part in parts), *first.shape[1:])

    def read() -> Array:
        batch, start = np.empty(shape, first.dtype), 0
        for part in parts:
            batch[start : (start := start + part.shape[0])] = part.read()
        return batch

    return Part(shape, first.dtype, read, max(part.size + part.passing_bytes for part in parts))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise unreadable(path, error) from error
    except UnidentifiedImageError:
        raise FileError(path, "is not a .npy file, a .npz file or an image; give one of those") from None
    except Image.DecompressionBombError:
        raise FileError(path, "has too many pixels to decode safely; shrink it first") from None
    except (MemoryError, FileError):
        raise
    except Exception as error:  # NumPy, zipfile and Pillow's decoders each fail in ways of their own.
        raise FileError(path, f"is damaged or cut short ({error}); save it again") from error


def _parts_of(path: Path, dims: Dims | None, settled: Shape | None) -> dict[str | None, Part]:
    """By name for a .npz file; otherwise one part, under None. The content decides, whatever the extension."""
    with _reading(path), path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
        if start == npy.MAGIC_PREFIX:
            return {None: _array(path, lambda: path.open("rb"))}
        if not start.startswith(b"PK"):
            return {None: _image(path, dims, settled)}
        with zipfile.ZipFile(file) as archive:
            return {member.removesuffix(".npy"): _member(path, member) for member in archive.namelist()}


def _member(path: Path, member: str) -> Part:
    def opened() -> IO[bytes]:
        with zipfile.ZipFile(path) as archive:
            return archive.open(member)

    return _array(path, opened)


def _array(path: Path, opened: Callable[[], IO[bytes]]) -> Part:
    with opened() as file:
        header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = header(file)
    if dtype.hasobject:
        raise FileError(path, "holds pickled objects, which netfit never loads; save plain arrays")

    def read() -> Array:
        with _reading(path), opened() as file:
            return npy.read_array(file, allow_pickle=False)

    return Part(shape, dtype, read)


def _image(path: Path, dims: Dims | None, settled: Shape | None) -> Part:
    """Channels go where the model has an axis of 1, 3 or 4."""
    axes = settled or dims or ("batch", 3, "height", "width")
    last = len(axes) == 4 and axes[1] not in _MODES and axes[3] in _MODES
    channels = axes[3 if last else 1] if len(axes) == 4 else 0
    channels = 3 if isinstance(channels, str) else channels
    if channels not in _MODES:
        raise FileError(path, f"is an image, and the model takes {format_shape(axes)}; give a .npy file")
    with Image.open(path) as image:
        turned = Image.Image.getexif(image).get(_ORIENTATION, 1) in (5, 6, 7, 8)  # PNG's own method would decode it.
        own, wanted = image.size if turned else image.size[::-1], axes[1:3] if last else axes[2:]
        height, width = (size if isinstance(size, int) else free for size, free in zip(wanted, own, strict=True))
        enough = (2 * max(height, width),) * 2
        image.draft(None, enough)  # A large JPEG is decoded at a fraction of its size.
        decoded = math.prod(image.size) + (math.prod(own) if image.info.get("progressive") else 0)
    shape = (1, height, width, channels) if last else (1, channels, height, width)

    def read() -> Array:
        with _reading(path), Image.open(path) as image:
            image.draft(None, enough)
            ImageOps.exif_transpose(image, in_place=True)
            deep = image.mode.startswith("I;16")
            plain = image.point(lambda value: value / 257) if deep else image
            resized = plain.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
        pixels = np.asarray(resized).reshape(1, height, width, channels)
        values = (pixels if last else pixels.transpose(0, 3, 1, 2)).astype(np.float32)
        values /= 255
        return values

    return Part(shape, np.dtype(np.float32), read, _DECODING_BYTES * (decoded + height * width))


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
