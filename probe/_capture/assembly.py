"""Cutting the rows drained from a ring into steps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from probe._capture import ring
from probe._core import record
from probe._storage import chunks

_HELD_ROWS = 1 << 14


class Steps(NamedTuple):
    """Step i belongs to `channels[i]`, and its records are `rows[begins[i]:ends[i]]`."""

    rows: np.ndarray
    tags: np.ndarray
    begins: np.ndarray
    ends: np.ndarray
    channels: np.ndarray
    table: np.ndarray
    whole: np.ndarray
    """False for a step that lost rows."""


class Assembler:
    def __init__(self) -> None:
        self._held: list[tuple[np.ndarray, np.ndarray]] = []  # of a step that has not ended
        self._torn = False

    def feed(self, part: ring.Slice) -> Steps | None:
        """A slice either ends where a step does, or has no step's end in it."""
        if part.lost_before:
            self._held, self._torn = [], True
        if len(part.tags):
            self._held.append((part.rows, part.tags))
            if part.tags[-1] < 0:
                return self._steps(*self._take())
        if sum(len(tags) for _, tags in self._held) > _HELD_ROWS:
            self._held = [_merge_by_tag(*self._take())]
        return None

    def _take(self) -> tuple[np.ndarray, np.ndarray]:
        held, self._held = self._held, []
        rows, tags = zip(*held, strict=True)
        return held[0] if len(held) == 1 else (np.concatenate(rows), np.concatenate(tags))

    def _steps(self, rows: np.ndarray, tags: np.ndarray) -> Steps:
        ends = np.flatnonzero(tags < 0)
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
        return Steps(rows, tags, begins, ends, ~tags[ends], table, whole)


def _merge_by_tag(rows: np.ndarray, tags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(tags)
    rows, (distinct, starts) = rows[order], np.unique(tags[order], return_index=True)
    return record.merge(rows, starts), distinct
