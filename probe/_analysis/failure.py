"""Whether inf or NaN is harming a run, and since when, from its losses and scales alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from probe._analysis.reading import stretches
from probe._storage.run_data import RunData

STUCK_STEPS = 8
BAD_LOSS_STEPS = 5

Reason = Literal["unscaled", "stuck", "loss", "replica"]


@dataclass(frozen=True)
class Failure:
    """`onset` and `telling` index the steps. The second is where the cause shows most plainly."""

    reason: Reason
    onset: int
    telling: int


def bad_losses(run: RunData) -> np.ndarray:
    return run.has_loss & ~np.isfinite(run.loss)


def find_failure(run: RunData) -> Failure | None:
    """The earliest. An overflow that a loss scaler skips and recovers from is none."""
    bad, scale, bad_loss = run.nonfinite_gradient, run.loss_scale, bad_losses(run)
    # A scaler whose scale never shows has had its gradients recorded after unscaling.
    is_scale_hidden = run.optimizer_skips.any() and (scale == 1).all()
    found = [_on_one_replica(run)]
    for start, stop in stretches(bad):
        steps = slice(start, stop)
        unscaled = np.flatnonzero(~(scale[steps] > 1))
        last = scale[steps][-STUCK_STEPS:]
        is_stuck = len(last) == STUCK_STEPS and (last[1:] >= last[:-1]).all()
        if np.count_nonzero(bad_loss[steps]) >= BAD_LOSS_STEPS:
            # Overflows that were skipped before the loss went bad did not cause it.
            first = start + int(np.argmax(bad_loss[steps] | run.applied[steps]))
            found.append(Failure("loss", first, first))
        elif len(unscaled) and not is_scale_hidden:
            found.append(Failure("unscaled", start, start + unscaled[0]))
        elif is_stuck:
            found.append(Failure("stuck", start, start))
        else:
            continue
        break
    return min(filter(None, found), key=lambda failure: failure.onset, default=None)


def sound_steps(run: RunData, failure: Failure | None) -> np.ndarray:
    """Steps with finite gradients, before any failure. What follows one is its doing."""
    sound = ~run.nonfinite_gradient
    if failure:
        sound[failure.onset :] = False
    return sound


def lone_overflows(run: RunData) -> np.ndarray:
    """For each step, the one replica whose gradients alone were non-finite, or -1."""
    marks = run.nonfinite_by_replica
    if len(marks) < 2:
        return np.full(len(run.steps), -1)
    return np.where(marks.sum(axis=0) == 1, np.array(run.replicas)[marks.argmax(axis=0)], -1)


def _on_one_replica(run: RunData) -> Failure | None:
    """The scaler missed an overflow: it kept its scale, and the next step is spoilt everywhere."""
    marks, scale = run.nonfinite_by_replica, run.loss_scale
    partly = marks.any(axis=0) & ~marks.all(axis=0) & run.applied & (scale > 1)
    everywhere = np.asarray(marks.all(axis=0))
    is_next = np.diff(run.steps) == 1
    missed = is_next & (scale[1:] >= scale[:-1]) & run.optimizer_skips[:-1]
    found = np.flatnonzero(partly[:-1] & (missed | (is_next & everywhere[1:])))
    return Failure("replica", found[0], found[0]) if len(found) else None
