"""Telling gradients that are small because training is done from those that were lost."""

from __future__ import annotations

import numpy as np

from probe._analysis.survey import Survey
from probe._analysis.thresholds import CONVERGED, IMPROVED, OPENING_STEPS, SMALL_LOSS


def typical_loss(survey: Survey, indices: np.ndarray) -> float | None:
    losses = survey.run.loss[indices]
    losses = losses[np.isfinite(losses)]
    return float(np.median(losses)) if len(losses) else None


def opening_loss(survey: Survey) -> float | None:
    return typical_loss(survey, np.flatnonzero(survey.sound)[:OPENING_STEPS])


def is_from_start(survey: Survey, index: int) -> bool:
    """False too in a window of a longer run, or a resumed job, which may have converged before."""
    return survey.step(0) == 0 and not survey.sound[:index].any()


def has_converged(survey: Survey, indices: np.ndarray) -> bool:
    """Whether the loss at these steps is so low that nothing may be left to learn."""
    loss, opening = typical_loss(survey, indices), opening_loss(survey)
    if loss is None or opening is None:
        return False
    is_tiny = abs(loss) < SMALL_LOSS and (survey.step(0) > 0 or abs(opening) > 2 * SMALL_LOSS)
    return is_tiny or abs(loss) < abs(opening) * CONVERGED


def has_improved(survey: Survey, indices: np.ndarray) -> bool:
    loss, opening = typical_loss(survey, indices), opening_loss(survey)
    return loss is not None and opening is not None and loss < opening - abs(opening) * IMPROVED
