import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.cudnn_workspace import records, score_picks, size_errors
from netfit.bounds import Bounded
from netfit.devices import CUDA, cards
from netfit.devices.cudnn import Algorithm, Convolution, Direction, algorithm_sizes, workspace
from netfit.devices.lookup import find_device
from netfit.units import MIB

FORWARD, DATA, FILTER = Direction
PASCAL, KEPLER, TURING = map(find_device, ("titan-xp", "k80", "t4"))

THREE = Convolution(32, 128, 38, 38, 256, (3, 3), padding=(1, 1))
ONE = Convolution(32, 128, 38, 38, 256, (1, 1))
DEPTHWISE = Convolution(8, 144, 56, 56, 144, (3, 3), padding=(1, 1), groups=144)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


convolutions = st.builds(
    lambda conv, groups: conv._replace(channels=conv.channels * groups, filters=conv.filters * groups, groups=groups),
    st.builds(
        Convolution,
        *[st.integers(1, 300)] * 5,
        st.sampled_from([(1, 1), (3, 3), (5, 5), (1, 7), (7, 1), (40, 40)]),
        pairs(1, 2),
        pairs(0, 3),
        pairs(1, 2),
        element_size=st.sampled_from([1, 2, 4, 8]),
        tensor_cores=st.booleans(),
    ),
    st.sampled_from([1, 2, 32]),
)


@pytest.mark.parametrize(
    ("conv", "direction", "algorithm", "recorded"),
    [
        (THREE, FORWARD, Algorithm.IMPLICIT_PRECOMP_GEMM, 8672),
        (THREE, FORWARD, Algorithm.GEMM, 4 * 32 * 128 * 9 * 38 * 38),
        (THREE, FORWARD, Algorithm.FFT, 1_246_887_936),
        (THREE, FORWARD, Algorithm.FFT_TILING, 249_610_240),
        (THREE, FORWARD, Algorithm.WINOGRAD, 3_277_824),
        (THREE, FORWARD, Algorithm.WINOGRAD_NONFUSED, 181_665_792),
        (THREE, DATA, Algorithm.IMPLICIT_PRECOMP_GEMM, 10848),
        (THREE, DATA, Algorithm.FFT, 1_385_299_968),
        (THREE, DATA, Algorithm.WINOGRAD, 3_277_312),
        (THREE, FILTER, Algorithm.GEMM, 4456),
        (THREE, FILTER, Algorithm.FFT, 1_154_613_248),
        (ONE, FORWARD, Algorithm.FFT_TILING, 131_466_048),
        (DEPTHWISE, FORWARD, Algorithm.IMPLICIT_PRECOMP_GEMM, 150_656),
        (DEPTHWISE, FORWARD, Algorithm.FFT, 804_864),
        (DEPTHWISE, FORWARD, Algorithm.WINOGRAD, 32_864),
        (DEPTHWISE, FORWARD, Algorithm.WINOGRAD_NONFUSED, 1_806_624),
    ],
)
def test_sizes_that_cudnn_gave(conv, direction, algorithm, recorded):
    assert algorithm_sizes(conv, direction, PASCAL)[algorithm] == recorded


def test_kepler_keeps_an_offset_for_each_tap_and_does_not_pick_winograd():
    assert workspace(THREE, FORWARD, KEPLER).likely == 4 * 128 * 9


def test_an_algorithm_is_offered_only_for_shapes_that_it_accepts():
    gemms = {Algorithm.IMPLICIT_GEMM, Algorithm.IMPLICIT_PRECOMP_GEMM, Algorithm.GEMM}
    assert set(algorithm_sizes(THREE._replace(dilation=(2, 2)), FORWARD, PASCAL)) == gemms
    assert set(algorithm_sizes(THREE._replace(stride=(2, 2)), FORWARD, PASCAL)) == {*gemms, Algorithm.FFT_TILING}
    assert Algorithm.FFT not in algorithm_sizes(THREE._replace(height=255), FORWARD, PASCAL)
    assert Algorithm.WINOGRAD not in algorithm_sizes(THREE, FILTER, PASCAL)


def test_the_widest_yolo_layer_gives_the_figure_in_darknets_logs():
    conv = Convolution(1, 512, 19, 19, 1024, (3, 3), padding=(1, 1))
    assert f"{workspace(conv, FORWARD, find_device('rtx-2080-ti')).likely / 1e6:.2f}" == "52.43"


def test_tensor_cores_copy_the_operands_only_on_a_card_that_has_them():
    single = Convolution(1, 64, 224, 224, 64, (3, 3), padding=(1, 1), tensor_cores=True)
    image, filters = 4 * 64 * 224 * 224, 4 * 64 * 64 * 9
    copies = workspace(single, FORWARD, find_device("rtx-4080-super"))
    assert copies.likely == pytest.approx(image + filters, rel=0.03)
    assert copies.high == 2 * image + filters
    assert workspace(single, FORWARD, TURING).likely < MIB
    assert workspace(single._replace(element_size=2), FORWARD, TURING).high == copies.high // 2
    assert workspace(DEPTHWISE._replace(tensor_cores=True), FORWARD, CUDA) == workspace(DEPTHWISE, FORWARD, CUDA)


def test_a_limit_or_an_exclusion_moves_the_pick():
    assert workspace(THREE, FORWARD, PASCAL) == Bounded(3_277_824, 0, 249_610_240)
    assert workspace(THREE, FORWARD, PASCAL, limit=MIB) == Bounded(8672, 0, 8672)
    assert workspace(THREE, FORWARD, PASCAL, exclude=(Algorithm.FFT_TILING,)).high == 181_665_792
    assert workspace(THREE, FORWARD, PASCAL, exclude=tuple(Algorithm)) == Bounded.exactly(0)


@given(convolutions, st.sampled_from(Direction), st.sampled_from(cards()), st.none() | st.integers(0, 1 << 30))
def test_the_pick_is_an_algorithm_inside_its_range_and_the_limit(conv, direction, card, limit):
    sizes = algorithm_sizes(conv, direction, card).values()
    pick = workspace(conv, direction, card, limit=limit)
    assert pick.likely in sizes
    assert 0 <= pick.low <= pick.likely <= pick.high <= (max(sizes) if limit is None else limit)


@pytest.fixture(scope="module")
def recorded(truth_rows):
    return records(truth_rows("cuda/cudnn-workspace.jsonl"))


def test_each_algorithms_median_error(recorded):
    errors = size_errors(recorded)
    assert sum(direction is FORWARD for direction, _ in errors) == 7
    for (direction, algorithm), found in errors.items():
        assert statistics.median(found) <= (0.01 if direction is FORWARD else 0.05), (direction, algorithm)


def test_narrow_ranges_hold_cudnns_picks_on_the_held_out_card(recorded):
    score = score_picks([one for one in recorded if one.held_out])
    assert score.picks > 100
    assert score.inside >= 0.9
    assert score.median_width <= MIB
