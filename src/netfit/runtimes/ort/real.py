"""Really running a job, for `netfit measure`. The CUDA path has not been run on a GPU."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np
import onnx_ir as ir

from netfit.errors import SettingError, require
from netfit.formats import Model
from netfit.plain_session import PlainSession, Script
from netfit.runtimes import RealRun
from netfit.runtimes.ort.options import OrtSettings, session_lines
from netfit.runtimes.ort.real_inputs import input_parts, read_part
from netfit.runtimes.ort.session import input_sequence

ort = require("onnxruntime", "onnxruntime", "running a model in ONNX Runtime")


class OrtRun(PlainSession, RealRun):
    """A session on an ONNX file, fed `input_files` or made-up inputs. `settings` are resolved.

    Real inputs are decoded into `folder`, so that the measured process needs no image library.
    """

    def __init__(self, model: Model[ir.Model], settings: OrtSettings, folder: Path | None = None) -> None:
        if settings.options.tiling:
            raise SettingError("tiling: only a file can be run; write it with `netfit fit --write`, and measure that")
        sequence = input_sequence(model, settings)
        if settings.precision != sequence[0][0].precision:
            raise SettingError(f"precision: {model.name} is {sequence[0][0].precision}; convert it, or leave this out")
        if settings.device.is_gpu and "CUDAExecutionProvider" not in ort.get_available_providers():
            raise SettingError(
                "device: this ONNX Runtime has no CUDA provider; install onnxruntime-gpu, or use the cpu"
            )
        # As an estimate has it: the first input three times and each further one twice.
        queue = [sequence[0][1], *(inputs for _, inputs in sequence for _ in range(2))]
        self.warm_up_runs = len(queue)
        types = {str(value.name): value.dtype or ir.DataType.FLOAT for value in model.network.graph.inputs}
        arrays = {}
        for index, (name, part) in enumerate(
            input_parts(model, settings).items() if settings.options.input_files else ()
        ):
            if folder is None:
                folder = Path(tempfile.mkdtemp(prefix="netfit-"))
                weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            arrays[name] = str(folder / f"input-{index}.npy")
            np.save(arrays[name], np.asarray(read_part(name, part, types[name]), order="C"))
        script = Script(
            path=str(model.path),
            lines=session_lines(settings, str(model.path)),
            dtypes={name: dtype.numpy().str for name, dtype in types.items()},
            shapes=[dict(inputs) for inputs in queue],
            arrays=arrays,
        )
        super().__init__(script)
