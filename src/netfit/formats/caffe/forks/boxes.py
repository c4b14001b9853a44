"""How many boxes a detector works on, which its prototxt does not say."""

from __future__ import annotations

from typing import NamedTuple


class Boxes(NamedTuple):
    proposed: int
    """The most regions that a proposal layer passes on."""
    sampled: int
    """The regions that one training pass learns from."""
    detected: bool = True
    """False until the first run, when a DetectionOutput's top still has one row."""


# py-faster-rcnn's lib/fast_rcnn/config.py: RPN_POST_NMS_TOP_N in each phase, and TRAIN.BATCH_SIZE.
IN_TEST = Boxes(300, 128)
IN_TRAINING = Boxes(2000, 128)
AT_LOAD = Boxes(1, 1, detected=False)
