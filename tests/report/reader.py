"""Driving a report's page as a reader would."""

import re

import numpy as np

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


def is_in_sight(page, selector, within=None):
    """Whether the first match is in the window, or in another element, from top to bottom."""
    box = page.locator(selector).first.bounding_box()
    frame = page.locator(within).bounding_box() if within else {"y": 0, **page.viewport_size}
    return -1 <= box["y"] - frame["y"] <= frame["height"] - box["height"] + 1


def ranges(page):
    """The steps that each plot over steps shows, without repeats."""
    found = page.evaluate("""Bokeh.documents.flatMap((own) => own.roots())
        .filter(({ name }) => name != "spectrum")
        .map(({ x_range }) => [x_range.start, x_range.end])""")
    assert len(found) >= 4
    return sorted(set(map(tuple, found)))


def layer_labels(page):
    return page.locator("#layer-labels li").all_text_contents()


def position(page, plot, step, down=0.5):
    page.locator(plot).scroll_into_view_if_needed()
    box, (first, last) = page.locator(plot).bounding_box(), ranges(page)[0]
    left, width = page.evaluate("""() => {
        const { bbox } = [...Bokeh.index].find(({ model }) => model.name == "history").frame;
        return [bbox.left, bbox.width];
    }""")
    x = box["x"] + left + width * (step - first) / (last - first)
    return x, box["y"] + (box["height"] - 28) * down


def y_range(page, plot):
    return page.evaluate(
        """(plot) => {
            const { y_range } = [...Bokeh.index].find(({ model }) => model.name == plot).model;
            return [y_range.start, y_range.end];
        }""",
        plot,
    )


def drag(page, plot, steps):
    start, stop = (position(page, plot, step, 0.2) for step in steps)
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*stop, steps=3)
    page.mouse.up()


def swipe(page, start, stop):
    """With a finger, which Playwright itself can only tap with."""
    session = page.context.new_cdp_session(page)
    points = [[{"x": x, "y": y}] for x, y in np.linspace(start, stop, 4).tolist()]
    for kind, at in zip(("Start", "Move", "Move", "Move", "End"), [*points, []], strict=True):
        session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": at})


def pointed(page, plot, step, down=0.5):
    """The tooltip's text, with the pointer at a step."""
    page.mouse.move(*position(page, plot, step, down))
    return page.inner_text("#tooltip")


def figure(text, label):
    return float(re.search(rf"{re.escape(label)} ([-+\d.,e]+)", text)[1].replace(",", ""))
