import json
import pickle
from bisect import bisect_left, insort
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from netfit.memory import Category, Pool, Timeline, Trace
from netfit.memory.cuda_cache import CUDA_CACHE, CachedBlock, CacheFullError, CudaCache, CudaCacheConfig
from netfit.runtimes.pytorch.kernel_roles import KernelRole
from netfit.runtimes.pytorch.pressure import find_capacities, peak_within
from netfit.units import MIB

DEFAULT = CudaCacheConfig()


def restore(cache, recording):
    """Put a cache in the state in which a recording begins; returns the live blocks by address."""
    live = {}
    for start, length, stream in recording["initial_segments"]:
        inside = {at: size for at, size, *_ in recording["initial_blocks"] if start <= at < start + length}
        edges = sorted({start, start + length, *inside, *(at + size for at, size in inside.items())})
        free_list, before = cache._free_lists[stream, length <= 2 * MIB], None
        for at, end in pairwise(edges):
            block = CachedBlock(at, end - at, free_list, before, free=at not in inside)
            if before:
                before.after = block
            if block.free:
                insort(free_list, (block.size, at, block))
            else:
                live[at] = block
            before = block
        cache.reserved += length
    cache.peak_reserved = cache.reserved
    return live


@pytest.mark.parametrize("number", range(16))
def test_real_recordings_give_every_address_and_segment(truth, number):
    recording = json.loads(sorted((truth / "cuda" / "traces").glob("*.json"))[number].read_text())
    offered = []

    def place(size):
        address, recorded_size = offered.pop()
        assert size == recorded_size
        return address

    cache = CudaCache(DEFAULT)
    cache._place = place
    live = restore(cache, recording)
    for action, address, size, stream in recording["events"]:
        if action == "segment_alloc":
            offered.append((address, size))
        elif action == "alloc":
            live[address] = cache.allocate(size, stream)
            assert (live[address].address, offered) == (address, [])
        elif action == "free":
            cache.release(live.pop(address))
        else:
            free_list = cache._free_lists[stream, size <= 2 * MIB]
            block = free_list.pop(bisect_left(free_list, (size, address)))[2]
            assert (block.address, block.size, block.before, block.after) == (address, size, None, None)
            cache.reserved -= size
    assert cache.peak_reserved == recording["peak_reserved"]
    assert cache.reserved == recording["final"]["reserved"]
    assert sum(block.size for block in live.values()) == recording["final"]["active"]


@pytest.mark.parametrize(
    ("size", "block", "segment"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB - 512, 10 * MIB - 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),
    ],
)
def test_block_and_segment_sizes(size, block, segment):
    cache = CudaCache(DEFAULT)
    assert (cache.allocate(size).size, cache.reserved) == (block, segment)


def test_free_neighbours_merge_and_streams_do_not_share():
    cache = CudaCache(DEFAULT)
    blocks = [cache.allocate(5 * MIB) for _ in range(4)]
    for index in (0, 2, 1):
        cache.release(blocks[index])
    assert cache.allocate(15 * MIB, stream=1).address != blocks[0].address
    assert cache.allocate(15 * MIB).address == blocks[0].address


def test_pressure_releases_only_segments_that_are_wholly_free():
    cache = CudaCache(DEFAULT, capacity=70 * MIB)
    cache.allocate(2 * MIB)
    cache.release(cache.allocate(40 * MIB))
    cache.allocate(50 * MIB)
    assert cache.reserved == 70 * MIB
    with pytest.raises(CacheFullError):
        cache.allocate(19 * MIB)


def test_growing_requests_need_only_the_last_under_pressure():
    trace = Trace(CUDA_CACHE)
    trace.add_baseline(300 * MIB, "context")
    for size in (20, 40, 60):
        trace.briefly(size * MIB, Category.ACTIVATIONS)
    timeline = Timeline(trace)
    assert (timeline.peak.likely, find_capacities(trace).least) == (420 * MIB, 60 * MIB)


def test_a_trace_sent_to_another_process_keeps_its_settings_streams_and_emptying():
    trace = Trace(Pool(CudaCacheConfig(large_segment_size=64 * MIB)))
    for stream in (0, 1):
        trace.free(trace.alloc(2 * MIB, Category.ACTIVATIONS, stream=stream))
    trace.empty_cache()
    trace.briefly(100 * MIB, Category.ACTIVATIONS)
    sent = pickle.loads(pickle.dumps(trace))
    assert Timeline(sent).reserved[-3:] == [0, 100 * MIB, 100 * MIB]
    assert find_capacities(sent) == (128 * MIB, 100 * MIB, 100 * MIB)


@pytest.mark.parametrize(("what", "least"), [(KernelRole.CUDNN_WORKSPACE, 20), ("cuDNN workspace", 60)])
def test_a_role_makes_a_workspace_optional_and_a_label_does_not(what, least):
    trace = Trace(CUDA_CACHE)
    trace.alloc(20 * MIB, Category.ACTIVATIONS)
    trace.briefly(40 * MIB, Category.WORKSPACE, None, what)
    assert find_capacities(trace).least == least * MIB


@given(st.lists(st.tuples(st.integers(0, 2 * MIB) | st.integers(0, 60 * MIB), st.integers(0, 8)), max_size=40))
def test_the_least_capacity_completes_and_lies_between_live_and_unconstrained(steps):
    trace, live = Trace(CUDA_CACHE), []
    for size, victim in steps:
        live.append(trace.alloc(size, Category.ACTIVATIONS))
        if victim < len(live):
            trace.free(live.pop(victim))
    timeline = Timeline(trace)
    least = find_capacities(trace).least
    assert max(timeline.requested) <= least <= timeline.peak.likely
    assert peak_within(DEFAULT, [event for event in trace.events if event.buffer.size], least) == least


@pytest.mark.parametrize("name", ["nca-segment-free", "nca-infer-segment-free"])
def test_runs_that_filled_their_card_peaked_at_the_least_capacity(truth, name):
    recording = json.loads((truth / "cuda" / "traces" / f"{name}.json").read_text())
    trace = Trace(CUDA_CACHE)
    live = {address: trace.alloc(size, Category.WEIGHTS) for address, _, size, _ in recording["initial_blocks"]}
    for action, address, size, _ in recording["events"]:
        if action == "alloc":
            live[address] = trace.alloc(size, Category.ACTIVATIONS)
        elif action == "free":
            trace.free(live.pop(address))
    unconstrained = Timeline(trace).peak.likely
    assert find_capacities(trace).least == recording["peak_reserved"] < unconstrained
