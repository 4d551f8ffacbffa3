"""Where the loss leaps, and what Adam remembered of the gradients just then."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from probe._analysis import names
from probe._analysis.thresholds import (
    FEWEST_STEPS,
    LASTING_STEPS,
    LEAP_ONSET,
    LEAP_STEPS,
    OPENING_STEPS,
    RECENT_STEPS,
    STALE,
)
from probe._core.roles import Role, role_of
from probe._core.stats import Measures
from probe._storage.run_data import RunData

_MOST_LEAPS = 16


class Leap(NamedTuple):
    """At step index `at`. It had been at most `ceiling`, and typically `level`."""

    at: int
    level: float
    ceiling: float
    peak: float
    is_lasting: bool
    """More than one batch's loss is out of line."""
    is_opening: bool
    """It comes of the training's first few updates."""


def is_whole(run: RunData) -> bool:
    """Whether it begins where its recording did, unlike a window of it."""
    return len(run.steps) > 0 and run.steps[0] in (0, run.first_step)


def find_leaps(run: RunData, end: int | None) -> list[Leap]:
    """Those before step index `end`, in order, without any that are small beside the first loss."""
    known = np.flatnonzero(np.isfinite(run.loss[:end]) & run.has_loss[:end])
    losses, updates = run.loss[known], np.cumsum(run.applied)[known] - run.applied[known]
    if len(known) < 2:
        return []
    padded = np.append(np.full(LASTING_STEPS, -np.inf), losses[:-1])
    ceilings = np.lib.stride_tricks.sliding_window_view(padded, LASTING_STEPS).max(axis=1)
    is_opening = (updates <= LEAP_STEPS) & is_whole(run)
    can_tell = (is_opening | (np.arange(len(known)) >= LEAP_STEPS)) & (updates > 0) & (ceilings > 0)
    leaps, free = list[Leap](), 0
    for at in np.flatnonzero(can_tell & (losses / LEAP_ONSET > ceilings)).tolist():
        before, after = losses[max(at - LASTING_STEPS, 0) : at], losses[at : at + LEAP_STEPS]
        if at >= free and before.min() >= 0 and after.max() > np.median(losses[:OPENING_STEPS]) / 4:
            is_lasting = np.count_nonzero(after / LEAP_ONSET > ceilings[at]) >= FEWEST_STEPS
            sizes = float(np.median(before)), float(ceilings[at]), float(after.max())
            leaps.append(Leap(int(known[at]), *sizes, bool(is_lasting), bool(is_opening[at])))
            free = at + 1 + int(after.argmax())
            if len(leaps) == _MOST_LEAPS:
                break
    return leaps


class Staleness(NamedTuple):
    """From step index `at`, the gradient `name` stays `ratio` times what Adam remembers."""

    at: int
    ratio: float
    name: str


class Moments:
    """Adam's second moment, worked out for each whole tensor from its norms, one at a time."""

    def __init__(
        self, run: RunData, scale: np.ndarray, sound: np.ndarray, leaps: list[Leap]
    ) -> None:
        self._run, self._scale, self._sound, self._leaps = run, scale, sound, leaps
        self.opening: dict[str, float] = {}
        self.recent: dict[str, float] = {}
        """The typical root mean square of each gradient's non-zero values."""
        self.stale: dict[Leap, Staleness] = {}

    def add(self, name: str, history: Measures) -> None:
        if role_of(name) is not Role.GRADIENT or names.is_bias(name) or not self._run.optimizer:
            return
        steps = np.flatnonzero(self._sound & (history.norm > 0))
        if len(steps) < LASTING_STEPS:
            return
        norms = history.norm[steps] / self._scale[steps]
        sizes = norms / np.sqrt((history.size - history.zeros)[steps])
        self.opening[name] = float(np.median(sizes[:LASTING_STEPS]))
        self.recent[name] = float(np.median(sizes[-min(len(steps) // 2, RECENT_STEPS) :]))
        if 0 < (decay := self._run.optimizer.get("beta_2", 0)) < 1:
            for leap in self._leaps:
                found = self._stale_before(leap, name, steps, norms, decay)
                known = self.stale.get(leap)
                if found and (not known or (found.at, -found.ratio) < (known.at, -known.ratio)):
                    self.stale[leap] = found

    def _stale_before(
        self, leap: Leap, name: str, steps: np.ndarray, norms: np.ndarray, decay: float
    ) -> Staleness | None:
        first, last = np.searchsorted(steps, [leap.at - LEAP_STEPS, leap.at + 1])
        if first < LASTING_STEPS:
            return None
        weights = decay ** (self._run.steps[steps[first - 1]] - self._run.steps[steps[:first]])
        with np.errstate(over="ignore"):
            remembered = np.sqrt(weights @ np.square(norms[:first]) / weights.sum())
        for at in range(first, min(last, len(norms) - FEWEST_STEPS + 1)):
            if (least := norms[at : at + FEWEST_STEPS].min()) > STALE * remembered > 0:
                return Staleness(int(steps[at]), float(least / remembered), name)
        return None
