import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from netfit.memory.heap import Heap, PinOdds
from netfit.memory.ort_arena import Arena, Pattern
from netfit.units import KIB, MIB


def arena(**keywords):
    addresses = itertools.count(0, 1 << 40)
    return Arena(lambda _: next(addresses), **keywords)


def test_the_arena_doubles_unless_the_request_itself_raised_the_size():
    doubling = arena()
    for size in (100, MIB, 5 * MIB, 5 * MIB, 5 * MIB):
        doubling.allocate(size)
    assert doubling.regions == [MIB, 2 * MIB, 8 * MIB, 8 * MIB, 16 * MIB]


def test_regions_stop_doubling_at_a_gibibyte():
    """The regions are those that ONNX Runtime 1.32.0 logs for these requests."""
    capped = arena()
    for size in (300, 300, 520, 520, 520, 520):
        capped.allocate(size * MIB)
    assert [region // MIB for region in capped.regions] == [512, 512, 1024, 1024, 1024, 1024]


def test_a_chunk_is_split_only_if_half_of_it_would_be_wasted():
    whole, split = arena(), arena()
    for each, size in ((whole, 600 * KIB), (split, 500 * KIB)):
        each.allocate(size)
        each.allocate(256)
    assert (len(whole.regions), len(split.regions)) == (2, 1)


def test_the_strategy_and_the_limit_cut_a_region_down():
    exact, limited = arena(doubling=False), arena(limit=6 * MIB)
    for each in (exact, limited):
        each.allocate(5 * MIB + 1)
    assert (exact.regions, limited.regions) == ([5 * MIB + 256], [6 * MIB])


def test_a_refused_region_is_retried_a_tenth_smaller_until_it_would_not_serve():
    roomy, short = (arena(has_room=lambda size, room=room: size <= room * MIB) for room in (50, 33.5))
    roomy.allocate(33 * MIB)
    assert (roomy.regions, roomy.exhausted) == ([pytest.approx(64 * MIB * 0.9**3, abs=KIB)], False)
    assert short.try_allocate(33 * MIB) is None  # The steps go from 34.0 MiB to 30.6.
    assert not short.exhausted
    short.allocate(33 * MIB)
    assert short.exhausted


def test_the_pattern_fills_the_smallest_gap_and_grows_from_the_last_live_tensor():
    pattern = Pattern()
    for key, size in zip("abcde", (1024, 256, 512, 256, 256), strict=True):
        pattern.place(key, size)
    for key in "ace":
        pattern.vacate(key)
    pattern.place("f", 500)
    pattern.place("g", 2048)
    assert (pattern.offsets["f"], pattern.offsets["g"], pattern.size) == (1280, 2048, 4096)


def cycle(heap, size, pins=None):
    address = heap.allocate(size, pins, owner=1)
    heap.touch(address, size)
    heap.release(address)


def test_freeing_a_mapped_block_sends_the_next_to_the_heap_where_it_stays_resident():
    heap = Heap()
    cycle(heap, 4 * MIB)
    assert heap.resident == 0
    cycle(heap, 4 * MIB)
    assert heap.resident == 4 * MIB
    cycle(heap, 40 * MIB)
    cycle(heap, 40 * MIB)
    assert heap.resident == 4 * MIB


def test_a_pinned_hole_does_not_serve_its_own_size_until_it_is_unpinned():
    heap = Heap()
    cycle(heap, 4 * MIB)
    for _ in range(3):
        cycle(heap, 3 * MIB, PinOdds(1, 1))
    assert heap.resident == 9 * MIB
    heap.unpin(1, odds=1)
    assert heap.resident < MIB


@given(st.lists(st.integers(-5, 3 * MIB), max_size=60), st.booleans())
def test_live_blocks_never_overlap_and_are_resident(script, in_arena):
    heap, live = Heap(), []
    allocator = Arena(lambda size: heap.allocate(size, PinOdds(0.5, 0.5))) if in_arena else heap
    for size in script:
        if size > 0:
            live.append((allocator.allocate(size), size))
            heap.touch(*live[-1])
        elif live:
            allocator.release(live.pop(size % len(live))[0])
        assert all(start + size <= following for (start, size), (following, _) in itertools.pairwise(sorted(live)))
        assert sum(size for _, size in live) <= heap.resident <= heap.reserved
