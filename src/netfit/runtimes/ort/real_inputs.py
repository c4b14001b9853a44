"""The user's own input files: they give the inputs' shapes, and one real run settles what depends on their values."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from netfit.devices.host import available_memory
from netfit.errors import FileError, SettingError, require
from netfit.formats import Model
from netfit.formats.onnx.input_files import Part, find_parts
from netfit.formats.onnx.resolved import Resolved
from netfit.formats.onnx.weights import Array
from netfit.runtimes.onnx_source import Frozen, Source, bind, source_of
from netfit.runtimes.ort import shape_probe
from netfit.runtimes.ort.options import OrtSettings
from netfit.shapes import Shape
from netfit.units import format_shape

_LONGEST_CAUSE = 400
_INSTEAD = "check the inputs, or leave them out and give --set bound=N"


def input_parts(model: Model[Any], settings: OrtSettings) -> dict[str, Part]:
    """What `input_files` gives for each input. Images are resized to the `input` setting, or the model's size."""
    inputs = source_of(model, settings.input).inputs
    spec = settings.input if model.format == "onnx" or isinstance(settings.input, Mapping) else None
    try:
        sizes = inputs.bind(None, spec)
    except SettingError:
        if spec is not None:
            raise
        sizes = {}
    parts = find_parts(settings.options.input_files or (), inputs.declared, sizes)
    for name, part in parts.items():
        if settings.input is not None and part.shape[1:] != sizes[name][1:]:
            raise SettingError(f"input: {name} is {format_shape(part.shape)} in its file; leave --input out")
    return parts


def with_file_shapes(model: Model[Any], settings: OrtSettings) -> OrtSettings:
    """The settings with the batch and the input that the files have."""
    shapes = {name: part.shape for name, part in input_parts(model, settings).items()}
    batch = source_of(model, shapes).inputs.batch(shapes)
    if settings.batch not in (None, batch):
        raise SettingError(f"batch: the input files hold a batch of {batch}; leave --batch out, or give more files")
    return settings.changed({"batch": batch, "input": shapes})


def observed_shapes(model: Model[Any], settings: OrtSettings) -> Frozen:
    """The real shape of each tensor of the main graph that the inputs' shapes and the user's bounds leave open."""
    source, inputs = bind(model, settings.batch, settings.input)
    files, resolved = settings.options.input_files, source.resolve(inputs, settings.options.bounds)
    names = tuple(_open_tensors(source, resolved))
    if not (files and resolved.unknown and names and model.path) or source.converted:
        return ()
    key = names, files, inputs, tuple(map(_version, files))
    known = _observations(source)
    if key not in known:
        types = {str(value.name): value.dtype or ir.DataType.FLOAT for value in source.graph.inputs}
        feed = {name: read_part(name, part, types[name]) for name, part in input_parts(model, settings).items()}
        known[key] = tuple(zip(names, _probe(model.path, feed, names), strict=True))
    return known[key]


@functools.lru_cache(maxsize=8)
def _observations(_source: Source) -> dict[object, Frozen]:
    """A search runs the model once, and so compares like with like even if the model draws random numbers."""
    return {}


def _version(file: str) -> tuple[int, ...]:
    return tuple(os.stat(path).st_mtime_ns for path in (file, file.partition("=")[2]) if os.path.exists(path))


def _open_tensors(source: Source, resolved: Resolved) -> list[str]:
    """Shape takes no sequence, so those, and whatever might be one, are left out."""

    def is_tensor(node: ir.Node, value: ir.Value) -> bool:
        if resolved.info[value].items is not None or isinstance(value.type, ir.SequenceType | ir.OptionalType):
            return False
        makes_list = "Sequence" in node.op_type and node.op_type not in ("SequenceAt", "ConcatFromSequence")
        return not makes_list and not (node in resolved.trips and resolved.info[value].shape is None)

    pairs = ((node, value) for node in source.graph for value in node.outputs if value in resolved.unsure)
    return [str(value.name) for node, value in pairs if value.name and is_tensor(node, value)]


def read_part(name: str, part: Part, dtype: ir.DataType) -> Array:
    if dtype == ir.DataType.STRING:
        return part.read()
    if not np.can_cast(part.dtype, dtype.numpy(), "same_kind"):
        raise SettingError(f"{name} holds {part.dtype} in its file, and the model takes {dtype.numpy()}; convert it")
    return part.read().astype(dtype.numpy(), copy=False)


def _probe(path: Path, feed: Mapping[str, Array], names: Sequence[str]) -> list[Shape]:
    """In a process of its own, which on Linux may take no more than the machine has free."""
    require("onnxruntime", "onnxruntime", "settling sizes by a real run")
    outputs = [f"netfit shape {index}" for index in range(len(names))]
    probes = onnx.GraphProto(
        node=[onnx.helper.make_node("Shape", [name], [output]) for name, output in zip(names, outputs, strict=True)],
        output=[onnx.helper.make_tensor_value_info(output, onnx.TensorProto.INT64, [None]) for output in outputs],
    )
    with tempfile.TemporaryDirectory(prefix="netfit-") as name:
        folder = Path(name)
        (folder / "probes.onnx").write_bytes(onnx.ModelProto(graph=probes).SerializeToString())
        (folder / "names.json").write_text(json.dumps([list(feed), outputs]))
        np.savez(folder / "inputs.npz", *feed.values())
        command = [sys.executable, "-P", shape_probe.__file__, str(path.absolute()), name, str(available_memory())]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            cause = textwrap.shorten(result.stderr, _LONGEST_CAUSE, placeholder=" ...") or "it was killed"
            raise FileError(path, f"ONNX Runtime could not run it on these inputs ({cause}); {_INSTEAD}")
        return [tuple(shape) for shape in json.loads((folder / "shapes.json").read_text())]
