"""Figures, colours and text that every picture shares."""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps, font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.transforms import ScaledTranslation

from probe._core.text import printable

# Okabe and Ito's colours, which stay apart under every common colour blindness.
BLUE, ORANGE, VERMILLION = "#0072B2", "#E69F00", "#D55E00"
INK, GREY = "#1a1a1a", "#8c8c8c"
_LEGEND_INCHES = 0.95
_FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans CJK SC",
    "Noto Sans",
    "WenQuanYi Zen Hei",
    "Droid Sans Fallback",
    "Arial Unicode MS",
)


class Picture(Figure):
    """Shows in a notebook. pyplot does not know of it, so it is shown once and never leaks."""

    def _repr_png_(self) -> bytes:
        data = io.BytesIO()
        self.savefig(data, format="png", dpi=110)
        return data.getvalue()


def axes(given: Axes | None, height: float) -> Axes:
    if given is None:
        given = Picture(figsize=(9, height), layout="constrained").add_subplot()
    elif not isinstance(given, Axes):
        raise TypeError(f"ax must be a matplotlib Axes, not {given!r}")
    given.spines[["top", "right"]].set_visible(False)
    given.tick_params(labelsize=9)
    return given


def figure_of(ax: Axes) -> Figure:
    figure = ax.figure
    return figure if isinstance(figure, Figure) else figure.figure


@functools.cache
def blues() -> ListedColormap:
    return ListedColormap([colormaps["Blues"](0.16 + 0.84 * n / 255) for n in range(256)])


def power(exponent: float, _position: object = None) -> str:
    return f"$2^{{{exponent:.0f}}}$"


def step_axis(ax: Axes) -> None:
    ax.set_xlabel("step", fontsize=9)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))


def set_title(ax: Axes, title: str, pad: float = 8) -> None:
    ax.set_title(legible(title), loc="left", fontsize=11, pad=pad, **as_text())


def legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Under the axes, where it hides no data."""
    if handles:
        rows = math.ceil(_LEGEND_INCHES * len(handles) / max(ax.bbox.width / figure_of(ax).dpi, 1))
        below = ax.transAxes + ScaledTranslation(0, -0.42, figure_of(ax).dpi_scale_trans)
        ax.legend(
            handles,
            labels,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            bbox_transform=below,
            ncols=math.ceil(len(handles) / rows),
            frameon=False,
            fontsize=8,
            columnspacing=1.2,
            handlelength=1.6,
        )


def say(ax: Axes, text: str) -> None:
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", color=GREY)


def as_text() -> dict[str, Any]:
    """Options under which a user's name is drawn as it is, not as TeX."""
    return {"parse_math": False, "usetex": False, "fontfamily": list(_fonts())}


def legible(text: str) -> str:
    """A character that no installed font has is spelt out, instead of drawn as a box."""
    fonts = _fonts().values()
    return "".join(
        c if any(font.get_char_index(ord(c)) for font in fonts) else ascii(c)[1:-1]
        for c in printable(text)
    )


def shortened(name: str, length: int) -> str:
    return name if len(name) <= length else "…" + name[1 - length :]


@functools.cache
def _fonts() -> dict[str, FT2Font]:
    installed = {font.name: font.fname for font in font_manager.fontManager.ttflist}
    families = [family for family in ("DejaVu Sans", *_FALLBACK_FONTS) if family in installed]
    return {family: FT2Font(font_manager.findfont(family)) for family in families}
