"""Reading an .onnx file into onnx-ir, with its weights left on disk."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from netfit import limits
from netfit.errors import FileError
from netfit.formats.model import Model
from netfit.formats.onnx.skeleton import Skeleton, all_nodes
from netfit.formats.onnx.tensors import TensorReader
from netfit.formats.onnx.weights import WeightFile
from netfit.formats.wire import open_wire

FIRST_OPSET = 7
"""The oldest that ONNX Runtime runs."""

_AGAIN = "download or export the model again"


def read(path: Path) -> Model[ir.Model]:
    """The network is an `ir.Model` in running order, with functions inlined and Constant nodes made initializers."""
    file = WeightFile(path)
    proto = _parse(path)
    warnings = _check_opset(path, proto)
    tensors = _take_tensors(path, proto, TensorReader(file))
    try:
        with _quiet("onnx_ir"):
            model = ir.serde.deserialize_model(proto)
            _put_tensors(model, tensors)
            _normalise(model)
    except Exception as error:  # onnx-ir checks little, so a malformed graph can fail in any way.
        raise FileError(path, f"is not a valid ONNX graph ({root_cause(error)}); {_AGAIN}") from error
    _check_wiring(path, model.graph)
    _check_inputs(path, model.graph)
    return Model(path.name, "onnx", model, path, warnings)


def root_cause(error: BaseException) -> str:
    """The first line of the innermost error's message."""
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def _parse(path: Path) -> onnx.ModelProto:
    with open_wire(path) as wire:
        if wire.read(0, min(2, wire.size)) == b"\x1f\x8b":
            raise FileError(path, "is compressed, so its weights cannot be read in place; unpack it with gunzip")
        try:
            proto = onnx.ModelProto.FromString(Skeleton(wire).read())
        except DecodeError:
            raise FileError(path, f"is damaged, or nests its subgraphs too deeply; {_AGAIN}") from None
    if not proto.graph.output:
        raise FileError(path, f"holds no graph with an output, so it may be cut short; {_AGAIN}")
    return proto


def _check_opset(path: Path, proto: onnx.ModelProto) -> tuple[str, ...]:
    if not proto.opset_import:
        raise FileError(path, f"names no operator set, so it may be cut short; {_AGAIN}")
    newest = onnx.defs.onnx_opset_version()
    for entry in proto.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.domain = ""
            if entry.version < FIRST_OPSET:
                raise FileError(
                    path, f"uses opset {entry.version}, which is too old; raise it with onnx.version_converter"
                )
            if entry.version > newest:
                return (f"{path}: opset {entry.version} is newer than the onnx package knows; it is read as {newest}",)
    return ()


def _take_tensors(path: Path, proto: onnx.ModelProto, reader: TensorReader) -> list[ir.TensorProtocol]:
    """Read every tensor, leaving its index in its place."""
    _check_size(path, proto)
    found = list(proto.graph.initializer)
    graphs = [proto.graph]
    for node in all_nodes([*proto.graph.node, *(node for function in proto.functions for node in function.node)]):
        for attribute in node.attribute:
            found += [attribute.t] if attribute.HasField("t") else []
            found += attribute.g.initializer
            graphs += [attribute.g] if attribute.HasField("g") else []
    if any(graph.sparse_initializer for graph in graphs):
        raise FileError(path, "holds sparse initializers, which netfit does not read; save them as dense tensors")
    tensors = []
    for index, tensor in enumerate(found):
        original = onnx.TensorProto()
        original.CopyFrom(tensor)
        tensors.append(reader.read(original))
        tensor.ClearField("data_location")
        tensor.doc_string = str(index)
    return tensors


def _put_tensors(model: ir.Model, tensors: list[ir.TensorProtocol]) -> None:
    for owner in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (owner, *owner.subgraphs()):
            for value in graph.initializers.values():
                if value.const_value is not None:
                    value.const_value = tensors[int(value.const_value.doc_string or "")]
                    value.shape, value.dtype = ir.Shape(value.const_value.shape.numpy()), value.const_value.dtype
            for node in graph:
                for name, attribute in list(node.attributes.items()):
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        node.attributes[name] = ir.AttrTensor(name, tensors[int(attribute.value.doc_string)])


def _check_size(path: Path, proto: onnx.ModelProto) -> None:
    """Count the nodes as they will be once functions are inlined."""
    bodies = {(function.domain, function.name, function.overload): function.node for function in proto.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        total = 0
        for node in all_nodes(nodes):
            key = node.domain, node.op_type, node.overload
            if key in bodies and key not in counts and depth < limits.NESTING:
                counts[key] = count(bodies[key], depth + 1)
            total += counts.get(key, limits.LAYERS if key in bodies else 0) + 1
            if total > limits.LAYERS:
                raise FileError(
                    path,
                    f"has more than {limits.LAYERS:,} nodes, or functions that call themselves, "
                    "which is past netfit's limit; check that it is a real model",
                )
        return total

    count(proto.graph.node, 0)


def _normalise(model: ir.Model) -> None:
    if model.functions:
        passes.InlinePass()(model)
    if model.ir_version < 4:  # Until then, every initializer had to be listed as an input.
        passes.RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    model.graph.sort()


def _check_wiring(path: Path, main: ir.Graph) -> None:
    for graph in (main, *main.subgraphs()):
        for value in (*(value for node in graph for value in node.inputs), *graph.outputs):
            if value is not None and not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise FileError(path, f"uses the tensor {value.name!r}, which nothing makes; {_AGAIN}")


def _check_inputs(path: Path, graph: ir.Graph) -> None:
    for value in graph.inputs:
        if (rank := len(value.shape or ())) > limits.RANK:
            problem = f"gives the input {value.name!r} {rank} axes, past the limit of {limits.RANK}"
            raise FileError(path, f"{problem}; export it again with fewer")
        if any(isinstance(dim, int) and dim > limits.DIMENSION for dim in value.shape or ()):
            raise FileError(
                path,
                f"gives the input {value.name!r} an axis longer than {limits.DIMENSION:,}, which is past netfit's "
                "limit; export it again with a real size, or with that axis dynamic",
            )


@contextlib.contextmanager
def _quiet(name: str) -> Iterator[None]:
    """Hold back a library's log, since what it warns of is refused here with a message."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
