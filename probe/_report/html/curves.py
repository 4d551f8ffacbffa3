"""The page's curves. Each point is a real step, with its exact values."""

from __future__ import annotations

import numpy as np

from probe._analysis.failure import bad_losses
from probe._report.html.landmarks import landmarks, near
from probe._report.html.packing import pack_numbers, rounded_norms
from probe._report.model.report import Report

_WHOLE_STEPS, _STRETCHES, _RADIUS = 10_000, 1500, 200


def curves(report: Report) -> dict[str, object]:
    run = report.run
    values = {
        "step": run.steps,
        "loss": run.loss,
        "hasLoss": run.has_loss,
        "norm": rounded_norms(report.gradient_norm),
        "scale": run.loss_scale,
        "skipped": ~run.applied,
        "nonfinite": run.nonfinite_gradient,
        "routine": report.skips.is_routine,
    }
    kept = _telling_steps(report) if len(run.steps) > _WHOLE_STEPS else slice(None)
    return pack_numbers({field: own[kept] for field, own in values.items()})


def _telling_steps(report: Report) -> np.ndarray:
    """The highest and the lowest of each curve in each stretch, and its first trouble."""
    run, count = report.run, len(report.run.steps)
    length = -(-count // _STRETCHES)
    kept = near(landmarks(report), _RADIUS, count)
    kept[[0, -1]] = True
    levels = (run.loss, report.gradient_norm, run.loss_scale)
    troubles = (~run.applied, run.nonfinite_gradient, bad_losses(run))
    for values in (*levels, *(-level for level in levels), *troubles):
        padded = np.append(
            np.where(np.isfinite(values), values, -np.inf), [-np.inf] * (-count % length)
        )
        kept[padded.reshape(-1, length).argmax(axis=1) + np.arange(0, count, length)] = True
    return kept
