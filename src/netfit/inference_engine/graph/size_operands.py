"""Inputs whose values set the shape of a node's results, such as Squeeze's axes.

Shape rules take such an input to be left out when its values are not known, so their answer cannot be trusted then.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from netfit.formats.onnx.shapes import Info

_POSITIONS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Expand", "OneHot", "Reshape", "Split", "SplitToSequence"), (1,)),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), (1,)),
    "Col2Im": (1, 2),
    "DFT": (1, 2),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "SequenceAt": (1,),
    "SequenceErase": (1,),
    "SequenceInsert": (2,),
    "Slice": (1, 2, 3, 4),
}


def size_operands(node: ir.Node) -> list[ir.Value]:
    """Those that the node is given."""
    positions = (1,) if node.op_type.startswith("Reduce") else _POSITIONS.get(node.op_type, ())
    return [value for place, value in enumerate(node.inputs) if value and place in positions and not node.domain]


def has_unknown_size_operand(node: ir.Node, infos: Mapping[ir.Value, Info]) -> bool:
    """An empty one says nothing, and so counts as known."""
    known = (infos[value] for value in size_operands(node) if value in infos)
    return any(info.data is None and 0 not in (info.shape or ()) for info in known)


def takes_sizes_from_data(graph: ir.Graph) -> bool:
    """Whether any of them follows from the values of the graph's inputs."""
    data = {value for value in graph.inputs if not value.is_initializer()}
    for node in graph.all_nodes():
        if not data.isdisjoint(size_operands(node)):
            return True
        if node.op_type not in ("Shape", "Size") and not data.isdisjoint(node.inputs):
            data.update(node.outputs)
    return False
