"""Small cfgs written for these tests, and seeded weights for them."""

import math
import struct

import numpy as np

import netfit
from netfit.formats.darknet import from_text
from netfit.formats.darknet.parameters import stored_tensors
from netfit.formats.darknet.shapes import infer_shapes, input_dims
from netfit.text import TextFile


def cfg(*sections, net="batch=4 subdivisions=2 width=8 height=8 channels=3"):
    """Each section is given as 'kind key=value ...'."""
    words = (section.split() for section in (f"net {net}", *sections))
    return "\n".join(f"[{kind}]\n" + "".join(f"{line}\n" for line in lines) for kind, *lines in words)


def conv(filters, more=""):
    defaults = {"size": "3", "pad": "1", "activation": "leaky"} | dict(word.split("=") for word in more.split())
    return f"convolutional filters={filters} " + " ".join(f"{key}={value}" for key, value in defaults.items())


def model(text):
    return from_text(TextFile("test.cfg", text), "test.cfg")


def estimate(text, options=None, **settings):
    """On a GPU, with nothing modelled among the requests."""
    on_gpu = settings.get("device") != "cpu" and (options or {}).get("cudnn", True)
    return netfit.estimate(
        model(text), options=({"cudnn_workspace": 0} if on_gpu else {}) | (options or {}), **settings
    )


def requested(answer):
    return max(answer.timeline.requested)


def layer_floats(answer, index):
    """What one layer holds on the device at the end, in floats."""
    live = answer.timeline.live_at(len(answer.replay.trace.events))
    return sum(buffer.size for buffer in live if buffer.layer == index) / 4


def finding(answer, name):
    return next((each for each in answer.findings if each.id == name), None)


def shapes_of(text):
    network = model(text).network
    return infer_shapes(network, input_dims(network, None))


def weights_for(text, header=(0, 2, 5)):
    generator = np.random.RandomState(0)
    content = struct.pack("<3i", *header) + bytes(8 if header[0] * 10 + header[1] >= 2 else 4)
    for sized in shapes_of(text).layers:
        for name, shape in stored_tensors(sized).items():
            values = generator.uniform(-1, 1, shape)
            if name == "weights" and sized.layer.kind in ("convolutional", "connected"):
                values *= 3 / math.sqrt(math.prod(shape[1:]))
            content += (np.abs(values) + 0.5 if name == "variance" else values).astype("<f4").tobytes()
    return content


def input_for(text):
    return np.random.RandomState(1).uniform(0, 1, (1, *shapes_of(text).input.shape)).astype(np.float32)


DETECTOR = cfg(
    conv(8, "batch_normalize=1 stride=2"),
    conv(16, "batch_normalize=1 stride=2 activation=mish"),
    conv(7, "size=1 activation=linear"),
    "yolo mask=1 num=2 anchors=4,6,12,9 classes=2 random=1",
    "route layers=1",
    "upsample",
    "route layers=-1,0",
    conv(7, "size=1 activation=linear"),
    "yolo mask=0 num=2 anchors=4,6,12,9 classes=2 random=1",
    net="batch=8 subdivisions=2 width=64 height=32 channels=3",
)
