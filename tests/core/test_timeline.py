from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from netfit.bounds import Bounded
from netfit.memory import HOST, OUTSIDE, Allocator, Category, Phase, Pool, Timeline, Trace


class Hoarder(Allocator):
    """Rounds up to 100 bytes, and gives nothing back."""

    live = 0

    def allocate(self, size, stream=0):
        self.live += size
        self.reserved = max(self.reserved, -(-self.live // 100) * 100)
        return size

    def release(self, handle):
        self.live -= handle


@dataclass(frozen=True)
class Hoarding:
    name: str = ""

    def create(self):
        return Hoarder()


def test_a_schedule_worked_by_hand():
    trace = Trace()
    trace.add_baseline(1000, "context")
    trace.alloc(100, Category.WEIGHTS, 0)
    trace.briefly(50, Category.WORKSPACE, 0)
    trace.alloc(7, Category.WEIGHTS, 0, pool=HOST)
    trace.begin(Phase.FIRST_RUN)
    first = trace.alloc(200, Category.ACTIVATIONS, 0)
    trace.alloc(300, Category.ACTIVATIONS, 1)
    trace.free(first)
    trace.alloc(10, Category.OVERHEAD, pool=OUTSIDE)
    timeline = Timeline(trace)

    load, run, steady = timeline.phases.values()
    assert (load.peak, load.held) == ((150, 150, 1150), (100, 100, 1100))
    assert (run.peak, run.held) == ((600, 600, 1600), (400, 400, 1410))
    assert steady.peak == steady.held == run.held
    assert (timeline.peak_phase, timeline.baseline_bytes) == (Phase.FIRST_RUN, 1000)
    parts = {name: size for name, size in timeline.categories_at(timeline.peak_moment).items() if size}
    assert parts == {"weights": 100, "activations": 500, "overhead": 1000}
    assert timeline.layer_bytes == {0: {"weights": 100, "workspace": 50, "activations": 200}, 1: {"activations": 300}}
    assert Timeline(trace, host=True).peak.likely == 7


def test_the_range_follows_each_modelled_buffer_while_it_lives():
    trace = Trace()
    trace.briefly(Bounded(10, 0, 500), Category.WORKSPACE)
    trace.alloc(Bounded(100, 80, 120), Category.WEIGHTS)
    timeline = Timeline(trace)
    assert timeline.peak == Bounded(100, 80, 500)
    assert timeline.floor_bytes == 100


def test_under_a_caching_allocator_the_peak_is_shown_when_most_is_in_use():
    trace = Trace(Pool(Hoarding()))
    trace.briefly(110, Category.WORKSPACE)
    trace.begin(Phase.STEADY)
    trace.briefly(190, Category.ACTIVATIONS)
    timeline = Timeline(trace)
    assert timeline.peak_phase is Phase.STEADY
    assert timeline.phases[Phase.STEADY].held == (0, 200, 200)
    parts = timeline.categories_at(timeline.peak_moment)
    assert (parts[Category.ACTIVATIONS], parts[Category.SLACK]) == (190, 10)


def test_a_last_small_segment_does_not_hide_what_filled_the_cache():
    trace = Trace(Pool(Hoarding()))
    trace.briefly(10_000, Category.ACTIVATIONS)
    trace.alloc(50, Category.OPTIMIZER, pool=Pool(Hoarding("small blocks")))
    timeline = Timeline(trace)
    parts = {name: size for name, size in timeline.peak_categories().items() if size}
    assert (timeline.peak.likely, parts) == (10_100, {"activations": 10_000, "slack": 100})


@given(st.lists(st.tuples(st.integers(0, 500), st.sampled_from(Category), st.integers(0, 3)), max_size=40))
def test_the_parts_add_up_at_every_moment(script):
    trace, live = Trace(Pool(Hoarding())), []
    for size, category, action in script:
        if action == 0 and live:
            trace.free(live.pop(size % len(live)))
        else:
            live.append(trace.alloc(size, category, pool=HOST if action == 1 else None))
    timeline = Timeline(trace)
    moments = range(len(trace.events) + 1)
    assert timeline.categories_over(moments) == {moment: timeline.categories_at(moment) for moment in moments}
    for moment in moments:
        parts = timeline.categories_at(moment).values()
        assert sum(parts) == timeline.process[moment]
        assert min(parts) >= 0
    assert sum(timeline.peak_categories().values()) == timeline.peak.likely
    assert timeline.requested[-1] == trace.live_bytes
    assert timeline.floor_bytes <= timeline.peak.likely == max(timeline.process)


def test_a_runtime_model_s_mistakes_are_caught():
    trace = Trace()
    buffer = trace.alloc(1, Category.WEIGHTS)
    trace.free(buffer)
    trace.begin(Phase.STEADY)
    with pytest.raises(ValueError, match="freed twice"):
        trace.free(buffer)
    with pytest.raises(ValueError, match="impossible size"):
        trace.alloc(-1, Category.WEIGHTS)
    with pytest.raises(ValueError, match="already over"):
        trace.begin(Phase.FIRST_RUN)
