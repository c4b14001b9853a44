"""Writing a model to an .onnx file one weight at a time, so that memory does not grow with the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from netfit.errors import FileError
from netfit.files import atomic_write
from netfit.formats.onnx.inputs import declared_dims
from netfit.formats.onnx.reader import root_cause
from netfit.formats.onnx.shapes import Shapes
from netfit.formats.onnx.skeleton import INLINE_BYTES, length_prefix
from netfit.formats.onnx.weights import Weight

PROTOBUF_BYTES = 2**31 - 1
"""Past this size the weights go into a second file, NAME.onnx.data."""

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_MAPPING_ALIGNMENT = 1 << 16  # Windows maps files at multiples of this, as ONNX's guide to external data notes.


def write(
    model: ir.Model,
    path: Path,
    *,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
    beside: bool = False,
) -> list[Path]:
    """Check and write `model`, which is used up. Returns the files made; `progress` is told bytes done and in all.

    With `beside`, the weights go into a second file however small they are.
    """
    large = _take_large_weights(model.graph)
    try:
        proto = ir.serde.serialize_model(model)
        _check(proto, large)
    except (ir.serde.SerdeError, onnx.checker.ValidationError, ValueError) as error:
        raise FileError(path, f"was not written, since the graph is not valid ONNX ({root_cause(error)})") from error
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    rest = proto.SerializeToString()
    total, done = sum(weight.nbytes for weight in large.values()), 0

    def copy(weight: Weight, file: BinaryIO) -> None:
        nonlocal done
        for piece in weight.pieces():
            done += file.write(piece)
            if progress:
                progress(done, total)

    heads = {name: _embedded_head(name, weight) for name, weight in large.items()}
    graph_size = len(graph) + sum(map(len, heads.values())) + total
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(atomic_write(path, force=force))
        if not beside and len(rest) + graph_size + 16 <= PROTOBUF_BYTES:
            file.write(rest + length_prefix(_GRAPH, graph_size) + graph)
            for name, weight in large.items():
                file.write(heads[name])
                copy(weight, file)
            return [path]
        data_path = path.with_name(f"{path.name}.data")
        if not path.name.isprintable():
            raise FileError(path, "must name its second file in UTF-8 text; choose a plainer name")
        data = stack.enter_context(atomic_write(data_path, force=force))
        references = []
        for name, weight in large.items():
            data.write(bytes(-data.tell() % _MAPPING_ALIGNMENT if weight.nbytes >> 20 else -data.tell() % 64))
            references.append(_reference(name, weight, data_path.name, data.tell()))
            copy(weight, data)
        graph += onnx.GraphProto(initializer=references).SerializeToString()
        file.write(rest + length_prefix(_GRAPH, len(graph)) + graph)
        file.flush()
        return [path, data_path]


def declare_outputs(model: ir.Model) -> None:
    """Give a type and a shape to each output that lacks them. Two batches are tried, to see which axes follow it."""
    shapes = Shapes(model)
    batch = next(iter(shapes.inputs.batch_names), None)
    few, more = (shapes.resolve(shapes.bind(size if batch else None)) for size in (2, 3))
    for value in model.graph.outputs:
        info, other = few.info[value], more.info[value]
        value.dtype = value.dtype or info.dtype or ir.DataType.FLOAT
        if declared_dims(value) is None and info.shape is not None and other.shape is not None:
            pairs: Iterable[tuple[int, int]] = zip(info.shape, other.shape, strict=True)
            sure = value not in few.unsure
            value.shape = ir.Shape([a if a == b and sure else batch if (a, b) == (2, 3) else None for a, b in pairs])


def _take_large_weights(graph: ir.Graph) -> dict[str, Weight]:
    large = {
        name: value.const_value
        for name, value in graph.initializers.items()
        if isinstance(value.const_value, Weight) and value.const_value.nbytes > INLINE_BYTES
    }
    for name, value in list(graph.initializers.items()):
        if name in large:
            del graph.initializers[name]
        elif isinstance(value.const_value, Weight):  # Read here, since onnx-ir would wrap a refusal in its own error.
            value.const_value = ir.Tensor(value.const_value.numpy(), value.const_value.dtype, name=name)
    return large


def _check(proto: onnx.ModelProto, large: dict[str, Weight]) -> None:
    """Run onnx.checker with inputs standing in for the large weights, which it would otherwise load."""
    inputs = proto.graph.input
    count, listed = len(inputs), {value.name for value in inputs}
    inputs.extend(
        onnx.helper.make_tensor_value_info(name, weight.dtype, weight.dims)
        for name, weight in large.items()
        if name not in listed
    )
    onnx.checker.check_model(proto)
    del inputs[count:]


def _described(name: str, weight: Weight) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, dims=weight.dims, data_type=weight.dtype.value)


def _embedded_head(name: str, weight: Weight) -> bytes:
    """An initializer's field of the graph, up to where its values begin."""
    head = _described(name, weight).SerializeToString() + length_prefix(_RAW_DATA, weight.nbytes)
    return length_prefix(_INITIALIZER, len(head) + weight.nbytes) + head


def _reference(name: str, weight: Weight, location: str, offset: int) -> onnx.TensorProto:
    proto = _described(name, weight)
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", weight.nbytes)):
        proto.external_data.add(key=key, value=str(value))
    return proto
