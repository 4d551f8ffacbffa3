"""Driving a report's page as a reader would."""

import re

ROWS = "#tensors tbody tr"


def settled(page):
    page.wait_for_selector("body:not([aria-busy])")
    return page


def column(page, title):
    """The table's cells under a heading."""
    at = page.locator("#tensors th").all_text_contents().index(title)
    return page.locator(f"{ROWS} td:nth-child({at + 1})").all_text_contents()


def names(page):
    return column(page, "tensor")


def choose(page, name):
    page.locator(ROWS).nth(names(page).index(name)).click()
    wait_for_history(page, name)


def wait_for_history(page, name):
    page.locator("#detail-name").get_by_text(name, exact=True).wait_for()


def ranges(page):
    return page.eval_on_selector_all(".plot", "plots => plots.map(p => p.layout.xaxis.range)")


def layer_labels(page):
    return page.locator("#layer-map .ytick text").all_text_contents()


def position(page, plot, step, down=0.5):
    page.locator(plot).scroll_into_view_if_needed()
    box, (first, last) = page.locator(plot).bounding_box(), ranges(page)[0]
    area = page.locator(f"{plot} .nsewdrag").first.bounding_box()
    x = area["x"] + area["width"] * (step - first) / (last - first)
    return x, box["y"] + (box["height"] - 24) * down


def pointed(page, plot, step, down=0.5):
    """The tooltip's text, with the pointer at a step."""
    page.mouse.move(*position(page, plot, step, down))
    return page.inner_text("#tooltip")


def figure(text, label):
    return float(re.search(rf"{re.escape(label)} ([-+\d.,e]+)", text)[1].replace(",", ""))
