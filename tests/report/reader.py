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


def pointed(page, plot, step, down=0.5):
    """The tooltip's text, with the pointer at a step."""
    page.mouse.move(*position(page, plot, step, down))
    return page.inner_text("#tooltip")


def figure(text, label):
    return float(re.search(rf"{re.escape(label)} ([-+\d.,e]+)", text)[1].replace(",", ""))
