"""Operators that have no kernel here, run by ONNX Runtime with its own arena and memory pattern off."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from netfit.errors import SettingError, require
from netfit.formats.onnx.reader import root_cause
from netfit.inference_engine.graph.operators import OrtFallback
from netfit.inference_engine.kernels.context import Kernel, Operands
from netfit.inference_engine.malloc import trim_heap
from netfit.units import MIB


class OrtSessions:
    """One session for each distinct operator. They take tensors of any size, so they outlive a plan."""

    def __init__(self) -> None:
        self._open: dict[Hashable, Any] = {}

    def keep_only(self, operators: Sequence[OrtFallback]) -> None:
        wanted = {op.signature for op in operators}
        self._open = {signature: session for signature, session in self._open.items() if signature in wanted}

    def kernel(self, op: OrtFallback, operands: Operands) -> Kernel:
        if op.signature not in self._open:
            self._open[op.signature] = self._session(op, operands.context.request.threads)
        session, context = self._open[op.signature], operands.context
        run = (_copying if op.fetched or context.request.device.is_gpu else _in_place)(op, operands, session)

        def guarded() -> None:
            operands.context.pool.release()
            try:
                run()
            except MemoryError:
                raise
            except Exception as error:  # ONNX Runtime's errors have no common base.
                raise _refusal(op, error, "check the input's values and size") from error
            if op.inner_bytes >= MIB:
                trim_heap()

        return operands.at_once(guarded)

    def _session(self, op: OrtFallback, threads: int) -> Any:
        runtime = require("onnxruntime", "onnxruntime", f"the operator {op.kind} ({op.name})")
        options = runtime.SessionOptions()
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        content = _model(op).SerializeToString()
        try:
            return runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise _refusal(op, error, "export the model with standard operators") from error


def _in_place(_op: OrtFallback, operands: Operands, session: Any) -> Callable[[], None]:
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


def _copying(op: OrtFallback, operands: Operands, session: Any) -> Callable[[], None]:
    """For tensors on a GPU, and for results whose size is not known beforehand."""
    arrays, caller = operands.context.arrays, operands.context.caller

    def run() -> None:
        given = [arrays.to_host(view.logical) for view in operands.inputs]
        for value in op.fed:
            given.append(np.asarray(caller.feeds[str(value.name)], value.dtype.numpy() if value.dtype else None))
        results = session.run(None, {port.name: array for port, array in zip(session.get_inputs(), given, strict=True)})
        for view, result in zip(operands.outputs, results, strict=False):
            view.logical[...] = arrays.from_host(result.reshape(view.tensor.shape))
        caller.results.update(zip((str(value.name) for value in op.fetched), results, strict=False))

    return run


def _refusal(op: OrtFallback, error: Exception, advice: str) -> SettingError:
    return SettingError(f"node {op.name} ({op.kind}) failed in ONNX Runtime: {root_cause(error)}; {advice}")


def _model(op: OrtFallback) -> onnx.ModelProto:
    model = onnx.ModelProto(ir_version=max(op.model.ir_version, 4))
    model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in op.model.opset_imports.items())
    graph = model.graph
    graph.name = "fallback"
    graph.node.extend(map(ir.serde.serialize_node, op.nodes))
    for value, tensor in zip(op.values, op.inputs, strict=True):
        element = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(str(value.name), element, None))
    graph.input.extend(map(ir.serde.serialize_value, op.fed))
    for value, constant in op.embedded.items():
        graph.initializer.append(ir.serde.serialize_tensor(constant))
        graph.initializer[-1].name = str(value.name)
    graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in (*op.results, *op.fetched))
    return model
