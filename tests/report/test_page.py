"""The HTML report, in a real browser. These skip where Chromium is not on the path."""

import html
import shutil

import pytest

import netfit
from netfit.report.plots import timeline_chart
from tests.report.conftest import HOSTILE_NAMES

TRAIN = {"mode": "train", "batch": 64, "device": "rtx-3060"}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, and at the end checks that it asked for nothing and logged no error."""
    trouble = []

    def open_page(content, **options):
        path = tmp_path / "report.html"
        path.write_text(content, "utf-8")
        page = browser.new_page(**options)
        page.on("request", lambda request: request.url != path.as_uri() and trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert trouble == []


def point_at(page, share):
    plot = page.locator(".plot").first
    plot.hover(position={"x": share * plot.bounding_box()["width"], "y": 100})
    return plot.locator(".tip").inner_text()


def test_a_layer_named_script_stays_text(show, hostile):
    estimate = netfit.estimate(hostile, device="cpu")
    page = show(estimate.to_html())
    assert page.title() == "a&b.prototxt - netfit"
    assert page.locator("table.layers td:nth-child(2)").all_inner_texts()[1] == HOSTILE_NAMES[0]
    chart = timeline_chart(estimate)
    x = next(x for x, note in zip(chart.xs, chart.notes, strict=True) if HOSTILE_NAMES[0] in note)
    assert HOSTILE_NAMES[0] in point_at(page, x + 0.005)


def test_the_verdict_is_first_and_the_pointer_names_a_layer(show):
    page = show(netfit.estimate("zoo:yolov3", **TRAIN).to_html())
    assert page.locator("main > :first-child h1").inner_text().startswith("Does not fit")
    assert page.locator(".band").all_inner_texts() == ["load", "first run", "steady"]
    assert page.locator(".budget").inner_text() == "budget 11.6 GiB"
    assert "convolutional_" in point_at(page, 0.1)


def test_the_layer_table_sorts_by_value(show):
    estimate = netfit.estimate("zoo:caffenet")
    page = show(estimate.to_html())
    heading, first = page.locator("table.layers th", has_text="Parameters"), "table.layers td:nth-child(2) >> nth=0"
    heading.click()
    assert page.inner_text(first) == "fc6"
    heading.click()
    assert page.inner_text("table.layers td:nth-child(5) >> nth=0") == "0"


@pytest.mark.parametrize(
    ("make", "heading"),
    [
        (lambda: netfit.fit("zoo:yolov3-tiny", **TRAIN, budget="4GiB"), "Memory against subdivisions"),
        (lambda: netfit.fit("zoo:caffenet", budget="1MiB"), "Why, and what to do"),
        (lambda: netfit.compare(["zoo:squeezenet-1.0", "zoo:caffenet"]), "Side by side"),
        (lambda: netfit.sweep("zoo:caffenet", "batch=4"), "Memory against batch"),
    ],
)
def test_each_page_fits_a_phone(show, make, heading):
    page = show(make().to_html(), viewport={"width": 360, "height": 700})
    assert heading in page.locator("h2").all_inner_texts()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_it_is_light_or_dark_as_the_reader_prefers(show):
    content = netfit.estimate("zoo:leela-2x16").to_html()
    colours = [
        show(content, color_scheme=scheme).evaluate("getComputedStyle(document.body).backgroundColor")
        for scheme in ("light", "dark")
    ]
    assert colours == ["rgb(255, 255, 255)", "rgb(18, 21, 26)"]


def test_a_notebook_shows_the_page_in_a_frame():
    estimate = netfit.estimate("zoo:leela-2x16")
    assert html.unescape(estimate._repr_html_().split('srcdoc="')[1].split('"')[0]) == estimate.to_html()


def test_the_chart_keeps_the_peak_however_many_events():
    estimate = netfit.estimate("zoo:yolov3", **TRAIN)
    chart = timeline_chart(estimate)
    assert len(chart.xs) < len(estimate.replay.trace.events)
    assert max(map(sum, zip(*(series.values for series in chart.series), strict=True))) == estimate.peak_bytes


def test_yolov4_s_report_is_small(truth):
    fit = netfit.fit(truth / "darknet/models/yolov4.cfg", mode="train", device="rtx-3060")
    assert 50_000 < len(fit.to_html().encode()) < 500_000
