"""A run in TensorBoard: live, or exported from disk.

A point stands for a stretch of steps. It holds their sums and maxima, so it shows any overflow.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from probe._core.roles import role_of
from probe._core.stats import History
from probe._findings.finding import Finding, Findings
from probe._report.events import EventFile
from probe._report.report import Report, make_report
from probe._report.thinning import Columns, Thinned
from probe._storage.run_data import RunData

# TensorBoard's loader samples down to 1,000 scalars and 500 histograms a tag.
_RUN_POINTS, _TENSOR_POINTS, _FEWEST_POINTS, _ALL_TENSOR_POINTS = 500, 200, 20, 12_000
_LIVE_POINTS, _LIVE_GROWTH = 4, 1.1


class _Writer:
    def __init__(self, folder: Path) -> None:
        self.file = EventFile(folder)
        self._skipped = self._nonfinite = 0

    def steps(self, run: RunData, columns: Columns) -> None:
        at = marked_steps(run, columns, run.nonfinite_gradient)
        indices = np.searchsorted(run.steps, at)
        skipped = self._skipped + np.cumsum(columns.reduce(np.add, ~run.applied * 1))
        nonfinite = self._nonfinite + np.cumsum(columns.reduce(np.add, run.nonfinite_gradient * 1))
        has_loss = run.has_loss.any()
        for column, index in enumerate(indices):
            scalars = {
                "run/loss_scale": run.loss_scale[index],
                "run/skipped_steps": skipped[column],
                "run/non_finite_steps": nonfinite[column],
                **({"run/loss": run.loss[index]} if has_loss else {}),
            }
            self.file.write(int(at[column]), scalars, {})
            self._skipped, self._nonfinite = skipped[column], nonfinite[column]

    def tensor(self, name: str, thinned: Thinned, steps: Iterable[int]) -> None:
        nonfinite = thinned.nonfinite
        for column, step in enumerate(steps):
            if size := thinned.size[column]:
                scalars = {
                    f"max_abs/{name}": thinned.max_abs[column],
                    f"non_finite/{name}": nonfinite[column],
                    f"predicted_overflow/{name}": thinned.overflow[column],
                    f"predicted_underflow_share/{name}": thinned.underflow[column] / size,
                    f"subnormal_share/{name}": thinned.subnormal[column] / size,
                    f"zero_share/{name}": thinned.zeros[column] / size,
                }
                histograms = {f"exponents/{name}": thinned.histogram[column]}
                self.file.write(int(step), scalars, histograms)

    def findings(self, run: RunData, findings: Findings) -> None:
        self.file.write_text(int(run.steps[-1]) if len(run.steps) else 0, "findings", str(findings))


def marked_steps(run: RunData, columns: Columns, marks: np.ndarray) -> np.ndarray:
    """For each column, its first marked step; failing that, its last step."""
    last = columns.reduce(np.maximum, run.steps)
    first = columns.reduce(np.minimum, np.where(marks, run.steps, np.iinfo(np.int64).max))
    return np.minimum(first, last)


def _trouble(history: History) -> np.ndarray:
    return history.nans + history.infs + history.overflow > 0


class Export:
    """Reads along with `make_report`."""

    def __init__(self, run: RunData, folder: Path) -> None:
        self._run, self._writer = run, _Writer(folder)
        points = _ALL_TENSOR_POINTS // max(len(run.names), 1)
        self._columns = Columns(run, min(max(points, _FEWEST_POINTS), _TENSOR_POINTS))
        self._roles: dict[str, Thinned] = {}

    def add(self, name: str, history: History) -> None:
        thinned = self._columns.thin(name, history)
        self._writer.tensor(
            name, thinned, marked_steps(self._run, self._columns, _trouble(history))
        )
        _pool(self._roles, role_of(name).prefix, thinned)

    def finish(self, report: Report) -> None:
        steps = marked_steps(self._run, self._columns, self._run.nonfinite_gradient)
        for role, thinned in self._roles.items():
            self._writer.tensor(f"all_{role}", thinned, steps)
        self._writer.steps(self._run, Columns(self._run, _RUN_POINTS))
        self._writer.findings(self._run, report.findings)

    def close(self) -> None:
        self._writer.file.close()


def _pool(pools: dict[str, Thinned], key: str, thinned: Thinned) -> None:
    pools[key] = pools[key] + thinned if key in pools else thinned


def export(run: RunData, folder: Path) -> None:
    with contextlib.closing(Export(run, folder)) as events:
        events.finish(make_report(run, [events.add]))


class LiveEvents:
    """Takes overlapping windows of a growing run, and writes each step's share once.

    The whole model gets points at every call. A tensor gets one when trouble starts in it, each
    time the run has grown by a tenth, and on closing.
    """

    def __init__(self, folder: Path) -> None:
        self._writer = _Writer(folder)
        self._last_step: int | None = None
        self._steps = self._steps_at_last_point = 0
        self._unwritten: dict[str, Thinned] = {}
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
            self._writer.steps(run, Columns(run, _LIVE_POINTS, int(first)))
            self._write_tensors(run, int(first))
        current = Findings(findings)
        kinds = {(finding.severity, finding.kind) for finding in current}
        if not kinds <= self._said:
            self._said.update(kinds)
            self._writer.findings(run, current)
        self._writer.file.flush()

    def _write_tensors(self, run: RunData, first: int) -> None:
        column, roles = Columns(run, 1, first), dict[str, Thinned]()
        is_due = self._steps >= _LIVE_GROWTH * self._steps_at_last_point
        for name in run.names:
            history = run[name]
            thinned, trouble = column.thin(name, history), _trouble(history)
            _pool(roles, role_of(name).prefix, thinned)
            _pool(self._unwritten, name, thinned)
            is_troubled = bool(trouble[first:].any())
            if is_due or is_troubled != (name in self._troubled):
                steps = marked_steps(run, column, trouble)
                self._writer.tensor(name, self._unwritten.pop(name), steps)
            (self._troubled.add if is_troubled else self._troubled.discard)(name)
        if is_due:
            self._steps_at_last_point = self._steps
        steps = marked_steps(run, column, run.nonfinite_gradient)
        for role, thinned in roles.items():
            self._writer.tensor(f"all_{role}", thinned, steps)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        with contextlib.closing(self._writer.file):
            for name, thinned in self._unwritten.items():
                self._writer.tensor(name, thinned, [self._last_step or 0])
            if not self._said and self._last_step is not None:
                self._writer.file.write_text(self._last_step, "findings", "No error was seen.")
