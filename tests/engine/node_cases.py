"""The ONNX project's tests of single nodes, run through a session."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.case import node

import netfit

_RANDOM = {"Bernoulli", "RandomUniformLike", "Dropout"}
"""The expected values of these follow NumPy's generator, which no runtime need share."""


def collect():
    with warnings.catch_warnings(action="ignore"):
        return node.collect_testcases(None)


def _as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return [_as_array(each) for each in value] if isinstance(value, list) else value


class Case:
    """With `constants` from 0 on, every tensor is stored in the model; from 1 on, all but the first."""

    def __init__(self, case, constants=None):
        self.name, self.model, self.tolerances = case.name, onnx.ModelProto(), {"rtol": case.rtol, "atol": case.atol}
        self.model.CopyFrom(case.model)
        graph, (given, expected) = self.model.graph, case.data_sets[0]
        self.feeds = {port.name: _as_array(value) for port, value in zip(graph.input, given, strict=False)}
        self.source = next(iter(self.feeds.values()), None)
        self.expected = list(map(_as_array, expected))
        for port in list(graph.input)[constants:] if constants is not None else ():
            if port.type.HasField("tensor_type") and port.name in self.feeds:
                graph.initializer.append(numpy_helper.from_array(np.asarray(self.feeds.pop(port.name)), port.name))
                graph.input.remove(port)
        self.model.ir_version = max(self.model.ir_version, 4)

    def run(self, folder):
        onnx.save(self.model, folder / "node.onnx")
        return list(netfit.Session(folder / "node.onnx", threads=1).run(self.feeds).values())

    def in_onnx_runtime(self):
        """None if it refuses."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        feeds = {name: np.asarray(each) if isinstance(each, np.generic) else each for name, each in self.feeds.items()}
        try:
            return onnxruntime.InferenceSession(self.model.SerializeToString(), options).run(None, feeds)
        except Exception:
            return None

    def verdict(self, folder):
        """'right'; 'refused' or 'wrong' where ONNX Runtime is right; or 'as ONNX Runtime' where both fail alike."""
        try:
            results = self.run(folder)
        except netfit.NetfitError:
            return "refused" if self.is_right(self.in_onnx_runtime()) else "as ONNX Runtime"
        if self.is_right(results):
            return "right"
        theirs = self.in_onnx_runtime()
        return "as ONNX Runtime" if not self.is_right(theirs) and self.same(results, theirs) else "wrong"

    def is_right(self, results):
        random = "training" in self.name and any(each.op_type in _RANDOM for each in self.model.graph.node)
        return results is not None and (random or "bernoulli" in self.name or self.same(results, self.expected))

    def same(self, found, expected):
        if isinstance(expected, list):
            return isinstance(found, list) and len(found) == len(expected) and all(map(self.same, found, expected))
        if expected is None or not isinstance(found, np.ndarray):
            return found is expected
        expected = np.asarray(expected)
        if expected.dtype.kind in "OUS":
            return found.tolist() == expected.tolist()
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return False
        if self.name.startswith("test_cast") and "int" in expected.dtype.name and self.source.dtype.kind == "f":
            limits = ml_dtypes.iinfo(expected.dtype)  # The standard leaves a cast from outside them undefined.
            defined = (limits.min <= self.source) & (self.source <= limits.max)
            return np.array_equal(found[defined], expected[defined])
        if expected.dtype.kind in "biu":
            return np.array_equal(found, expected)
        return np.allclose(found.astype("f8"), expected.astype("f8"), equal_nan=True, **self.tolerances)
