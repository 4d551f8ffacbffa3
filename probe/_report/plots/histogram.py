"""The exponent histogram, over the target's zones."""

from __future__ import annotations

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from probe._core.formats import Format
from probe._core.record import EXPONENTS
from probe._core.tables import share
from probe._core.zones import Zones
from probe._report.model.thinning import Thinned
from probe._report.plots import figures

_ZONES = (
    ("becomes zero", figures.VERMILLION),
    ("subnormal", figures.ORANGE),
    ("normal", "white"),
    ("overflows", figures.VERMILLION),
)
_MARGIN = 9


def draw_histogram(ax: Axes, data: Thinned, target: Format, title: str, is_exact: bool) -> None:
    """`is_exact` says that the predicted counts in `data` are of the values in its histogram."""
    histogram, size, zones = data.histogram.sum(axis=0), data.size.sum(), Zones.of(target)
    counts = zones.counts(histogram)
    if is_exact:
        under, sub, over = data.underflow.sum(), data.subnormal.sum(), data.overflow.sum()
        counts = np.array([under, sub, histogram.sum() - under - sub - over, over])
    low, high = exponent_range(histogram, zones, _MARGIN)
    edges = np.clip([low, zones.subnormal, zones.normal, zones.overflow, high], low, high)
    for (label, colour), start, stop, count in zip(_ZONES, edges, edges[1:], counts, strict=False):
        if start < stop:
            ax.axvspan(start, stop, color=colour, alpha=0.14, linewidth=0, zorder=0)
            is_narrow = stop - start < (high - low) / 9
            ax.text(
                (start + stop) / 2,
                0.97,
                f"{label}{' ' if is_narrow else chr(10)}{share(count, size)}",
                transform=ax.get_xaxis_transform(),
                rotation=90 * is_narrow,
                ha="center",
                va="top",
                fontsize=9,
            )
    used = histogram > 0
    heights = 100 * histogram[used] / max(size, 1)
    tallest = heights.max(initial=0) or 1
    # A single value, such as one that overflows, still gets a bar that can be seen.
    ax.bar(EXPONENTS[used] + 0.5, np.maximum(heights, tallest / 150), 0.88, color=figures.BLUE)
    if not used.any():
        figures.say(ax, "no finite, non-zero value")
    ax.set(xlim=(low, high), ylim=(0, 1.28 * tallest))
    ax.xaxis.set_major_locator(
        ticker.MultipleLocator(5 if high - low < 64 else 10 if high - low < 110 else 20)
    )
    ax.xaxis.set_major_formatter(figures.power)
    ax.set_ylabel("% of values", fontsize=9)
    ax.set_xlabel(
        f"magnitude; zones predict a cast to {target.name}\nnot drawn: already zero "
        f"{share(data.zeros.sum(), size)}, inf or NaN {share(data.nonfinite.sum(), size)}",
        fontsize=9,
    )
    figures.set_title(ax, title)


def exponent_range(histogram: np.ndarray, zones: Zones, margin: int) -> tuple[int, int]:
    """The data, and the format's limits if they are within the histogram's reach."""
    used = EXPONENTS[histogram > 0].tolist()
    limits = [e for e in (zones.subnormal, zones.overflow) if EXPONENTS[0] < e < EXPONENTS[-1]]
    ends = [
        *(e + d for e in used for d in (-1, 2)),
        *(e + d for e in limits for d in (-margin, margin)),
    ]
    return min(ends, default=-margin), max(ends, default=margin)
