"""What NCCL holds on each card, outside PyTorch's allocator.

It is linear in the number of channels (NVIDIA/nccl issue 986), which NCCL picks from the links between the cards.
netfit is not told those, so it takes the data-centre chips, whose compute capability ends in .0 or .3, to have NVLink.
"""

from __future__ import annotations

from netfit.bounds import Bounded
from netfit.devices.device import Device
from netfit.units import MIB

# Over NVLink, four A100s took 544 MB for a group of two and 688 MB for a larger one (NVIDIA/nccl issue 964), and one
# user saw 1.6 GB (issue 864).
_PAIR = Bounded(520, 60, 1200) * MIB
_MORE = Bounded(660, 60, 1700) * MIB
# An RTX 3090 held 484 MiB with a communicator, and 512 more with the network's shared buffer (pull request 2366). Its
# idle context is 256 MiB.
_OVER_PCIE = Bounded(230, 60, 740) * MIB
_NVLINK_GENERATIONS = range(6, 11)

# On eight H100s the first all-to-all took 3.3 GB, for connections to each of seven peers (issue 1685).
_FOR_EACH_PEER = Bounded(450, 20, 560) * MIB
_PEERS_IN_A_NODE = 7


def communicator_cost(card: Device, ranks: int) -> Bounded:
    """One process group, from its first collective on."""
    major, minor = card.compute_capability or (_NVLINK_GENERATIONS[-1], 0)
    if minor not in (0, 3) or major not in _NVLINK_GENERATIONS:
        return _OVER_PCIE
    return _PAIR if ranks <= 2 else _MORE


def all_to_all_cost(ranks: int) -> Bounded:
    """What a group takes beyond that, once its ranks send to each other directly."""
    return _FOR_EACH_PEER * min(ranks - 1, _PEERS_IN_A_NODE)
