"""The pictures of a run: choosing their data."""

from __future__ import annotations

import dataclasses
import fnmatch
import numbers

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probe._analysis.findings import conclude
from probe._analysis.reading import histories
from probe._analysis.survey import Survey
from probe._core.formats import TARGETS
from probe._core.roles import is_scaled
from probe._core.text import counted
from probe._findings.finding import Findings
from probe._report import figures, layers_picture
from probe._report.histogram_picture import draw_histogram
from probe._report.layer_map import LayerMap
from probe._report.thinning import Columns, Thinned
from probe._report.timeline_picture import draw_timeline
from probe._storage.run_data import RunData

# Each is wider than a pixel at the default size.
COLUMNS = 320


@dataclasses.dataclass(frozen=True)
class Selection:
    tensors: list[str]
    description: str
    is_unscaled: bool

    @property
    def title(self) -> str:
        if not any(map(is_scaled, self.tensors)):
            return self.description
        return f"{self.description}, {'unscaled' if self.is_unscaled else 'as scaled'}"


def select(run: RunData, name: str | None, scaled: bool) -> Selection:
    if not isinstance(scaled, bool | np.bool_):
        raise TypeError(f"scaled must be True or False, not {scaled!r}")
    if name is None:
        gradients = list(filter(is_scaled, run.names))
        tensors, description = (
            gradients or run.names,
            f"All {'gradients' if gradients else 'tensors'}",
        )
    elif not isinstance(name, str):
        raise TypeError(f"name must be one of run.names, or a glob, not {name!r}")
    else:
        tensors = [name] if name in run else fnmatch.filter(run.names, name)
        if not tensors:
            run[name]  # raises, with the nearest names
        description = figures.shortened(name, 50)
    return Selection(tensors, description, not scaled and any(map(is_scaled, tensors)))


def plot_histogram(
    run: RunData, name: str | None, step: int | None, scaled: bool, ax: Axes | None
) -> Figure:
    selection, ax = select(run, name, scaled), figures.axes(ax, 3.6)
    if step is None:
        return histogram(run, _pooled(run, selection, Columns(run, 1)), selection, ax)
    if not isinstance(step, numbers.Integral) or step not in run.steps:
        known = f"{run.steps[0]:,} to {run.steps[-1]:,}" if len(run.steps) else "none"
        raise ValueError(f"step {step!r} was not recorded; run.steps has {known}")
    at = int(np.searchsorted(run.steps, step))
    data = _pooled(run, selection, Columns(run, 1, at, at + 1))
    return histogram(run, data, selection, ax, f"step {step:,}")


def plot_timeline(run: RunData, name: str | None, scaled: bool, ax: Axes | None) -> Figure:
    selection, columns, ax = select(run, name, scaled), Columns(run, COLUMNS), figures.axes(ax, 4.2)
    return timeline(columns, _pooled(run, selection, columns), selection, ax)


def plot_layers(run: RunData, scaled: bool, ax: Axes | None) -> Figure:
    selection, survey = select(run, None, scaled), Survey(run)
    layer_map = LayerMap(Columns(run, COLUMNS))
    ax = figures.axes(ax, layers_picture.height(layer_map))
    for name, history in histories(run, "drawing"):
        survey.add(name, history)
        layer_map.add(name, layer_map.columns.thin(name, history, scaled=scaled))
    return layers(layer_map, conclude(survey), selection, ax)


def histogram(
    run: RunData, data: Thinned, selection: Selection, ax: Axes, when: str = ""
) -> Figure:
    title = f"{selection.title}, {when or counted(len(run.steps), 'step')}"
    is_exact = not selection.is_unscaled or bool((run.loss_scale == 1).all())
    draw_histogram(ax, data, TARGETS[run.target], title, is_exact)
    return figures.figure_of(ax)


def timeline(columns: Columns, data: Thinned, selection: Selection, ax: Axes) -> Figure:
    target = TARGETS[columns.run.target]
    draw_timeline(ax, data, columns, target, selection.title, selection.is_unscaled)
    return figures.figure_of(ax)


def layers(layer_map: LayerMap, findings: Findings, selection: Selection, ax: Axes) -> Figure:
    title = dataclasses.replace(selection, description="Layers, input first").title
    layers_picture.draw_layers(ax, layer_map, findings, title)
    return figures.figure_of(ax)


def _pooled(run: RunData, selection: Selection, columns: Columns) -> Thinned:
    data = columns.empty()
    for name, history in histories(run, "drawing", selection.tensors):
        data += columns.thin(name, history, scaled=not selection.is_unscaled)
    return data
