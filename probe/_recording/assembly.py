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
    norms: np.ndarray
    """Of all of each step's gradients, still scaled."""
    whole: np.ndarray
    """False for a step that may have lost rows."""


class Assembler:
    """Holds one replica's rows until their step ends."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._rows, self._tags = np.zeros((0, record.WIDTH), np.int64), np.zeros(0, np.int64)
        self._whole_again: set[int] | None = None  # the threads with a step since rows were lost

    def feed(self, taken: ring.Rows, *, is_settled: bool) -> Iterator[Steps]:
        """`is_settled` if no step is under way, so that no late row is still to come."""
        rows, tags = taken.rows, taken.tags
        if taken.lost_before:
            self._whole_again = set()
        elif len(self._tags):
            rows, tags = np.concatenate([self._rows, rows]), np.concatenate([self._tags, tags])
        meanings, threads = self._sites.tags.take(tags), self._threads(tags)
        is_kept = ~meanings["may_be_absent"]
        is_kept[~is_kept] = rows[~is_kept, record.SIZE] != 0
        is_end = meanings["ends_run"] != ring.NO_RUN
        if self._sites.has_late_rows:
            is_end = self._put_ends_last(rows, tags, threads, is_kept, is_settled)
            meanings = self._sites.tags[tags]
        is_held = is_kept.copy()
        finished = []
        for thread in set(threads[is_end].tolist()):
            mine = is_kept & (threads == thread)
            stop = np.flatnonzero(mine & is_end)[-1] + 1
            mine[stop:] = False
            is_held &= ~mine
            chosen = slice(stop) if mine[:stop].all() else mine  # a slice spares a copy
            finished.append(self._steps(rows[chosen], meanings[chosen], thread))
        self._hold(rows[is_held], tags[is_held])
        return iter(finished)

    def _put_ends_last(
        self,
        rows: np.ndarray,
        tags: np.ndarray,
        threads: np.ndarray,
        is_kept: np.ndarray,
        is_settled: bool,
    ) -> np.ndarray:
        """Swaps the end of each step with the last of its late rows, in place.

        Marks the ends that no more rows can follow.
        """
        meanings, is_end = self._sites.tags[tags], np.zeros(len(tags), bool)
        for thread in np.unique(threads).tolist():
            mine = np.flatnonzero(is_kept & (threads == thread))
            timely = np.flatnonzero(~meanings["follows_end"][mine])
            ends_step = meanings["ends_run"][mine[timely]] != ring.NO_RUN
            # Late rows whose step was taken without them would spoil the next.
            owner = np.searchsorted(timely, np.arange(len(mine)), "right")
            is_orphan = meanings["follows_end"][mine] & ~np.append(False, ends_step)[owner]
            is_kept[mine[is_orphan]] = False
            ends_step[-1:] &= is_settled
            ends = mine[timely[ends_step]]
            lasts = mine[np.append(timely[1:], len(mine))[: len(timely)][ends_step] - 1]
            for column in (rows, tags):
                column[ends], column[lasts] = column[lasts], column[ends]
            is_end[lasts] = True
        return is_end

    def discard(self, thread: int) -> None:
        """Forget the rows of this thread's unfinished step."""
        others = self._threads(self._tags) != thread
        self._hold(self._rows[others], self._tags[others])

    def _threads(self, tags: np.ndarray) -> np.ndarray:
        lanes = self._sites.tags["lane"][tags]
        first, last = (int(lanes.min()), int(lanes.max())) if len(lanes) else (0, 0)
        return np.array(self._sites.lane_threads[first : last + 1], np.uint64)[lanes - first]

    def _hold(self, rows: np.ndarray, tags: np.ndarray) -> None:
        if len(tags) > _HELD_ROWS and (self._sites.tags["ends_run"][tags] == ring.NO_RUN).all():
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
        # One pass over the rows, each of whose fields would otherwise miss the cache by itself.
        tails = np.ascontiguousarray(rows[:, record.NANS :])
        tails[~meanings["is_gradient"]] = 0
        is_spoilt = np.logical_or.reduceat(
            tails[:, 0] | tails[:, record.INFS - record.NANS], begins
        )
        table["flags"] = meanings["flags"][ends] | is_spoilt * chunks.NONFINITE_GRADIENT
        squares = tails[:, record.SQUARES - record.WIDTH :].view(np.float64)
        norms = record.norms_of(np.add.reduceat(squares, begins))
        whole = np.ones(len(ends), bool)
        if self._whole_again is not None:
            whole[0] = thread in self._whole_again
            self._whole_again.add(thread)
        series = np.ascontiguousarray(meanings["series"])
        return Steps(rows, series, begins, ends, meanings["ends_run"][ends], table, norms, whole)
