import numpy as np
import pytest

import probe
from probe._cli.main import main
from probe._core.text import printable
from tests.report.browser import CHROMIUM, launched
from tests.report.names import HOSTILE
from tests.synthetic import noise, record_of, write_run

ROWS = "#tensors tbody tr:not([hidden])"


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    pytest.importorskip("playwright")
    with launched() as browser:
        yield browser


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a run's page offline. It must raise no error and ask for nothing."""
    context, complaints = browser.new_context(offline=True), []
    path = tmp_path / "page.html"

    def open_report(logdir):
        assert main(["report", str(logdir), "--html", str(path)]) == 0
        page = context.new_page()
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: complaints.append(message.text))
        page.on(
            "request", lambda r: r.url.startswith(("data:", path.as_uri())) or complaints.append(r)
        )
        page.goto(path.as_uri())
        return page

    yield open_report
    context.close()
    assert complaints == []


def names(page):
    return page.locator(f"{ROWS} td:first-child").all_text_contents()


def history_of(page, name):
    page.locator(ROWS).nth(names(page).index(name)).click()
    while page.text_content("#detail-name") != name:
        page.wait_for_timeout(20)
    return page.evaluate("document.getElementById('history').toDataURL()")


def test_names_stay_text(open_report, hostile):
    page = open_report(hostile)
    assert set(names(page)) == {*map(printable, HOSTILE), "grad/unused"}
    assert HOSTILE[0] in page.text_content("#findings")
    assert "<i>label</i>" in page.text_content("header")
    assert len({history_of(page, name) for name in names(page)}) == len(HOSTILE) + 1
    assert page.evaluate("window.hacked") is None
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_sorting_and_searching(open_report, hostile):
    page = open_report(hostile)
    page.click("th:has-text('max |x|')")
    assert names(page) == [*map(printable, HOSTILE), "grad/unused"]
    page.click("th:has-text('max |x|')")
    assert names(page) == [*map(printable, HOSTILE[::-1]), "grad/unused"]
    page.fill("#search", "注意")
    assert names(page) == [HOSTILE[1]]


def test_the_slider_agrees_with_a_scan(open_report, tmp_path):
    values = noise(1000, 1e-7)
    write_run(tmp_path, {"grad/w": lambda step: 16 * values}, steps=2, scale=16, compute="float32")
    page = open_report(tmp_path)
    for bits in (0, 39):
        page.fill("#scale", str(bits))
        stats = probe.scan(values, scale=2.0**bits)
        lost = f"{(stats.underflow + stats.overflow) / 1000:.1%}"
        assert f"{lost} {'overflow' if bits else 'become zero'}" in page.text_content(
            "#scale-outcome"
        )
        assert page.text_content(f"{ROWS} td:last-child") == lost


def test_thinning_keeps_a_one_step_overflow(open_report, long_run):
    page = open_report(long_run)
    history_of(page, "grad/block_0/dense_1/kernel")
    assert "inf or NaN: 1, first at step 66,666" in page.text_content("#detail-note")
    marked = page.evaluate("""() => {
        const canvas = document.getElementById("history");
        const row = canvas.getContext("2d").getImageData(0, 23, canvas.width, 1).data;
        return [...Array(canvas.width).keys()].filter((x) => row[4 * x] == 0xd5 && !row[4 * x + 2])
            .map((x) => (x - 84) / (canvas.width - 180));
    }""")
    assert marked
    assert np.abs(np.subtract(marked, 0.6667)).max() < 0.01


def test_a_run_with_no_steps(open_report, tmp_path):
    write_run(tmp_path, {}, steps=0)
    assert "No step was recorded." in open_report(tmp_path).text_content("#findings")


def test_the_page_stays_small_when_nothing_compresses(tmp_path):
    """Past a few hundred steps, the page has a fixed number of columns."""
    rng = np.random.default_rng(0)
    spread = [
        np.repeat(2.0 ** np.arange(-64, 64), (2 ** rng.uniform(-1, 9, 128)).astype(int))
        for _ in range(400)
    ]
    records = np.array([record_of(values) for values in spread])
    tensors = {f"grad/{n}/kernel": (records, rng.integers(400, size=400)) for n in range(200)}
    write_run(tmp_path, tensors, steps=400, compute="float32")
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 0
    assert (tmp_path / "page.html").stat().st_size < 10e6
