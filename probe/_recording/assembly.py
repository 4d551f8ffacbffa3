"""Cutting the rows drained from a ring into steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probe._core import record
from probe._recording import ring
from probe._recording.sites import Sites
from probe._storage import chunks

_HELD_ROWS = 1 << 14


class Steps(NamedTuple):
    """Step i belongs to `runs[i]`, and its records are `rows[begins[i]:ends[i]]`."""

    rows: np.ndarray
    series: np.ndarray
    begins: np.ndarray
    ends: np.ndarray
    runs: np.ndarray
    table: np.ndarray
    whole: np.ndarray
    """False for a step that may have lost rows."""


class Assembler:
    """Holds one replica's rows until their step ends."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._rows, self._tags = np.zeros((0, record.WIDTH), np.int64), np.zeros(0, np.int64)
        self._whole_again: set[int] | None = None  # the threads with a step since rows were lost

    def feed(self, taken: ring.Rows) -> Iterator[Steps]:
        rows, tags = taken.rows, taken.tags
        if taken.lost_before:
            self._whole_again = set()
        elif len(self._tags):
            rows, tags = np.concatenate([self._rows, rows]), np.concatenate([self._tags, tags])
        meanings, threads = self._sites.tags[tags], self._threads(tags)
        is_kept = ~meanings["may_be_absent"] | (rows[:, record.SIZE] != 0)
        is_end = meanings["ends_run"] != ring.NO_RUN
        is_held = is_kept.copy()
        finished = []
        for thread in np.unique(threads[is_end]).tolist():
            mine = is_kept & (threads == thread)
            stop = np.flatnonzero(mine & is_end)[-1] + 1
            mine[stop:] = False
            is_held &= ~mine
            chosen = slice(stop) if mine[:stop].all() else mine  # a slice spares a copy
            finished.append(self._steps(rows[chosen], meanings[chosen], thread))
        self._hold(rows[is_held], tags[is_held])
        return iter(finished)

    def discard(self, thread: int) -> None:
        """Forget the rows of this thread's unfinished step."""
        others = self._threads(self._tags) != thread
        self._hold(self._rows[others], self._tags[others])

    def _threads(self, tags: np.ndarray) -> np.ndarray:
        lanes, index = np.unique(self._sites.tags["lane"][tags], return_inverse=True)
        return np.array([self._sites.lane_threads[lane] for lane in lanes], np.uint64)[index]

    def _hold(self, rows: np.ndarray, tags: np.ndarray) -> None:
        if len(tags) > _HELD_ROWS:
            order = np.argsort(tags)
            tags, starts = np.unique(tags[order], return_index=True)
            rows = record.merge(rows[order], starts)
        self._rows, self._tags = rows, tags

    def _steps(self, rows: np.ndarray, meanings: np.ndarray, thread: int) -> Steps:
        ends = np.flatnonzero(meanings["ends_run"] != ring.NO_RUN)
        begins = np.append(0, ends[:-1] + 1)
        table = np.zeros(len(ends), chunks.STEP)
        table["step"] = rows[ends, ring.STEP]
        table["loss"] = rows[ends, ring.LOSS].view(np.float64)
        table["loss_scale"] = rows[ends, ring.LOSS_SCALE].view(np.float64)
        is_spoilt = meanings["is_gradient"] & (rows[:, record.NANS] | rows[:, record.INFS] != 0)
        spoilt = np.logical_or.reduceat(is_spoilt, begins) * chunks.NONFINITE_GRADIENT
        table["flags"] = meanings["flags"][ends] | spoilt
        whole = np.ones(len(ends), bool)
        if self._whole_again is not None:
            whole[0] = thread in self._whole_again
            self._whole_again.add(thread)
        series = np.ascontiguousarray(meanings["series"])
        return Steps(rows, series, begins, ends, meanings["ends_run"][ends], table, whole)
