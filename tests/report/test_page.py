"""The page, in a real browser."""

import math
import re

import numpy as np
import pytest

import probe
from probe._cli.main import main
from probe._core.text import printable
from tests.report.browser import CHROMIUM, launched
from tests.report.names import HOSTILE
from tests.report.reader import (
    ROWS,
    choose,
    column,
    figure,
    layer_labels,
    names,
    pointed,
    position,
    ranges,
    settled,
    wait_for_history,
)
from tests.report.runs import BLOCKS, BROKEN_AT, SKIPPED_AT, write_broken, write_with_weights
from tests.storage.logs import Log, file_in
from tests.synthetic import noise, write_run

PLOTS = ("#curves", "#layer-map", "#history")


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

    def open_report(logdir, width=1280):
        assert main(["report", str(logdir), "--html", str(path)]) == 0
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: complaints.append(message.text))
        page.on(
            "request", lambda r: r.url.startswith(("data:", path.as_uri())) or complaints.append(r)
        )
        page.goto(path.as_uri())
        return settled(page)

    yield open_report
    context.close()
    assert complaints == []


def test_pointing_gives_exact_values_and_zoom_is_linked(open_report, transformer):
    page, run = open_report(transformer), probe.load(transformer)
    assert "No numerical problem found." in page.text_content("#findings")
    said = pointed(page, "#curves", 17)
    norms = [run[name].norm[17] / 2**12 for name in run.names if name.startswith("grad/")]
    assert said.startswith("step 17\n")
    assert np.float32(figure(said, "loss")) == run.loss[17]
    assert figure(said, "gradient norm") == pytest.approx(np.linalg.norm(norms), rel=1e-5)
    assert "4,096" in said
    assert "gradients, skipped" in pointed(page, "#curves", SKIPPED_AT)
    assert "layer net/head\ninf or NaN gradient" in pointed(page, "#layer-map", SKIPPED_AT, 0.97)
    choose(page, "grad/net/embed/kernel")
    largest = figure(pointed(page, "#history", 33), "max |x|")
    assert np.float32(largest) == run["grad/net/embed/kernel"].max_abs[33]

    for plot, span in zip(PLOTS, [(5, 55), (10, 40), (20, 30)], strict=True):
        start, stop = (position(page, plot, step, 0.2) for step in span)
        page.mouse.move(*start)
        page.mouse.down()
        page.mouse.move(*stop, steps=3)
        page.mouse.up()
        page.get_by_text(re.compile(f"Showing steps {span[0] // 10 or 5}.? to")).wait_for()
        np.testing.assert_allclose(ranges(page), [span], atol=0.3)
    page.click("#zoom-reset")
    assert ranges(page) == [(-0.5, 59.5)]


def test_layers_are_in_order_and_can_be_searched_and_folded(open_report, transformer):
    page = open_report(transformer)
    blocks = [f"net/block_{n}/{part}" for n in range(BLOCKS) for part in ("query", "key", "out")]
    assert layer_labels(page) == ["net/embed", *blocks, "net/head"]
    assert all(name.endswith("key/bias") for name in names(page)[-BLOCKS:])
    assert "head" not in names(page)[0]

    searches = {
        "  KERNEL   block_1 out ": ["grad/net/block_1/out/kernel"],
        "net/head": ["act/head", "grad/net/head/bias", "grad/net/head/kernel"],
        "act/*_[12]/k?y": ["act/block_1/key", "act/block_2/key"],
        "bias block_*/out 0": ["grad/net/block_0/out/bias"],
        "grad/ net / embed/k": ["grad/net/embed/kernel"],
        "(* [9-0] \\": [],
    }
    for words, found in searches.items():
        page.fill("#search", words)
        assert sorted(names(page)) == found
    page.fill("#search", "")
    page.get_by_label("Fold repeated blocks").check()
    folded = [f"net/block*/{part} \N{MULTIPLICATION SIGN}3" for part in ("query", "key", "out")]
    assert layer_labels(page) == ["net/embed", *folded, "net/head"]
    assert len(names(page)) == 5 * 3


def test_the_slider_the_marks_and_the_sorting_agree(open_report, transformer):
    page, advice = open_report(transformer), probe.load(transformer).advise_scale()
    lowest, highest = (int(math.log2(scale)) for scale in (advice.lowest, advice.highest))
    assert "safe range" in page.text_content("#safe-range")
    page.click("th:has-text('lost at tried scale')")
    leaders = set()
    for bits in (lowest - 6, lowest - 1, lowest, highest, highest + 1, highest + 12):
        page.fill("#scale", str(bits))
        marks, verdict = page.locator("td.bad").count(), page.text_content("#scale-verdict")
        assert verdict.startswith("Safe") == (lowest <= bits <= highest) == (marks == 0)
        assert sum(map(int, re.findall(r"\d+", verdict))) == marks
        cells = column(page, "lost at tried scale")
        lost = [float(cell.strip("<%")) for cell in cells if cell[-1] in "0%"]
        assert lost == sorted(lost, reverse=True)
        leaders.add(names(page)[0])
    assert len(leaders) > 1

    page.fill("#search", "kernel")
    before = page.inner_text("main")
    page.goto("about:blank")
    page.go_back()
    assert settled(page).inner_text("main") == before
    assert page.input_value("#scale") == str(highest + 12)
    assert page.input_value("#search") == "kernel"


