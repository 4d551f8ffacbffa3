"""Telling a steady climb toward overflow from noise."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from probe._core.formats import Format

_SHORTEST, _PARTS = 8, 4
_NEAR_BITS, _WATCHED_BITS = 4, 8
_RISE_BITS = 2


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
    if len(peaks) < _SHORTEST or peaks[-_SHORTEST:].max() < limit.max / 2**_WATCHED_BITS:
        return None
    indices, bits = indices[peaks > 0], np.log2(peaks[peaks > 0])
    climbs, length = [], _SHORTEST
    while length < 2 * len(bits) and len(bits) >= _SHORTEST:
        parts = np.array_split(np.arange(len(bits))[-length:], _PARTS)
        # The lower median, so that a spike in a part of two steps does not count.
        levels = np.array([np.sort(bits[part])[(len(part) - 1) // 2] for part in parts])
        rise, room = levels[-1] - levels[0], math.log2(limit.max) - levels[-1]
        is_steady = np.diff(levels).min() >= rise / (4 * _PARTS)
        is_record = levels[-1] >= np.quantile(bits[: parts[-1][0]], 0.9)
        is_near = room <= max(_NEAR_BITS, min(rise, _WATCHED_BITS))
        if rise >= _RISE_BITS and is_steady and is_record and is_near:
            start, stop = (
                int(indices[part[(len(part) - 1) // 2]]) for part in parts[:: _PARTS - 1]
            )
            climbs.append(Climb(start, stop, 2 ** float(levels[0]), 2 ** float(levels[-1])))
        length *= 2
    return max(climbs, key=lambda climb: climb.bits, default=None)
