"""The steps around which a thinned run keeps every step."""

from __future__ import annotations

import numpy as np

from probe._report.model.report import Report


def landmarks(report: Report) -> np.ndarray:
    """As indices: each finding's step, and the first at which a tensor was harmed or skipped."""
    run = report.run
    harmed = [row.first_harm_step for row in report.tensors if row.first_harm_step is not None]
    steps = [finding.step for finding in report.findings if finding.step is not None]
    steps += sorted(harmed)[:1] or run.steps[~run.applied][:1].tolist()
    return np.unique(np.searchsorted(run.steps, steps))


def near(marks: np.ndarray, radius: int, steps: int) -> np.ndarray:
    """For each of `steps` indices, whether it is within `radius` of a mark."""
    is_near = np.zeros(steps, bool)
    for mark in marks:
        is_near[max(mark - radius, 0) : mark + radius + 1] = True
    return is_near
