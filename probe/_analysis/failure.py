"""Whether inf or NaN is harming a run, and since when, from its losses and scales alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from probe._analysis.reading import stretches
from probe._analysis.thresholds import (
    BAD_LOSS_STEPS,
    IMPROVED,
    LASTING_STEPS,
    LOWEST_SOUND_SCALE,
    SCALE_FALL,
    STUCK_STEPS,
)
from probe._storage.run_data import RunData

Reason = Literal["unscaled", "sinking", "stuck", "loss", "replica"]
"""Non-finite gradients met no scale to lower; drove the scale down; did not; came with a run of
non-finite losses; or were missed on one replica."""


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
    if run.scale_is_measured:
        return _stalled(run)
    spans = (_in_stretch(run, start, stop) for start, stop in stretches(run.nonfinite_gradient))
    found = [_on_one_replica(run), next(filter(None, spans), None), _sinking(run)]
    return min(filter(None, found), key=lambda failure: failure.onset, default=None)


def _stalled(run: RunData) -> Failure | None:
    """probe's scaler comes back from any stretch of skips that ends."""
    spans = stretches(run.nonfinite_gradient)
    if not len(spans) or spans[-1, 1] < len(run.steps):
        return None
    start = int(spans[-1, 0])
    is_bad = bad_losses(run)[start:]
    if np.count_nonzero(is_bad) >= BAD_LOSS_STEPS:
        first = start + int(np.argmax(is_bad))
        return Failure("loss", first, first)
    lowest = start + int(np.argmin(run.loss_scale[start:]))
    return Failure("stuck", start, lowest) if len(is_bad) >= STUCK_STEPS else None


def _in_stretch(run: RunData, start: int, stop: int) -> Failure | None:
    """Every step from `start` to `stop` has non-finite gradients."""
    steps = slice(start, stop)
    scale, loss = run.loss_scale[steps], run.has_loss[steps] & ~np.isfinite(run.loss[steps])
    if np.count_nonzero(loss) >= BAD_LOSS_STEPS:
        # Overflows that were skipped before the loss went bad did not cause it.
        first = start + int(np.argmax(loss | run.applied[steps]))
        return Failure("loss", first, first)
    # A hand-written scaler shows itself only by a scale other than 1, or by having lowered it.
    is_scaled = run.optimizer_skips[steps] | ~run.applied[steps] | (scale != 1)
    is_scaled[1:] |= scale[1:] < scale[:-1]
    last = scale[-STUCK_STEPS:]
    is_stuck = len(last) == STUCK_STEPS and (last[1:] >= last[:-1]).all()
    # At a low enough scale gradients are finite because they are zero, and then nothing is learnt.
    is_sunk = not scale[-1] > LOWEST_SOUND_SCALE and not _improves(run.loss[stop:])
    if is_sunk or is_stuck or not is_scaled.all():
        # At a scale of 1 or less, the scale cannot be what makes the gradients overflow.
        telling = start + int(np.argmax(~(scale > 1)))
        reason: Reason = (
            "sinking" if is_sunk else "stuck" if is_stuck and is_scaled.any() else "unscaled"
        )
        return Failure(reason, start, telling)
    return None


def _improves(losses: np.ndarray) -> bool:
    if len(losses) < LASTING_STEPS:
        return False
    early, late = (np.median(part) for part in np.array_split(losses, 2))
    return bool(late < early - abs(early) * IMPROVED)


def _sinking(run: RunData) -> Failure | None:
    """Skips that no scale cures have worn down a scale that once worked."""
    bad, scale = run.nonfinite_gradient, run.loss_scale
    worked = np.maximum.accumulate(np.where(bad, 0, scale))
    sunk = np.flatnonzero(bad & ~(scale > 1) & (worked / SCALE_FALL >= scale) & (worked > 0))
    if not len(sunk):
        return None
    top = np.flatnonzero(~bad[: sunk[0]] & (scale[: sunk[0]] == worked[sunk[0]]))[-1]
    onset = int(top + np.argmax(bad[top:]))
    is_bad = bad_losses(run)
    if is_bad[sunk[0]]:  # skips from before the loss went bad did not cause that
        onset += int(np.argmax(is_bad[onset:]))
    # Where the batches are at fault, the first of them shows it as well as any.
    return Failure("sinking", onset, onset if is_bad[onset] else int(sunk[0]))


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
