"""The allocator's settings, against sizes worked out by hand from PyTorch's rules."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from netfit.errors import SettingError
from netfit.memory import Category, Pool, Timeline, Trace
from netfit.memory.cuda_cache import CUDA_CACHE, CacheFullError, CudaCacheConfig
from netfit.memory.cuda_settings import cache_config_in, cublas_workspace_in, parse_cache_config
from netfit.runtimes.pytorch.pressure import find_capacities, first_refused
from netfit.units import KIB, MIB

EXPANDABLE = parse_cache_config("expandable_segments:True")


def test_text_is_read_as_pytorch_reads_it():
    config = parse_cache_config(" max_split_size_mb: 64, large_segment_size_mb:32,pinned_num_register_threads:8,")
    assert config == CudaCacheConfig(32 * MIB, False, 64 * MIB, 32 * MIB)
    assert parse_cache_config("") == parse_cache_config("backend:native") == CudaCacheConfig()


def test_the_older_variable_hides_the_newer():
    environment = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    assert cache_config_in(environment) == EXPANDABLE
    assert cache_config_in({**environment, "PYTORCH_CUDA_ALLOC_CONF": ""}) == cache_config_in({}) == CudaCacheConfig()


@pytest.mark.parametrize(
    "text", ["backend:cudaMallocAsync", "garbage_collection_threshold:0.6", "per_process_memory_fraction:0.5"]
)
def test_what_is_not_modelled_is_said(text):
    (caveat,) = parse_cache_config(f"expandable_segments:True,{text}").caveats
    assert f"{text} is not modelled" in caveat


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("expandable_segments", "is not a setting"),
        ("expandable_segments=True", "is not a setting"),
        ("expandable_segments:true", "True or False"),
        ("expandable_segment:True", "Did you mean expandable_segments"),
        ("max_split_size_mb:8", "at least 20"),
        ("max_split_size_mb:lots", "whole number"),
        ("large_segment_size_mb:10", "at least 11"),
        ("roundup_power2_divisions:3", "powers of two"),
        ("roundup_power2_divisions:[256:1", "is not a setting"),
        ("backend:mine", "native or cudaMallocAsync"),
        ("a" * 5000, "limit"),
    ],
    ids=lambda text: text[:30],
)
def test_refusals(text, message):
    with pytest.raises(SettingError, match=f"^PYTORCH_ALLOC_CONF: .*{message}"):
        cache_config_in({"PYTORCH_ALLOC_CONF": text})


@pytest.mark.parametrize(
    ("divisions", "size", "block"),
    [
        ("4", 1200 * MIB, 1280 * MIB),
        ("4", 1024 * MIB, 1024 * MIB),
        ("4", 1200, 1536),
        ("1", 1200 * MIB + 1, 1200 * MIB + 512),
        ("[256:2,512:4,>:8]", 65 * MIB, 96 * MIB),
        ("[256:2,512:4,>:8]", 513 * MIB, 640 * MIB),
        ("[256:2,512:4,>:8]", 1025 * MIB, 1152 * MIB),
        ("[256:2,1024:4]", 513 * MIB, 513 * MIB),
    ],
)
def test_rounding_to_divisions_of_a_power_of_two(divisions, size, block):
    assert parse_cache_config(f"roundup_power2_divisions:{divisions}").block_size(size) == block


@pytest.mark.parametrize(("asked", "block", "reserved"), [(30, 30, 230), (150, 150, 350), (190, 200, 200)])
def test_an_oversize_block_serves_only_requests_of_about_its_size(asked, block, reserved):
    cache = parse_cache_config("max_split_size_mb:128").create()
    cache.release(cache.allocate(200 * MIB))
    assert (cache.allocate(asked * MIB).size, cache.allocated, cache.reserved) == (block * MIB,) * 2 + (reserved * MIB,)


def test_under_pressure_one_oversize_block_goes_before_the_whole_cache():
    cache = parse_cache_config("max_split_size_mb:128").create(550 * MIB)
    for block in [cache.allocate(size * MIB) for size in (40, 200, 300)]:
        cache.release(block)
    cache.allocate(60 * MIB)
    assert cache.reserved == (40 + 300 + 60) * MIB


def test_an_expandable_segment_grows_by_pages_and_joins_what_was_freed():
    cache = EXPANDABLE.create()
    for size, reserved in ((21, 40), (41, 60), (61, 80)):
        cache.release(cache.allocate(size * MIB))
        assert cache.reserved == reserved * MIB
    assert (cache.allocate(KIB).size, cache.reserved) == (KIB, 82 * MIB)


def test_pages_between_blocks_in_use_go_back_and_are_mapped_again():
    cache = EXPANDABLE.create(140 * MIB)
    _, middle, _ = (cache.allocate(size * MIB) for size in (10, 100, 10))
    cache.release(middle)
    large = cache.allocate(100 * MIB)
    assert (large.address, cache.reserved) == (10 * MIB, 120 * MIB)
    cache.release(large)
    cache.empty_cache()
    assert cache.reserved == 40 * MIB
    assert (cache.allocate(25 * MIB).address, cache.reserved) == (10 * MIB, 60 * MIB)
    with pytest.raises(CacheFullError):
        cache.allocate(120 * MIB)


def test_expandable_segments_mend_a_segment_pinned_by_a_small_block():
    trace = Trace(CUDA_CACHE)
    trace.briefly(400 * MIB, Category.ACTIVATIONS)
    trace.alloc(20 * MIB, Category.ACTIVATIONS)
    last = trace.alloc(500 * MIB, Category.ACTIVATIONS)
    assert (find_capacities(trace).least, find_capacities(trace, EXPANDABLE).least) == (900 * MIB, 520 * MIB)
    assert (first_refused(trace, 899 * MIB), first_refused(trace, 900 * MIB)) == (last, None)


@given(
    st.sampled_from(
        ["expandable_segments:True", "expandable_segments:True,max_split_size_mb:30", "max_split_size_mb:30"]
    ),
    st.lists(
        st.tuples(st.integers(1, 2 * MIB) | st.integers(1, 90 * MIB), st.integers(0, 6), st.booleans()), max_size=40
    ),
)
def test_blocks_never_overlap_and_everything_goes_back(text, steps):
    config, live = parse_cache_config(text), []
    cache = config.create()
    for size, victim, empties in steps:
        live.append((cache.allocate(size), size <= MIB))
        if victim < len(live):
            cache.release(live.pop(victim)[0])
        if empties:
            cache.empty_cache()
            if config.expandable_segments:
                assert cache.reserved == sum(page for page, _ in pages_touched(live))
        spans = sorted((small, block.address, block.address + block.size) for block, small in live)
        assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(spans))
        assert sum(block.size for block, _ in live) == cache.allocated <= cache.reserved
    for block, _ in live:
        cache.release(block)
    cache.empty_cache()
    assert cache.reserved == 0


def pages_touched(live):
    pages = ((block, 2 * MIB if small else 20 * MIB) for block, small in live)
    return {(page, n) for b, page in pages for n in range(b.address // page, (b.address + b.size - 1) // page + 1)}


def test_a_timeline_uses_the_settings():
    trace = Trace(Pool(EXPANDABLE))
    for size in (20, 40, 60):
        trace.briefly(size * MIB, Category.ACTIVATIONS)
    assert Timeline(trace).peak.likely == 60 * MIB


@pytest.mark.parametrize(
    ("text", "size"), [(":4096:8", 32 * MIB), (":4096:2:16:8", 8 * MIB + 128 * KIB), (":0:0", 0), ("4096", None)]
)
def test_the_cublas_workspace(text, size):
    assert cublas_workspace_in({"CUBLAS_WORKSPACE_CONFIG": text}) == size
