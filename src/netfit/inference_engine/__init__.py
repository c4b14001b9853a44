"""Runs ONNX models inside a memory budget: `graph` reads them, `planning` lays out the work, `kernels` do it."""
