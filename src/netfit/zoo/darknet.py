"""The YOLOv3 family (Redmon and Farhadi, 2018, arXiv:1804.02767), written out as cfg text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from netfit.formats import Mode, Model
from netfit.formats.darknet import Network, from_text
from netfit.text import TextFile
from netfit.zoo.entry import Entry

_CLASSES = 80
_ANCHORS = ("10,13", "16,30", "33,23", "30,61", "62,45", "59,119", "116,90", "156,198", "373,326")
_TINY_ANCHORS = ("10,14", "23,27", "37,58", "81,82", "135,169", "344,319")


class _Cfg:
    """Collects sections; adding a layer gives its index."""

    def __init__(self, side: int) -> None:
        self.sections: list[str] = []
        self.add(
            "net",
            batch=1,
            subdivisions=1,
            width=side,
            height=side,
            channels=3,
            learning_rate=0.001,
            decay=0.0005,
            burn_in=1000,
            max_batches=500_200,
            policy="steps",
            steps="400000,450000",
            scales=".1,.1",
        )

    def add(self, kind: str, **values: object) -> int:
        self.sections.append(f"[{kind}]\n" + "".join(f"{key}={value}\n" for key, value in values.items()))
        return len(self.sections) - 2

    def conv(self, filters: int, size: int, stride: int = 1) -> int:
        return self.add(
            "convolutional", filters=filters, size=size, stride=stride, pad=1, batch_normalize=1, activation="leaky"
        )

    def route(self, *sources: int) -> int:
        return self.add("route", layers=",".join(map(str, sources)))

    def head(self, filters: int, anchors: Sequence[str], scale: int) -> None:
        """Predict with three of the anchors; scale 0 has the smallest."""
        self.conv(filters, 3)
        self.add("convolutional", filters=3 * (_CLASSES + 5), size=1, stride=1, pad=1, activation="linear")
        mask = ",".join(str(3 * scale + each) for each in range(3))
        self.add(
            "yolo",
            mask=mask,
            anchors=", ".join(anchors),
            num=len(anchors),
            classes=_CLASSES,
            jitter=0.3,
            ignore_thresh=0.7,
            random=1,
        )

    def merge(self, coarse: int, filters: int, fine: int) -> None:
        """Bring a coarse layer up to the size of a finer one, and join them."""
        self.route(coarse)
        self.conv(filters, 1)
        self.route(self.add("upsample", stride=2), fine)


def _darknet53(cfg: _Cfg) -> list[int]:
    """The backbone; returns the last layer of each stage."""
    last, ends = cfg.conv(32, 3), []
    for stage, blocks in enumerate((1, 2, 8, 8, 4)):
        cfg.conv(64 << stage, 3, stride=2)
        for _ in range(blocks):
            cfg.conv(32 << stage, 1)
            cfg.conv(64 << stage, 3)
            last = cfg.add("shortcut", activation="linear", **{"from": -3})
        ends.append(last)
    return ends


def _pyramid_pooling(cfg: _Cfg, source: int) -> None:
    pools: list[int] = []
    for size in (5, 9, 13):
        if pools:
            cfg.route(source)
        pools.append(cfg.add("maxpool", size=size, stride=1))
    cfg.route(*reversed(pools), source)


def _yolov3(side: int, *, spp: bool) -> _Cfg:
    cfg = _Cfg(side)
    ends = _darknet53(cfg)
    for scale in (2, 1, 0):
        filters = 128 << scale
        cfg.conv(filters, 1)
        cfg.conv(2 * filters, 3)
        middle = cfg.conv(filters, 1)
        if spp and scale == 2:
            _pyramid_pooling(cfg, middle)
            cfg.conv(filters, 1)
        cfg.conv(2 * filters, 3)
        branch = cfg.conv(filters, 1)
        cfg.head(2 * filters, _ANCHORS, scale)
        if scale:
            cfg.merge(branch, filters // 2, ends[scale + 1])
    return cfg


def _tiny() -> _Cfg:
    cfg = _Cfg(416)
    convs = []
    for stage in range(6):
        convs.append(cfg.conv(16 << stage, 3))
        cfg.add("maxpool", size=2, stride=2 if stage < 5 else 1)
    cfg.conv(1024, 3)
    branch = cfg.conv(256, 1)
    cfg.head(512, _TINY_ANCHORS, 1)
    cfg.merge(branch, 128, convs[4])
    cfg.head(256, _TINY_ANCHORS, 0)
    return cfg


def _entry(name: str, summary: str, write: Callable[[], _Cfg]) -> Entry:
    def build(asked: str, mode: Mode) -> Model[Network]:
        return from_text(TextFile(f"zoo:{asked}", "\n".join(write().sections)), asked)

    return Entry(name, "darknet", summary, build)


ENTRIES = (
    _entry("yolov3", "YOLOv3 detector, 416x416, 80 classes", partial(_yolov3, 416, spp=False)),
    _entry("yolov3-spp", "YOLOv3 with spatial pyramid pooling, 608x608", partial(_yolov3, 608, spp=True)),
    _entry("yolov3-tiny", "Small two-scale YOLOv3, 416x416", _tiny),
)
