"""Running a network a piece at a time.

`analysis` says where the work of an ONNX graph can be cut, for both back ends: the engine, which runs the pieces
itself, and `loops`, which writes them as standard operators.
"""
