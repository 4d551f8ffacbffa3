"""Cutting the rows drained from a ring into steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probe._capture import ring
from probe._data import record
from probe._storage import chunks

_HELD_ROWS = 1 << 14


class Steps(NamedTuple):
    """Step i belongs to `channels[i]`, and its records are `rows[begins[i]:ends[i]]`."""

    rows: np.ndarray
    begins: np.ndarray
    ends: np.ndarray
    channels: np.ndarray
    table: np.ndarray
    whole: np.ndarray
    """False for a step that lost rows."""


class Assembler:
    def __init__(self) -> None:
        self._held: list[np.ndarray] = []  # rows of a step that has not ended
        self._torn = False

    def feed(self, rows: np.ndarray, lost_before: bool) -> Iterator[Steps]:
        if lost_before:
            self._held, self._torn = [], True
        ends = np.flatnonzero(rows[:, ring.TAG] < 0)
        if len(ends) and self._held:
            first = np.concatenate([*self._held, rows[: ends[0] + 1]])
            self._held = []
            yield self._steps(first, np.array([len(first) - 1]))
            rows, ends = rows[ends[0] + 1 :], ends[1:] - ends[0] - 1
        if len(ends):
            yield self._steps(rows, ends)
            rows = rows[ends[-1] + 1 :]
        if len(rows):
            self._held.append(rows.copy())
        if sum(map(len, self._held)) > _HELD_ROWS:
            self._held = [_merge_by_tag(np.concatenate(self._held))]

    def _steps(self, rows: np.ndarray, ends: np.ndarray) -> Steps:
        table = np.zeros(len(ends), chunks.STEP)
        table["step"] = rows[ends, ring.STEP]
        table["loss"] = rows[ends, ring.LOSS].view(np.float64)
        table["loss_scale"] = rows[ends, ring.LOSS_SCALE].view(np.float64)
        # A step's weight gradients are its last rows; any before them come from taps.
        spoilt = np.cumsum(np.append(0, (rows[:, record.NANS] | rows[:, record.INFS]) != 0))
        begins = np.append(0, ends[:-1] + 1)
        gradients = np.maximum(ends - rows[ends, ring.GRADIENTS], begins)
        is_spoilt = spoilt[ends] > spoilt[gradients]
        table["flags"] = rows[ends, ring.FLAGS] | is_spoilt * chunks.NONFINITE_GRADIENT
        whole = np.ones(len(ends), bool)
        whole[0], self._torn = not self._torn, False
        return Steps(rows, begins, ends, ~rows[ends, ring.TAG], table, whole)


def _merge_by_tag(rows: np.ndarray) -> np.ndarray:
    rows = rows[np.argsort(rows[:, ring.TAG], kind="stable")]
    _, starts = np.unique(rows[:, ring.TAG], return_index=True)
    sums = np.add.reduceat(rows[:, : record.MIN_KEY], starts)
    return np.hstack([sums, np.maximum.reduceat(rows[:, record.MIN_KEY :], starts)])
