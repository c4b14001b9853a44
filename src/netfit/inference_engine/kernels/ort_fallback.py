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
from netfit.inference_engine.kernels.arrays import Values
from netfit.inference_engine.kernels.context import Kernel, Operands, Task
from netfit.inference_engine.kernels.views import Band
from netfit.inference_engine.malloc import trim_heap
from netfit.inference_engine.planning.allowances import band_rows, ort_bytes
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
        session, request = self._open[op.call.signature], operands.context.request
        whole = op.row_cut is None or band_rows(op, request) >= op.primary.extent.height
        addressable = all(view.tensor.size and not view.is_ring for view in (*operands.inputs, *operands.outputs))
        bound = _in_place(operands, session) if whole and addressable and not request.device.is_gpu else None
        by_bands, trims = (
            operands.by_bands(op, _copying(operands, session), shared=False),
            ort_bytes(op, request) >= MIB,
        )

        def kernel(task: Task) -> None:
            operands.context.pool.release()
            with refusing(op.call.node):
                if bound and task.bottom - task.top == op.primary.extent.height:
                    bound()
                else:
                    by_bands(task)
            if trims:
                trim_heap()

        return kernel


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


def _copying(operands: Operands, session: Any) -> Callable[..., None]:
    """For bands, for tensors on a GPU, and for empty ones, which have no address."""
    arrays, count = operands.context.arrays, len(operands.outputs)
    names = [port.name for port in session.get_inputs()]

    def run(_band: Band | None, *pieces: Values) -> None:
        results = session.run(None, dict(zip(names, map(arrays.to_host, pieces[count:]), strict=True)))
        for out, result in zip(pieces, results, strict=False):
            out[...] = arrays.from_host(result.reshape(out.shape))

    return run
