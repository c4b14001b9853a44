"""What convolutions allocate on a GPU (Math/CuDnnConvolutionEngine.cu, FindBestAlgo).

Read from CNTK's source; none of it has been measured on a GPU.
"""

from __future__ import annotations

import math

from netfit.bounds import Bounded
from netfit.devices import cudnn
from netfit.memory import HOST, Category, Trace
from netfit.runtimes.cntk.compiled import CompiledNetwork, WindowedNode, minibatch_of
from netfit.runtimes.cntk.cpu import CntkRole, directions, sample_cap, table_bytes
from netfit.runtimes.cntk.options import CntkSettings

_RESERVE = 50
"""The search leaves a fiftieth of the card free."""


def cudnn_takes(each: WindowedNode) -> bool:
    """CuDnnConvolutionEngineFactory::IsSupported at 0056a33."""
    spans = each.geometry.spans
    if each.node.op == "Convolution":
        return len(spans) <= 4 and each.geometry.shared
    return each.node.op == "Pooling" and len(spans) <= 3 and all(span.kernel == 1 for span in spans[2:])


def allocate_tables(trace: Trace, compiled: CompiledNetwork) -> None:
    """The reference engine serves what cuDNN declines, from tables that it builds on the host and copies."""
    for each in compiled.windowed:
        if not cudnn_takes(each):
            for pool in (HOST, None):
                trace.alloc(table_bytes(each.geometry), Category.WORKSPACE, each.layer, CntkRole.TABLES, pool)


def autotune(trace: Trace, compiled: CompiledNetwork, settings: CntkSettings) -> None:
    """On the second minibatch each convolution grows the shared workspace to time every algorithm that fits.

    It then shrinks it to what the fastest needs, or to its former size if that is more.
    """
    device, held, owner = settings.device, Bounded.exactly(0), None
    room = math.inf
    if device.memory is not None and device.available is not None:
        room = max(device.available - trace.live_bytes - device.memory // _RESERVE, 0)
    for each in compiled.windowed:
        if each.node.op != "Convolution" or not cudnn_takes(each):
            continue
        convolution = _convolution(each, minibatch_of(settings).samples(each.data.dynamic))
        cap = sample_cap(each, settings) * math.prod(each.geometry.source) * each.data.element_size
        for direction in directions(each):
            hungriest = max(cudnn.algorithm_sizes(convolution, direction, device).values(), default=0)
            limit = int(min(hungriest, room, cap or math.inf))
            chosen = cudnn.workspace(convolution, direction, device, limit=limit)
            trial = Bounded.largest([held, chosen, Bounded(limit, 0, limit)])
            trace.briefly(trial, Category.WORKSPACE, each.layer, CntkRole.SEARCH)
            owner = each.layer if chosen.likely > held.likely else owner
            held = Bounded.largest([held, chosen])
    trace.alloc(held, Category.WORKSPACE, owner, CntkRole.CHOSEN)


def _convolution(each: WindowedNode, samples: int) -> cudnn.Convolution:
    """The shared model knows two axes, so the depth of a volume counts as more samples, and its kernel as channels."""
    *spans, channels = each.geometry.spans
    flat = channels._replace(size=1, kernel=1, stride=1, dilation=1, steps=1, lower=0)
    width, height, depth = [*spans, flat, flat, flat][:3]
    return cudnn.Convolution(
        batch=samples * depth.steps,
        channels=channels.size * depth.kernel,
        height=height.size + max(height.upper - max(height.lower, 0), 0),
        width=width.size + max(width.upper - max(width.lower, 0), 0),
        filters=each.geometry.maps,
        kernel=(height.kernel, width.kernel),
        stride=(height.stride, width.stride),
        padding=(max(height.lower, 0), max(width.lower, 0)),
        dilation=(height.dilation, width.dilation),
        groups=each.geometry.groups,
        element_size=each.data.element_size,
    )
