"""Operators that have no kernel here, run by ONNX Runtime with its own arena and memory pattern off."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from netfit.errors import SettingError, require
from netfit.formats.onnx.reader import root_cause
from netfit.inference_engine.graph.operators import OrtFallback
from netfit.inference_engine.graph.ort_node import OrtNode, name_of
from netfit.inference_engine.kernels.context import Kernel, Operands
from netfit.inference_engine.malloc import trim_heap
from netfit.units import MIB


def runtime_for(node: ir.Node) -> Any:
    """The onnxruntime module, or a refusal that names the node that needs it."""
    return require("onnxruntime", "onnxruntime", f"the operator {node.op_type} ({name_of(node)})")


@contextlib.contextmanager
def refusing(node: ir.Node, advice: str = "check the input's values and size") -> Iterator[None]:
    """Turn a failure in ONNX Runtime into a refusal."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise SettingError(
            f"node {name_of(node)} ({node.op_type}) failed in ONNX Runtime: {root_cause(error)}; {advice}"
        ) from error


def open_session(call: OrtNode, threads: int) -> Any:
    """An InferenceSession for one node."""
    runtime = runtime_for(call.node)
    options = runtime.SessionOptions()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    content = call.serialized()
    with refusing(call.node, "export the model with standard operators"):
        return runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"], enable_fallback=False)


class OrtSessions:
    """One session for each distinct operator. They take tensors of any size, so they outlive a plan."""

    def __init__(self) -> None:
        self._open: dict[Hashable, Any] = {}

    def keep_only(self, operators: Sequence[OrtFallback]) -> None:
        wanted = {op.call.signature for op in operators}
        self._open = {signature: session for signature, session in self._open.items() if signature in wanted}

    def kernel(self, op: OrtFallback, operands: Operands) -> Kernel:
        if op.call.signature not in self._open:
            self._open[op.call.signature] = open_session(op.call, operands.context.request.threads)
        session = self._open[op.call.signature]
        in_place = not operands.context.request.device.is_gpu and all(each.size for each in (*op.inputs, *op.outputs))
        run = (_in_place if in_place else _copying)(operands, session)

        def guarded() -> None:
            operands.context.pool.release()
            with refusing(op.call.node):
                run()
            if op.scratch_bytes >= MIB:
                trim_heap()

        return operands.at_once(guarded)


def _in_place(operands: Operands, session: Any) -> Callable[[], None]:
    """ONNX Runtime reads and writes the arena itself."""
    binding = session.io_binding()
    for bind, ports, views in (
        (binding.bind_input, session.get_inputs(), operands.inputs),
        (binding.bind_output, session.get_outputs(), operands.outputs),
    ):
        for port, view in zip(ports, views, strict=True):
            address = operands.context.arrays.to_host(view.array).ctypes.data
            bind(port.name, "cpu", 0, view.tensor.dtype.type, view.tensor.shape, address)
    return lambda: session.run_with_iobinding(binding)


def _copying(operands: Operands, session: Any) -> Callable[[], None]:
    """For tensors on a GPU, and for empty ones, which have no address."""
    arrays = operands.context.arrays

    def run() -> None:
        given = [arrays.to_host(view.logical) for view in operands.inputs]
        results = session.run(None, {port.name: array for port, array in zip(session.get_inputs(), given, strict=True)})
        for view, result in zip(operands.outputs, results, strict=True):
            view.logical[...] = arrays.from_host(result.reshape(view.tensor.shape))

    return run
