"""Telling a steady climb toward overflow from noise."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from probe._analysis.thresholds import (
    CLIMB_BITS,
    CLIMB_PARTS,
    CLIMB_STEPS,
    FEWEST_STEPS,
    NEAR_BITS,
    RUNAWAY,
    WATCHED_BITS,
)
from probe._core.formats import Format


@dataclass(frozen=True)
class Climb:
    """From `low` at step index `start` to `high` at `stop`."""

    start: int
    stop: int
    low: float
    high: float

    @property
    def bits(self) -> float:
        return math.log2(self.high) - math.log2(self.low)


def find_climb(indices: np.ndarray, peaks: np.ndarray, limit: Format) -> Climb | None:
    """The largest climb that is still going on, and is near the limit or on course for it."""
    if len(peaks) < CLIMB_STEPS or peaks[-CLIMB_STEPS:].max() < limit.max / 2**WATCHED_BITS:
        return None
    indices, bits = indices[peaks > 0], np.log2(peaks[peaks > 0])
    climbs, length = [], CLIMB_STEPS
    while length < 2 * len(bits) and len(bits) >= CLIMB_STEPS:
        parts = np.array_split(np.arange(len(bits))[-length:], CLIMB_PARTS)
        # The lower median, so that a spike in a part of two steps does not count.
        levels = np.array([np.sort(bits[part])[(len(part) - 1) // 2] for part in parts])
        rise, room = levels[-1] - levels[0], math.log2(limit.max) - levels[-1]
        is_steady = np.diff(levels).min() >= rise / (4 * CLIMB_PARTS)
        is_record = levels[-1] >= np.quantile(bits[: parts[-1][0]], 0.9)
        is_near = room <= max(NEAR_BITS, min(rise, WATCHED_BITS))
        if rise >= CLIMB_BITS and is_steady and is_record and is_near:
            start, stop = (
                int(indices[part[(len(part) - 1) // 2]]) for part in parts[:: CLIMB_PARTS - 1]
            )
            climbs.append(Climb(start, stop, 2 ** float(levels[0]), 2 ** float(levels[-1])))
        length *= 2
    return max(climbs, key=lambda climb: climb.bits, default=None)


def find_runaway(losses: np.ndarray) -> Climb | None:
    """A steady rise of the loss from its lowest to its last value, as when training diverges."""
    known = np.flatnonzero(np.isfinite(losses))
    if len(known) <= FEWEST_STEPS or (losses[known] <= 0).any():
        return None
    bits = np.log2(losses[known])
    first = len(bits) - 1
    # Go back for as long as the loss was lower a little earlier; a skipped step pauses the rise.
    while first and (before := bits[max(first - CLIMB_STEPS, 0) : first]).min() < bits[first] - 1:
        first -= len(before) - int(before.argmin())
    changes = np.diff(bits[first:])
    rise = bits[-1] - max(bits[first], bits[0])
    if rise < math.log2(RUNAWAY) or np.count_nonzero(changes > 1) < FEWEST_STEPS:
        return None
    # One jump is a bad batch, or a new task.
    if (
        changes.sum() - changes.max() < math.log2(RUNAWAY)
        or changes.sum() < np.abs(changes).sum() / 2
    ):
        return None
    start, stop = int(known[first]), int(known[-1])
    return Climb(start, stop, float(losses[start]), float(losses[stop]))
