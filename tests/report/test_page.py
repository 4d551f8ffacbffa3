"""The page, in a real browser."""

import functools
import itertools
import math
import re
import unicodedata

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
    drag,
    figure,
    is_in_sight,
    layer_labels,
    names,
    pointed,
    position,
    ranges,
    settled,
    swipe,
    wait_for_history,
    y_range,
)
from tests.report.runs import (
    BLOCKS,
    BROKEN_AT,
    SKIPPED_AT,
    write_broken,
    write_forward_overflow,
    write_with_weights,
)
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


@pytest.fixture(scope="module")
def page_of(tmp_path_factory):
    """Writes each run's page once."""

    @functools.cache
    def page_of(logdir):
        path = tmp_path_factory.mktemp("page") / "page.html"
        assert main(["report", str(logdir), "--html", str(path)]) == 0
        return path.as_uri()

    return page_of


@pytest.fixture
def open_report(browser, page_of):
    """Opens a run's page offline. It must raise no error and ask for nothing."""
    pages, complaints = [], []

    def open_report(logdir, width=1280, **device):
        address, viewport = page_of(logdir), {"width": width, "height": 800}
        pages.append(page := browser.new_page(offline=True, viewport=viewport, **device))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda r: r.url.startswith(("data:", address)) or complaints.append(r))
        page.goto(address)
        return settled(page)

    yield open_report
    for page in pages:
        page.close()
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
    assert "gradients, skipped\nthis skip is routine" in pointed(page, "#curves", SKIPPED_AT)
    assert page.text_content("#curves-key").startswith("1 routine skip:")
    assert "layer net/head\ninf or NaN gradient" in pointed(page, "#layer-map", SKIPPED_AT, 0.97)
    choose(page, "grad/net/embed/kernel")
    largest = figure(pointed(page, "#history", 33), "max |x|")
    assert np.float32(largest) == run["grad/net/embed/kernel"].max_abs[33]

    for plot, span in zip(PLOTS, [(5, 55), (10, 40), (20, 30)], strict=True):
        drag(page, plot, span)
        page.get_by_text(re.compile(f"Showing steps {span[0] // 10 or 5}.? to")).wait_for()
        np.testing.assert_allclose(ranges(page), [span], atol=0.3)
        assert page.text_content("#detail-note").startswith("Click a plot to hold")
        if plot == "#curves":  # the loss, which was dragged, and falls
            low, high = y_range(page, "loss")
            assert low < run.loss[55] < run.loss[5] < high < run.loss[0]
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


def test_nothing_is_called_safe_if_the_forward_pass_overflowed(open_report, tmp_path):
    write_forward_overflow(tmp_path, [30, 60, 80], has_loss=False)
    page = open_report(tmp_path)
    assert "no loss scale cures it" in page.text_content("#scale-verdict.bad")
    assert "3 steps, first at step 30" in page.inner_text("#loss-scale")
    assert not re.search(r"Safe|safe (range|from)|: fits", page.inner_text("#loss-scale"))
    assert "safe" not in page.inner_text("#tensors")
    assert "routine" not in page.inner_text("#tensors") + pointed(page, "#curves", 30)


def test_safe_says_at_which_scale_and_harmed_tensors_are_named(open_report, wide):
    page, best = open_report(wide), probe.load(wide).advise_scale().best
    assert page.text_content("#scale-verdict").startswith("Safe at the advised scale")
    assert "in use (1): 8 tensors underflow" in page.text_content("#scale-in-use")
    advised, used = (
        page.text_content(f"th:has-text('({role})')") for role in ("advised", "in use")
    )
    assert unicodedata.normalize("NFKC", advised) == f"at scale 2{math.log2(best):.0f} (advised)"
    assert set(column(page, advised)) == {"safe"}
    assert column(page, used).count("underflows") == 8

    page.click("th:text-is('tensor')")
    page.click("#scale-used")
    assert page.text_content("#scale-verdict").startswith("Not safe at the scale in use")
    *named, rest = page.locator("#scale-harmed button").all_text_contents()
    assert sorted(named) == [f"grad/layer{n}/kernel" for n in range(35, 40)]
    page.click(f"button:text-is('{named[1]}')")
    wait_for_history(page, named[1])
    assert is_in_sight(page, "#history")
    assert is_in_sight(page, "tr[aria-selected=true]", within="#table-frame")
    page.click(f"button:text-is('{rest}')")
    assert page.locator(f"{ROWS}:nth-child(-n + 8) td.bad").count() == 8
    assert is_in_sight(page, ROWS)


