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
    """Three for each step: of all its gradients, still scaled, and of `PARTS` and `TOTAL`."""
    whole: np.ndarray
    """False for a step that may have lost rows."""


class Assembler:
    """Holds one replica's rows until their step ends.

    If a step has been asked for before all its late rows came, it is given again with them.
    """

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._rows, self._tags = np.zeros((0, record.WIDTH), np.int64), np.zeros(0, np.int64)
        self._whole_again: set[int] | None = None  # the threads with a step since rows were lost
        self._latest: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        """The rows and tags of the last step that each thread has given."""
        self._restated: set[int] = set()  # the threads whose next step is that one again

    def feed(self, taken: ring.Rows, *, is_settled: bool) -> Iterator[Steps]:
        """`is_settled` if no step is under way, so that none need be held back for late rows."""
        rows, tags = taken.rows, taken.tags
        if taken.lost_before:
            self._whole_again, self._latest, self._restated = set(), {}, set()
        elif len(self._tags):
            rows, tags = np.concatenate([self._rows, rows]), np.concatenate([self._tags, tags])
        if self._sites.has_late_rows:
            rows, tags = self._with_their_steps(rows, tags)
        meanings, threads = self._sites.tags.take(tags), self._threads(tags)
        is_kept = ~meanings["may_be_absent"]
        is_kept[~is_kept] = rows[~is_kept, record.SIZE] != 0
        is_end = meanings["ends_run"] != ring.NO_RUN
        if self._sites.has_late_rows:
            is_end = self._put_ends_last(rows, tags, threads, is_kept, is_settled)
            meanings = self._sites.tags[tags]
        if meanings["is_state"].any():
            is_kept &= ~_superseded(meanings, threads, is_end)
        is_held = is_kept.copy()
        finished = []
        for thread in set(threads[is_end].tolist()):
            mine = is_kept & (threads == thread)
            stop = np.flatnonzero(mine & is_end)[-1] + 1
            mine[stop:] = False
            is_held &= ~mine
            chosen = slice(stop) if mine[:stop].all() else mine  # a slice spares a copy
            steps = self._steps(rows[chosen], meanings[chosen], thread)
            steps.table["flags"][:1] |= chunks.RESTATES * (thread in self._restated)
            self._restated.discard(thread)
            finished.append(steps)
            last = np.flatnonzero(mine)[steps.begins[-1] :]
            if steps.whole[-1]:
                self._latest[thread] = rows[last], tags[last]
        self._hold(rows[is_held], tags[is_held])
        return iter(finished)

    def _with_their_steps(
        self, rows: np.ndarray, tags: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Puts a step that has been given in front of its late rows, and notes the thread."""
        threads, firsts = np.unique(self._threads(tags), return_index=True)
        for thread in threads[self._sites.tags["follows_end"][tags[firsts]]].tolist():
            if thread in self._latest:
                old_rows, old_tags = self._latest.pop(thread)
                order = np.argsort(self._sites.tags["follows_end"][old_tags], kind="stable")
                rows = np.concatenate([old_rows[order], rows])
                tags = np.concatenate([old_tags[order], tags])
                self._restated.add(thread)
        return rows, tags

    def _put_ends_last(
        self,
        rows: np.ndarray,
        tags: np.ndarray,
        threads: np.ndarray,
        is_kept: np.ndarray,
        is_settled: bool,
    ) -> np.ndarray:
        """Moves the end of each step behind its late rows, in place.

        Marks the ends that no more rows can follow.
        """
        meanings, is_end = self._sites.tags[tags], np.zeros(len(tags), bool)
        for thread in np.unique(threads).tolist():
            mine = np.flatnonzero(is_kept & (threads == thread))
            timely = np.flatnonzero(~meanings["follows_end"][mine])
            ends_step = meanings["ends_run"][mine[timely]] != ring.NO_RUN
            # Late rows whose step was lost would spoil the next.
            owner = np.searchsorted(timely, np.arange(len(mine)), "right")
            is_orphan = meanings["follows_end"][mine] & ~np.append(False, ends_step)[owner]
            is_kept[mine[is_orphan]] = False
            ends_step[-1:] &= is_settled or bool(meanings["completes"][mine[-1:]].any())
            lasts = np.append(timely[1:], len(mine))[: len(timely)][ends_step] - 1
            places = np.arange(len(mine), dtype=float)
            places[timely[ends_step]] = lasts + 0.5
            sources = mine[np.argsort(places)]
            moves = sources != mine
            for column in (rows, tags):
                column[mine[moves]] = column[sources[moves]]
            is_end[mine[lasts]] = True
        return is_end

    def discard(self, thread: int) -> None:
        """Forget the rows of this thread's unfinished step."""
        others = self._threads(self._tags) != thread
        self._hold(self._rows[others], self._tags[others])

    def _threads(self, tags: np.ndarray) -> np.ndarray:
        queues = self._sites.tags["queue"][tags]
        first, last = (int(queues.min()), int(queues.max())) if len(queues) else (0, 0)
        return np.array(self._sites.queue_threads[first : last + 1], np.uint64)[queues - first]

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
        table["loss"] = rows[ends, ring.LOSS].view(np.float64) * meanings["loss_share"][ends]
        table["loss_scale"] = rows[ends, ring.LOSS_SCALE].view(np.float64)
        # One pass over the rows, each of whose fields would otherwise miss the cache by itself.
        tails = np.ascontiguousarray(rows[:, record.NANS :])
        tails[~meanings["is_gradient"]] = 0
        is_spoilt = np.logical_or.reduceat(
            tails[:, 0] | tails[:, record.INFS - record.NANS], begins
        )
        table["flags"] = meanings["flags"][ends] | is_spoilt * chunks.NONFINITE_GRADIENT
        norms = np.zeros((len(ends), 3))
        squares = record.squares_in(tails)
        norms[:, 0] = record.norms_of(np.add.reduceat(squares, begins))
        if meanings["is_total"].any():
            squares = record.squares_in(rows)
            for column, kind in enumerate(("is_part", "is_total"), 1):
                wanted = np.where(meanings[kind][:, None], squares, 0)
                norms[:, column] = record.norms_of(np.add.reduceat(wanted, begins))
        whole = np.ones(len(ends), bool)
        if self._whole_again is not None:
            whole[0] = thread in self._whole_again
            self._whole_again.add(thread)
        series = np.ascontiguousarray(meanings["series"])
        return Steps(rows, series, begins, ends, meanings["ends_run"][ends], table, norms, whole)


def _superseded(meanings: np.ndarray, threads: np.ndarray, is_end: np.ndarray) -> np.ndarray:
    """Marks each row of state that its step records again, as after a warm-up update."""
    marks = np.zeros(len(meanings), bool)
    for thread in np.unique(threads).tolist():
        mine = threads == thread
        state = np.flatnonzero(mine & meanings["is_state"])[::-1]
        keys = np.cumsum(is_end & mine)[state] << 32 | meanings["series"][state]
        marks[state] = True
        marks[state[np.unique(keys, return_index=True)[1]]] = False
    return marks
