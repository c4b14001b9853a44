import pytest
from hypothesis import given
from hypothesis import strategies as st

from netfit.memory.packing import ALIGNMENT, ArenaBuffer, Packing, lower_bound, pack
from netfit.memory.packing_check import InvalidPackingError, validate
from netfit.units import round_up


def test_lifespans_are_half_open():
    assert pack([ArenaBuffer(128, 3, 7), ArenaBuffer(128, 7, 9)]) == Packing((0, 0), 128, 128)
    assert pack([ArenaBuffer(128, 3, 8), ArenaBuffer(128, 7, 9)]).size == 256


def test_a_chain_of_layers_meets_the_lower_bound():
    packing = pack([ArenaBuffer(size, index, index + 2) for index, size in enumerate([640, 6400, 3200, 3200, 64])])
    assert packing.size == packing.lower_bound == 9600


def test_nothing_to_pack():
    assert pack([]) == Packing((), 0, 0)


@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 20), st.integers(1, 10)), max_size=40))
def test_every_packing_is_valid_and_between_its_bounds(rows):
    buffers = [ArenaBuffer(size, start, start + life) for size, start, life in rows]
    packing = pack(buffers)
    validate(buffers, packing)
    most_alive = max(
        sum(round_up(size, ALIGNMENT) for size, start, end in buffers if start <= now < end) for now in range(31)
    )
    assert (
        most_alive
        == lower_bound(buffers)
        <= packing.size
        <= sum(round_up(buffer.size, ALIGNMENT) for buffer in buffers)
    )


@pytest.mark.parametrize(
    ("packing", "rule"),
    [
        (Packing((0, 64), 256, 256), "overlap: buffers 0 and 1"),
        (Packing((64, 0), 256, 256), "overlap: buffers 0 and 1"),
        (Packing((0, 130), 512, 256), "alignment: buffer 1"),
        (Packing((0, 128), 192, 128), "bounds: buffer 1"),
        (Packing((0,), 256, 256), "count"),
        (Packing((0, 128), 256, 320), "lower bound"),
    ],
)
def test_the_validator_names_the_broken_rule(packing, rule):
    with pytest.raises(InvalidPackingError, match=rule):
        validate([ArenaBuffer(128, 0, 2), ArenaBuffer(128, 1, 3)], packing)
