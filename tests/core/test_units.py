import pytest
from hypothesis import given
from hypothesis import strategies as st

from netfit import SettingError
from netfit.shapes import parse_count, parse_input
from netfit.units import format_count, format_names, format_size, format_value, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GiB", 8 << 30),
        ("8 GB", 8_000_000_000),
        ("8g", 8 << 30),
        ("1.5gb", 1_500_000_000),
        (" 512 MiB ", 512 << 20),
        ("16160MiB", 16160 << 20),
        ("1024", 1024),
        (1024, 1024),
        (8e9, 8_000_000_000),
    ],
)
def test_sizes_parse(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text",
    ["8 goats", "0", 0, "-1GiB", -5, "", "GiB", "1,5GB", "0.1", True, None, float("nan"), float("inf"), "9" * 30],
)
def test_what_is_no_size_is_refused(text):
    with pytest.raises(SettingError, match="budget"):
        parse_size(text, "budget")


@given(st.integers(1, 1 << 49))
def test_a_shown_size_reads_back_to_three_figures(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)


def test_formats():
    assert [format_size(n) for n in (0, 1023, 1024, (1 << 20) - 1, -(5 << 30))] == [
        "0 B",
        "1023 B",
        "1.00 KiB",
        "1.00 MiB",
        "-5.00 GiB",
    ]
    assert [format_count(n) for n in (999, 999_999, 61_949_149)] == ["999", "1.00 M", "61.9 M"]
    assert [format_names("abcd"[:n], 3) for n in (0, 1, 3, 4)] == ["", "a", "a, b and c", "a, b, c and 1 more"]
    assert [format_value(v) for v in (True, 1.0, (3, 8), {"x": (1, 2)}, ["a", "b"])] == [
        "1",
        "1",
        "3x8",
        "x=1x2",
        "a,b",
    ]


@pytest.mark.parametrize(
    ("given_", "parsed"),
    [
        ("608x800", (608, 800)),
        ("3X8X8", (3, 8, 8)),
        ("(3, 8, 8)", (3, 8, 8)),
        ("128", (128,)),
        (128, (128,)),
        ([3, 8], (3, 8)),
        ({"ids": "1x16", "scale": ()}, {"ids": (1, 16), "scale": ()}),
    ],
)
def test_inputs_parse(given_, parsed):
    assert parse_input(given_) == parsed


@pytest.mark.parametrize("given_", ["", "0x8", "8x", "-8x8", "8.5x8", (), (1.5, 2), (1 << 31,), object()])
def test_what_is_no_shape_is_refused(given_):
    with pytest.raises(SettingError, match="not a shape"):
        parse_input(given_)


@pytest.mark.parametrize("value", [0, -1, 1.5, "many", True, 1 << 31])
def test_what_is_no_count_is_refused(value):
    with pytest.raises(SettingError, match="batch"):
        parse_count(value, "batch")
