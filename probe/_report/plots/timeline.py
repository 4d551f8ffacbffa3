"""Exponent against step."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from probe._analysis.reading import usable_scale
from probe._core.formats import Format
from probe._core.record import EXPONENTS
from probe._core.zones import Zones
from probe._report.model.thinning import Columns, Thinned
from probe._report.plots import figures
from probe._report.plots.histogram import exponent_range

_FAINTEST = 1e-4


def draw_timeline(
    ax: Axes, data: Thinned, columns: Columns, target: Format, title: str, is_unscaled: bool
) -> None:
    """Where the scale has been divided out, the limits move with it instead of the values."""
    figures.set_title(ax, title)
    if not len(columns):
        figures.say(ax, "no step was recorded")
        return
    run, edges, zones = columns.run, columns.edges, Zones.of(target)
    bits = np.log2(columns.reduce(np.minimum, usable_scale(run)))
    shift = -bits if is_unscaled else np.zeros_like(bits)
    low, high = exponent_range(data.histogram.sum(axis=0), zones, 3)
    reach = [bits.min() - 1, bits.max() + 1] if bits.any() else []
    if is_unscaled and zones.overflow < EXPONENTS[-1]:
        reach += [zones.subnormal + shift.min() - 2, zones.overflow + shift.max() + 2]
    low, high = int(max(min([low, *reach]), -80)), int(min(max([high, *reach]), 80))
    row = max((high - low) / 22, 1)

    shares = data.histogram / np.maximum(data.size, 1)[:, None]
    colours: dict[str, Any] = {
        "cmap": figures.blues(),
        "norm": LogNorm(_FAINTEST, 1),
        "rasterized": True,
    }
    mesh = ax.pcolormesh(edges, [*EXPONENTS, EXPONENTS[-1] + 1], _shown(shares.T), **colours)
    zeros = _shown((data.zeros / np.maximum(data.size, 1))[None])
    ax.pcolormesh(edges, [low - 1.5 * row, low - 0.5 * row], zeros, **colours)
    bar = ax.figure.colorbar(mesh, ax=ax, pad=0.01, aspect=30, ticks=[1e-4, 1e-3, 1e-2, 0.1, 1])
    bar.set_ticklabels(["≤0.01%", "0.1%", "1%", "10%", "100%"], fontsize=8)
    bar.set_label("share of values", fontsize=9)
    bar.minorticks_off()

    limits = [
        (f"{target.name} overflows", zones.overflow, figures.VERMILLION, "-"),
        ("subnormal", zones.normal, figures.ORANGE, "--"),
        ("becomes zero", zones.subnormal, figures.VERMILLION, ":"),
    ]
    for label, exponent, colour, style in limits:
        levels = np.where(
            (low <= exponent + shift) & (exponent + shift <= high), exponent + shift, np.nan
        )
        if not np.isnan(levels).all():
            ax.stairs(levels, edges, baseline=None, color=colour, ls=style, lw=1.4, label=label)
    if bits.any():
        scale = np.clip(bits, low, high)
        ax.stairs(scale, edges, baseline=None, color=figures.INK, lw=1.2, label="loss scale")

    marks = [
        ("overflow predicted", data.overflow > 0, high + row, "D", figures.ORANGE),
        ("inf or NaN", data.nonfinite > 0, high + row, "^", figures.VERMILLION),
        (
            "skipped step",
            columns.reduce(np.logical_or, ~run.applied),
            high + 2 * row,
            "x",
            figures.INK,
        ),
    ]
    middles = (edges[:-1] + edges[1:]) / 2
    for label, chosen, level, marker, colour in marks:
        if chosen.any():
            levels = np.full(chosen.sum(), level)
            ax.plot(middles[chosen], levels, marker, color=colour, ms=5, label=label, clip_on=False)

    stride = 10 if high - low < 100 else 20

    ticks = [tick for tick in range(low + -low % stride, high + 1, stride) if tick > low + row / 4]
    ax.set_yticks([low - row, *ticks], ["zero", *map(figures.power, ticks)])
    ax.set(xlim=(edges[0], edges[-1]), ylim=(low - 1.5 * row, high + 2.6 * row))
    ax.set_ylabel("magnitude", fontsize=9)
    figures.step_axis(ax)
    figures.legend(ax, *ax.get_legend_handles_labels())


def _shown(shares: np.ndarray) -> np.ndarray:
    """Only an empty cell is blank, so that one value in a million steps still shows."""
    return np.ma.masked_where(shares == 0, np.maximum(shares, _FAINTEST))
