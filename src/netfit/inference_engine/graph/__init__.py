"""The engine's own form of a network, for one set of input shapes: imported from ONNX, fused and ordered."""
