"""The places in a program that record, and what the tags of their rows mean."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probe._core.roles import PARTS, STATE, TOTAL, Role, role_of
from probe._recording.ring import NO_RUN
from probe._storage.writer import SeriesKey

TAG = np.dtype(
    [
        ("series", np.int64),
        ("queue", np.int32),
        ("ends_run", np.int32),  # NO_RUN for a record
        ("flags", np.uint8),  # of the step that it ends
        ("is_gradient", bool),
        ("is_state", bool),  # a later one in its step takes its place
        ("is_part", bool),  # of the replicas' sum
        ("is_total", bool),
        ("may_be_absent", bool),  # then an empty tensor stands for none
        ("follows_end", bool),  # of the step that it belongs to
        ("completes", bool),  # no row is expected to follow it in that step
        ("loss_share", np.float64),  # of the step that it ends
    ]
)


@dataclass(eq=False)
class Site:
    """A place that calls the op. Its tensors' tags are followed by one for the end of its step."""

    first_tag: int
    tensors: int
    run: int
    ends_step: bool
    follows_end: bool = False


@dataclass
class RunInfo:
    """What the steps know of their run. Only they change it, and only by assigning a field."""

    about: dict[str, Any] = field(default_factory=dict)
    cluster: str | None = None
    """The same text on all the workers that share the run."""
    without_gradient: frozenset[int] = frozenset()


class Sites:
    """Steps add to it from any thread, and the drain thread reads it. Nothing is taken out.

    A step queue holds steps that follow each other: rows go to the next step to end in theirs.
    """

    def __init__(self) -> None:
        self.series: list[SeriesKey] = []
        self.runs: list[RunInfo] = []
        self.tags = np.zeros(0, TAG)
        self.queue_threads: list[int] = [0]
        """Queues that were last run by one thread count as one."""
        self.has_late_rows = False
        """Whether rows may follow the end of their step, as weights follow their gradients."""
        self._numbers: dict[SeriesKey, int] = {}
        self._used = 0
        self._lock = threading.RLock()

    def new_run(self, info: RunInfo) -> int:
        with self._lock:
            self.runs.append(info)
            return len(self.runs) - 1

    def new_queue(self, thread: int) -> int:
        with self._lock:
            self.queue_threads.append(thread)
            return len(self.queue_threads) - 1

    def number(self, key: SeriesKey) -> int:
        if key not in self._numbers:
            with self._lock:
                self.series.append(key)
                self._numbers.setdefault(key, len(self.series) - 1)
        return self._numbers[key]

    def new_tap(self, series: int, queue: int, run: int) -> Site:
        return self.new_part([series], queue, run, follows_end=False)

    def new_part(
        self, series: Sequence[int], queue: int, run: int, follows_end: bool, is_last: bool = True
    ) -> Site:
        """For tensors that are not gradients. `is_last` unless its step will get more."""
        tags = self._records(series, queue)
        tags["follows_end"], tags["completes"][-1:] = follows_end, follows_end and is_last
        self.has_late_rows |= follows_end
        return Site(self._add(tags), len(tags), run, False, follows_end)

    def new_step_end(
        self,
        series: Sequence[int],
        may_be_absent: Sequence[bool],
        queue: int,
        run: int,
        flags: int,
        loss_share: float = 1.0,
    ) -> Site:
        """A run's loss is the sum of its replicas', each multiplied by its `loss_share`."""
        records, end = self._records(series, queue), np.zeros(1, TAG)
        records["may_be_absent"] = may_be_absent
        end["queue"], end["ends_run"], end["flags"], end["loss_share"] = (
            queue,
            run,
            flags,
            loss_share,
        )
        return Site(self._add(np.concatenate([records, end])), len(records), run, True)

    def _records(self, series: Sequence[int], queue: int) -> np.ndarray:
        tags, names = np.zeros(len(series), TAG), [str(self.series[n][0]) for n in series]
        tags["series"], tags["queue"], tags["ends_run"] = series, queue, NO_RUN
        tags["is_gradient"] = [role_of(name) is Role.GRADIENT for name in names]
        tags["is_state"] = [role_of(name) in STATE for name in names]
        tags["is_part"], tags["is_total"] = ([n == each for n in names] for each in (PARTS, TOTAL))
        return tags

    def _add(self, tags: np.ndarray) -> int:
        with self._lock:
            first, self._used = self._used, self._used + len(tags)
            if self._used > len(self.tags):
                self.tags = np.concatenate([self.tags, np.zeros(2 * self._used, TAG)])
            self.tags[first : first + len(tags)] = tags
            return first
