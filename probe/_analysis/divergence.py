"""Telling a run that diverges from one that runs out of range, by what its loss did before."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from probe._analysis.failure import bad_losses
from probe._analysis.thresholds import CLIMB_STEPS
from probe._analysis.trend import find_runaway
from probe._core.text import number
from probe._storage.run_data import RunData

LOWER_THE_RATE = (
    "lower the learning rate, to a tenth at first. Normalising the inputs or clipping gradients "
    "helps too. A wider format would only put the overflow off."
)


class Divergence(NamedTuple):
    start: int
    account: str


def divergence_before(run: RunData, step: int) -> Divergence | None:
    """A runaway loss that had begun by `step`. It is followed until it is no longer finite."""
    index = int(np.searchsorted(run.steps, step))
    ends = np.flatnonzero(bad_losses(run)[index:])
    losses = run.loss[: index + ends[0]] if len(ends) else run.loss
    # Where the loss stays finite, it wanders once it has run away; so stop at its highest.
    stop = (
        index + int(np.nan_to_num(losses[index:], posinf=0).argmax()) + 1
        if len(losses) > index
        else index
    )
    climb = find_runaway(losses[:stop])
    if not climb or climb.start > index or climb.stop < index - CLIMB_STEPS:
        return None
    start = int(run.steps[climb.start])
    return Divergence(
        start,
        f"Training diverges: the loss rose from {number(climb.low)} at step {start:,} to "
        f"{number(climb.high)} at step {run.steps[climb.stop]:,}.",
    )