def test_the_table_starts_anew_and_a_chosen_history_comes_into_sight(open_report, wide):
    page = open_report(wide)
    for act in (lambda: page.click("th:text-is('max |x|')"), lambda: page.fill("#search", "ker")):
        page.locator(ROWS).last.scroll_into_view_if_needed()
        assert not is_in_sight(page, ROWS, within="#table-frame")
        act()
        assert is_in_sight(page, ROWS, within="#table-frame")
    page.eval_on_selector("#table-frame", "frame => frame.scrollIntoView()")
    assert not is_in_sight(page, "#history")
    choose(page, names(page)[3])
    assert is_in_sight(page, "#history")
    assert is_in_sight(page, "tr[aria-selected=true]")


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

    page.fill("#search", "")
    choose(page, "grad/head/kernel")
    assert column(page, "first inf/NaN")[names(page).index("grad/head/kernel")] == "step 120"
    note = "First inf or NaN: step 120. Before that, only routine inf or NaN, from step 5."
    assert note in page.text_content("#detail-note")
    assert "routine" not in pointed(page, "#curves", BROKEN_AT)
    assert page.text_content("#scale-verdict").startswith(("Not safe", "Unknown"))


def test_back_undoes_each_choice_and_then_leaves(open_report, broken):
    page, seen = open_report(broken), []
    acts = (
        lambda: choose(page, "act/first"),
        lambda: drag(page, "#history", (20, 90)),
        lambda: page.click("#zoom-in"),
        lambda: page.click("th:text-is('max |x|')"),
        lambda: page.locator("#search").press_sequentially("act"),
    )
    for act in acts:
        seen.append(page.inner_text("main"))
        act()
        assert page.inner_text("main") != seen[-1]
    for before in reversed(seen):
        page.go_back()
        wait_for_history(page, "act/hidden" if before is seen[0] else "act/first")
        assert page.inner_text("main") == before
    page.go_back()
    assert page.url == "about:blank"


def test_it_works_by_touch_and_float8s_limits_can_be_read(open_report, tmp_path):
    tensors = {"grad/w": lambda step: noise(64, 2.0 ** (-step), step)}
    write_run(tmp_path, tensors, steps=40, loss=1, compute="float32", target="float8_e5m2")
    page = open_report(tmp_path, width=390, has_touch=True, is_mobile=True)
    labels = [label.bounding_box() for label in page.locator("#history .limit").all()]
    assert len(labels) == 3
    for a, b in itertools.combinations(labels, 2):
        assert any(
            a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at]
            for at, size in (("x", "width"), ("y", "height"))
        )

    for dismiss in (lambda: page.tap("#range"), lambda: page.evaluate("scrollBy(0, 30)")):
        page.touchscreen.tap(*position(page, "#curves", 20))
        assert page.locator("#tooltip:visible").inner_text().startswith("step 20\n")
        dismiss()
        page.locator("#tooltip").wait_for(state="hidden", timeout=5000)
    swipe(page, *(position(page, "#curves", step) for step in (10, 30)))
    np.testing.assert_allclose(ranges(page), [(10, 30)], atol=0.3)
    (x, y), before = position(page, "#curves", 20), page.evaluate("scrollY")
    swipe(page, (x, y), (x + 8, y - 150))
    page.wait_for_function("(before) => scrollY > before", arg=before)
    np.testing.assert_allclose(ranges(page), [(10, 30)], atol=0.3)
    assert page.locator("#tooltip").is_hidden()


def test_it_works_by_keyboard(open_report, broken):
    page, stops = open_report(broken), []
    while "scale" not in stops:
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.closest('[id]').id"))
    assert [stops.count(part) for part in ("tensors", "curves", "layer-map", "history")] == [1] * 4
    assert not {"loss", "gradient-norm", "scale-curve", "troubles"} & set(stops)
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
    page.focus("#layer-map")
    for key, layer in (("Up", "hidden"), ("Up", "first"), ("Down", "hidden"), ("Left", "hidden")):
        page.keyboard.press(f"Arrow{key}")
        assert page.inner_text("#tooltip").splitlines()[1] == f"layer {layer}"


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
