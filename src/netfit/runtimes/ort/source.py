from netfit.runtimes.onnx_source import source_of as source_of  # TRANSITION
