"""Telling, from a few measurements of each op's largest result, which will overflow, and when."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from probe._analysis.thresholds import CLIMB_BITS, NEAR_BITS, WATCHED_BITS
from probe._core.formats import TARGETS
from probe._core.text import number
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Cause, Harm, Symptom

_PARTS, _MOST_KEPT = 3, 96
_FLOAT16_MAX = TARGETS["float16"].max


class Peaks:
    """`ops` has each one's place, and the largest value of its format.

    A wider format does not overflow where float16 would. But values that climb that far, as
    attention logits do, go on to make training diverge.
    """

    def __init__(self, ops: Sequence[tuple[Cause, float]]) -> None:
        self._ops = ops
        self._is_wide = np.array([limit > _FLOAT16_MAX for _, limit in ops])
        self._limits = np.log2([min(limit, _FLOAT16_MAX) for _, limit in ops])
        self._steps: list[int] = []
        self._bits: list[np.ndarray] = []

    def add(self, step: int, largest: np.ndarray) -> None:
        if len(self._steps) >= _MOST_KEPT:  # the older half, at half the detail
            del self._steps[1 : _MOST_KEPT // 2 : 2], self._bits[1 : _MOST_KEPT // 2 : 2]
        self._steps.append(step)
        self._bits.append(np.log2(np.maximum(largest.astype(float), 2.0**-24)))

    @property
    def is_rising(self) -> bool:
        """Whether a large result has lately doubled."""
        if not self._bits:
            return False
        now, before = self._bits[-1], np.min(self._bits[-2 * _PARTS :], axis=0)
        return bool(((now - before >= 1) & (self._limits - now <= WATCHED_BITS + NEAR_BITS)).any())

    def warning(self) -> Finding | None:
        length = _PARTS
        while length < 2 * len(self._steps) and len(self._steps) >= _PARTS:
            if found := self._over_the_last(length):
                return found
            length *= 2
        return None

    def _over_the_last(self, count: int) -> Finding | None:
        parts = np.array_split(np.arange(len(self._steps))[-count:], _PARTS)
        bits, steps = np.array(self._bits), np.array(self._steps)
        first, middle, last = (_lower_median(bits[part]) for part in parts)
        then, between, lately = (float(_lower_median(steps[part])) for part in parts)
        early, late = (middle - first) / (between - then), (last - middle) / (lately - between)
        rise, room = last - first, self._limits - bits[-1]
        is_near = room <= NEAR_BITS
        # Healthy growth slows down. One jump is an odd batch, or a new task.
        is_steady = (late >= early / np.where(is_near, 4, 1.5)) & (early >= late / 4)
        is_on_course = ~self._is_wide & (room <= np.minimum(2 * rise, WATCHED_BITS))
        is_leaving = (
            (rise >= CLIMB_BITS) & is_steady & (is_near | is_on_course) & (bits[-1] >= last)
        )
        if not is_leaving.any():
            return None
        waits = np.where(is_leaving, np.maximum(room, 0) / np.where(is_leaving, late, 1), np.inf)
        # What follows an op grows with it, so the first of those that are about as close is named.
        op = int(np.argmax(waits <= 1.1 * waits.min()))
        return self._finding(op, round(then), 2 ** first[op], 2 ** bits[-1, op], round(waits[op]))

    def _finding(self, op: int, then: int, low: float, high: float, wait: int) -> Finding:
        now, (cause, limit) = self._steps[-1], self._ops[op]
        seen = f"An op's result is climbing: at step {now:,} it reaches {number(high)}"
        why = f"{seen}, up from {number(low)} at step {then:,}. "
        fix = "normalise its inputs (in attention, the queries and keys), or add weight decay."
        if self._is_wide[op]:
            why += "Its format has room, but values that grow this far make training diverge."
        else:
            why += (
                f"Its format ends at {number(limit)}, and at this rate it is predicted to get "
                f"there near step {now + wait:,}."
            )
            fix += ' Giving its layer dtype="float32" stops the overflow, but not the growth.'
        symptom = Symptom(Harm.GROWTH, "", then)
        return diagnosis("warning", "near-overflow", cause, why, fix, symptom=symptom, step=now)


def _lower_median(rows: np.ndarray) -> np.ndarray:
    """One of the values themselves, so that a jump is not taken for a slope."""
    return np.sort(rows, axis=0)[(len(rows) - 1) // 2]
