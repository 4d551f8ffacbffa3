"""Layer against step."""

from __future__ import annotations

import math

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from probe._findings.finding import Findings
from probe._report.model import layer_map
from probe._report.model.layer_map import LayerMap
from probe._report.plots import figures

_LABELS, _FEW_CELLS = 40, 400


def height(layers: LayerMap) -> float:
    return max(1.6 + 0.17 * min(len(layers.layers), _LABELS), 2.8)


def draw_layers(ax: Axes, layers: LayerMap, findings: Findings, title: str) -> None:
    figures.set_title(ax, title)
    if not layers.largest.size:
        figures.say(ax, "nothing was recorded")
        return
    edges, rows, states = layers.columns.edges, np.arange(len(layers.layers) + 1), layers.states
    exponents = np.ma.log2(layers.largest)
    low, high = (exponents.min(), exponents.max()) if exponents.count() else (0, 0)
    low = max(low, high - 48)
    if exponents.count():
        norm = Normalize(math.floor(low) - 1, math.ceil(high) + 1)
        mesh = ax.pcolormesh(
            edges, rows, exponents, cmap=figures.blues(), rasterized=True, norm=norm
        )
        bar = ax.figure.colorbar(
            mesh, ax=ax, pad=0.01, aspect=8 * height(layers), format=figures.power
        )
        bar.locator = ticker.MaxNLocator(6, integer=True)
        bar.ax.tick_params(labelsize=8)
        bar.set_label("largest gradient", fontsize=9)
    palette = ListedColormap([colour for _, colour in layer_map.STATES.values()])
    trouble = np.ma.masked_equal(states, layer_map.FINE)
    ax.pcolormesh(edges, rows, trouble, cmap=palette, vmin=0.5, vmax=4.5, rasterized=True)

    handles: list[Patch | Line2D] = []
    for state, (label, colour) in layer_map.STATES.items():
        at_rows, at_columns = np.nonzero(states == state)
        if len(at_rows):
            handles.append(Patch(color=colour, label=label))
        # A cell can be smaller than a pixel.
        if state != layer_map.ZERO and len(edges) > 100 and 0 < len(at_rows) <= _FEW_CELLS:
            middles = (edges[at_columns] + edges[at_columns + 1]) / 2
            ax.plot(middles, at_rows + 0.5, "s", color=colour, ms=4, clip_on=False)
    onsets = [f.step for f in findings if f.severity == "error" and f.step is not None]
    if onsets and min(onsets) >= edges[0]:
        label = f"first error, step {min(onsets):,}"
        handles += ax.plot(
            [min(onsets)],
            [1.02],
            "v",
            color=figures.INK,
            transform=ax.get_xaxis_transform(),
            clip_on=False,
            label=label,
        )

    labelled = _labelled(states)
    labels = [figures.legible(figures.shortened(layers.layers[row], 30)) for row in labelled]
    labels = [figures.shortened(label, 40) for label in labels]
    ax.set_yticks(np.add(labelled, 0.5), labels, fontsize=8, **figures.as_text())
    ax.set(xlim=(edges[0], edges[-1]), ylim=(rows[-1], 0))
    figures.step_axis(ax)
    figures.legend(ax, handles, [str(handle.get_label()) for handle in handles])


def _labelled(states: np.ndarray) -> list[int]:
    """Rows evenly apart, among them the one where trouble first shows."""
    stride = -(-len(states) // _LABELS)
    troubled = np.flatnonzero((states > layer_map.ZERO).any(axis=0))
    anchor = int(np.argmax(states[:, troubled[0]])) if len(troubled) else 0
    return list(range(anchor % stride, len(states), stride))
