"""A run that is being recorded."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from probe._analysis.norms import GradientNorm, update_ratios
from probe._core.roles import role_of
from probe._findings.finding import Finding, Findings
from probe._report.model.thinning import Columns, Thinned
from probe._report.tensorboard.points import Points, marked_steps, pool, trouble_in
from probe._storage.run_data import RunData

_LIVE_POINTS, _LIVE_GROWTH = 4, 1.1


class LiveEvents:
    """Takes overlapping windows of a growing run, and writes each step's share once.

    The whole model gets points at every call. A tensor gets one when trouble starts in it, each
    time the run has grown by a tenth, and on closing.
    """

    def __init__(self, folder: Path) -> None:
        self._points = Points(folder)
        self._last_step: int | None = None
        self._steps = self._steps_at_last_point = 0
        self._unwritten: dict[str, Thinned] = {}
        self._ratios: dict[str, np.ndarray] = {}
        self._troubled: set[str] = set()
        self._said: set[tuple[str, str]] = set()
        self._is_closed = False

    def write(self, run: RunData, findings: Iterable[Finding]) -> None:
        if self._is_closed:
            raise ValueError("these TensorBoard events are closed")
        first = (
            0 if self._last_step is None else np.searchsorted(run.steps, self._last_step, "right")
        )
        if first < len(run.steps):
            self._last_step = int(run.steps[-1])
            self._steps += len(run.steps) - int(first)
            self._write_steps(run, int(first))
        current = Findings(findings)
        kinds = {(finding.severity, finding.kind) for finding in current}
        if not kinds <= self._said:
            self._said.update(kinds)
            self._points.findings(run, current)
        self._points.file.flush()

    def _write_steps(self, run: RunData, first: int) -> None:
        column, roles = Columns.even(run, 1, first), dict[str, Thinned]()
        norm = GradientNorm(run)
        is_due = self._steps >= _LIVE_GROWTH * self._steps_at_last_point
        for name in run.names:
            track = run.track(name)
            thinned, trouble = column.thin(name, track), trouble_in(track)
            pool(roles, role_of(name).prefix, thinned)
            pool(self._unwritten, name, thinned)
            norm.add(name, track)
            ratio = column.reduce(np.fmax, update_ratios(run, name, track))
            self._ratios[name] = np.fmax(self._ratios.get(name, ratio), ratio)
            is_troubled = bool(trouble[first:].any())
            if is_due or is_troubled != (name in self._troubled):
                self._write_tensor(name, marked_steps(run, column, trouble))
            (self._troubled.add if is_troubled else self._troubled.discard)(name)
        self._points.steps(run, Columns.even(run, _LIVE_POINTS, first), norm.values)
        if is_due:
            self._steps_at_last_point = self._steps
        steps = marked_steps(run, column, run.nonfinite_gradient)
        for role, thinned in roles.items():
            self._points.role(role, thinned, steps)

    def _write_tensor(self, name: str, steps: np.ndarray) -> None:
        self._points.tensor(name, self._unwritten.pop(name), steps)
        self._points.ratios(name, self._ratios.pop(name), steps)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        with contextlib.closing(self._points.file):
            for name in list(self._unwritten):
                self._write_tensor(name, np.array([self._last_step]))
            if not self._said and self._last_step is not None:
                self._points.file.write_text(self._last_step, "findings", "No error was seen.")