def test_the_slider_agrees_with_a_scan_at_any_scale(open_report, tmp_path):
    values = noise(1000, 2.0**-50)
    tensors = {"grad/w": lambda step: 2.0**55 * values}
    write_run(tmp_path, tensors, steps=2, scale=2.0**55, compute="float32")
    page = open_report(tmp_path)
    assert figure(pointed(page, "#curves", 1), "=") == pytest.approx(2.0**55, rel=1e-5)
    for bits in (66, 68):
        page.fill("#scale", str(bits))
        lost = f"{probe.scan(values, scale=2.0**bits).overflow / 1000:.1%}"
        assert f"{lost} overflow" in page.text_content("#scale-outcome")
        assert column(page, "lost at tried scale") == [lost]


def test_the_page_follows_its_findings(open_report, broken):
    page = open_report(broken)
    assert names(page)[0] == page.text_content("#detail-name") == "act/hidden"
    assert page.text_content("#detail-note").startswith(f"At step {BROKEN_AT}: ")
    assert not re.search(r"findings\(|advise_scale\(", page.inner_text("main"))

    page.fill("#search", "net/hidden")
    assert names(page) == ["act/hidden", "grad/hidden/kernel"]
    page.get_by_role("button", name="Go to step 40, act/first").click()
    wait_for_history(page, "act/first")
    assert (names(page)[0], page.input_value("#search")) == ("act/first", "")
    assert page.text_content("#detail-note").startswith("At step 40: ")
    assert ranges(page) == [(0, 80)]
    assert 0 < page.locator(ROWS).first.bounding_box()["y"] < 800

    page.go_back()
    wait_for_history(page, "act/hidden")
    assert page.input_value("#search") == "net/hidden"
    assert ranges(page) == [(-0.5, 199.5)]


def test_it_works_by_keyboard(open_report, broken):
    page, stops = open_report(broken), []
    while "scale" not in stops:
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.closest('[id]').id"))
    assert stops.count("tensors") == 1
    assert {"curves", "layer-map", "history", "search"} < set(stops)

    for key in ("Shift+Tab", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    wait_for_history(page, names(page)[2])
    for key in ("Home", "ArrowUp", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert column(page, "layer order") == list("112233")
    page.focus("#curves")
    for key in ("ArrowLeft", "ArrowLeft", "+"):
        page.keyboard.press(key)
    assert page.inner_text("#tooltip").startswith(f"step {BROKEN_AT - 2}\n")
    assert ranges(page) == [(BROKEN_AT - 52, BROKEN_AT + 48)]


def test_names_stay_text_and_pinned_on_a_phone(open_report, hostile):
    page = open_report(hostile, width=390)
    assert set(names(page)) == {*map(printable, HOSTILE), "grad/unused"}
    assert HOSTILE[0] in page.text_content("#findings")
    assert "<i>label</i>" in page.text_content("header")
    assert "window.hacked=1>" in layer_labels(page)[0]
    assert "</script><img src=x" in pointed(page, "#layer-map", 20, 0.05)

    tops = set()
    for name in names(page):
        choose(page, name)
        tops.add(
            page.evaluate(
                "scrollY + document.querySelector('#table-frame').getBoundingClientRect().top"
            )
        )
    assert len(tops) == 1
    assert page.evaluate("window.hacked") is None
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    cell = page.locator(f"{ROWS} td").first
    before = cell.bounding_box()
    assert page.eval_on_selector("#table-frame", "f => (f.scrollLeft = 300, f.scrollLeft)") == 300
    assert cell.bounding_box() == before


def test_a_long_run_keeps_every_step_around_a_finding(open_report, tmp_path):
    run = write_broken(tmp_path, steps=30_000, broken_at=21_234)
    page = open_report(tmp_path)
    assert pointed(page, "#history", 10_000).startswith("steps ")
    said = pointed(page, "#curves", 10_000)
    assert np.float32(figure(said, "loss")) == run.loss[int(figure(said, "step"))]
    page.get_by_role("button", name="Go to step 21,234").click()
    for step in (21_200, 21_233):
        said = pointed(page, "#history", step)
        assert (figure(said, "step"), np.float32(figure(said, "loss"))) == (step, run.loss[step])
        assert np.float32(figure(said, "max |x|")) == run["act/hidden"].max_abs[step]
        assert "NaN" not in said
    assert "NaN 1 " in pointed(page, "#history", 21_234)


def test_updates_show_their_ratio(open_report, tmp_path):
    write_with_weights(tmp_path)
    page = open_report(tmp_path)
    assert layer_labels(page) == ["m/a", "m/b"]
    choose(page, "update/m/a/kernel")
    assert figure(pointed(page, "#history", 2), "update/weight") == 0.03


def test_an_empty_run_says_so(open_report, tmp_path):
    write_run(tmp_path, {}, steps=0)
    page = open_report(tmp_path)
    assert "No step was recorded." in page.locator(".finding").first.text_content()
    assert page.locator("section:visible").count() == 1


def test_a_damaged_run_says_so_first_and_shows_the_rest(open_report, tmp_path):
    Log(tmp_path).train(20).close()
    pieces = file_in(tmp_path).read_bytes().split(b"CHNK")
    file_in(tmp_path).write_bytes(b"CHNK".join(pieces[:12]) + b"JUNK" + b"CHNK".join(pieces[12:]))
    page = open_report(tmp_path)
    assert "The log is damaged" in page.locator(".finding").first.text_content()
    assert figure(pointed(page, "#history", 18), "max |x|") == 19
