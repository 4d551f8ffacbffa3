"""A whole run, written at once."""

from __future__ import annotations

import contextlib
from pathlib import Path

import numpy as np

from probe._analysis.norms import update_ratios
from probe._core.roles import role_of
from probe._report.model.report import Report, make_report
from probe._report.model.thinning import Columns, Thinned
from probe._report.tensorboard.points import Points, marked_steps, pool, trouble_in
from probe._storage.run_data import RunData
from probe._storage.track import Track

# TensorBoard's loader samples down to 1,000 scalars and 500 histograms a tag.
_RUN_POINTS, _TENSOR_POINTS, _FEWEST_POINTS, _ALL_TENSOR_POINTS = 500, 200, 20, 12_000


class Export:
    """Reads along with `make_report`."""

    def __init__(self, run: RunData, folder: Path) -> None:
        self._run, self._points = run, Points(folder)
        points = _ALL_TENSOR_POINTS // max(len(run.names), 1)
        self._columns = Columns.even(run, min(max(points, _FEWEST_POINTS), _TENSOR_POINTS))
        self._roles: dict[str, Thinned] = {}

    def add(self, name: str, track: Track) -> None:
        thinned = self._columns.thin(name, track)
        steps = marked_steps(self._run, self._columns, trouble_in(track))
        self._points.tensor(name, thinned, steps)
        ratios = self._columns.reduce(np.fmax, update_ratios(self._run, name, track))
        self._points.ratios(name, ratios, steps)
        pool(self._roles, role_of(name).prefix, thinned)

    def finish(self, report: Report) -> None:
        steps = marked_steps(self._run, self._columns, self._run.nonfinite_gradient)
        for role, thinned in self._roles.items():
            self._points.role(role, thinned, steps)
        self._points.steps(self._run, Columns.even(self._run, _RUN_POINTS), report.gradient_norm)
        self._points.findings(self._run, report.findings)

    def close(self) -> None:
        self._points.file.close()


def export(run: RunData, folder: Path) -> None:
    with contextlib.closing(Export(run, folder)) as events:
        events.finish(make_report(run, [events.add]))
