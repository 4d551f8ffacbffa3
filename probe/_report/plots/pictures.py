"""The pictures of a run: choosing their data."""

from __future__ import annotations

import dataclasses
import fnmatch
import numbers

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probe._analysis.findings import problems
from probe._analysis.reading import tracks
from probe._analysis.survey import Survey
from probe._core.formats import TARGETS
from probe._core.roles import is_scaled
from probe._core.text import counted
from probe._findings.finding import Findings
from probe._report.model.layer_map import LayerMap
from probe._report.model.layers import Layers
from probe._report.model.thinning import Columns, Thinned
from probe._report.plots import figures, layers
from probe._report.plots.histogram import draw_histogram
from probe._report.plots.timeline import draw_timeline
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
        columns, when = Columns.even(run, 1), counted(len(run.steps), "step")
    elif isinstance(step, numbers.Integral) and step in run.steps:
        at = int(np.searchsorted(run.steps, step))
        columns, when = Columns.even(run, 1, at, at + 1), f"step {step:,}"
    else:
        known = f"{run.steps[0]:,} to {run.steps[-1]:,}" if len(run.steps) else "none"
        raise ValueError(f"step {step!r} was not recorded; run.steps has {known}")
    is_exact = not selection.is_unscaled or bool((run.loss_scale == 1).all())
    is_exact &= not run.scaled
    data = _pooled(run, selection, columns)
    draw_histogram(ax, data, TARGETS[run.target], f"{selection.title}, {when}", is_exact)
    return figures.figure_of(ax)


def plot_timeline(run: RunData, name: str | None, scaled: bool, ax: Axes | None) -> Figure:
    selection, ax = select(run, name, scaled), figures.axes(ax, 4.2)
    columns = Columns.even(run, COLUMNS)
    data = _pooled(run, selection, columns)
    draw_timeline(ax, data, columns, TARGETS[run.target], selection.title, selection.is_unscaled)
    return figures.figure_of(ax)


def plot_layers(run: RunData, scaled: bool, ax: Axes | None) -> Figure:
    selection, survey = select(run, None, scaled), Survey(run)
    layer_map = LayerMap(Columns.even(run, COLUMNS), Layers(run))
    ax = figures.axes(ax, layers.height(layer_map))
    for name, track in tracks(run, "drawing"):
        survey.add(name, track)
        layer_map.add(name, layer_map.columns.thin(name, track, scaled=scaled))
    title = dataclasses.replace(selection, description="Layers, input first").title
    layers.draw_layers(ax, layer_map, Findings(problems(survey)), title)
    return figures.figure_of(ax)


def _pooled(run: RunData, selection: Selection, columns: Columns) -> Thinned:
    data = columns.empty()
    for name, track in tracks(run, "drawing", selection.tensors):
        data += columns.thin(name, track, scaled=not selection.is_unscaled)
    return data
