"""The places in a program that record, and what the tags of their rows mean."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probe._recording.ring import NO_RUN
from probe._storage.writer import SeriesKey

TAG = np.dtype(
    [
        ("series", np.int64),
        ("lane", np.int32),
        ("ends_run", np.int32),  # NO_RUN for a record
        ("flags", np.uint8),  # of the step that it ends
        ("is_gradient", bool),
        ("may_be_absent", bool),  # then an empty tensor stands for none
        ("follows_end", bool),  # of the step that it belongs to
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

    A lane is a sequence of steps that follow each other: rows go to the next step to end in theirs.
    """

    def __init__(self) -> None:
        self.series: list[SeriesKey] = []
        self.runs: list[RunInfo] = []
        self.tags = np.zeros(0, TAG)
        self.lane_threads: list[int] = [0]
        """Lanes that were last run by one thread count as one."""
        self.has_late_rows = False
        """Whether rows may follow the end of their step, as weights follow their gradients."""
        self._numbers: dict[SeriesKey, int] = {}
        self._used = 0
        self._lock = threading.RLock()

    def new_run(self, info: RunInfo) -> int:
        with self._lock:
            self.runs.append(info)
            return len(self.runs) - 1

    def new_lane(self, thread: int) -> int:
        with self._lock:
            self.lane_threads.append(thread)
            return len(self.lane_threads) - 1

    def number(self, key: SeriesKey) -> int:
        if key not in self._numbers:
            with self._lock:
                self.series.append(key)
                self._numbers.setdefault(key, len(self.series) - 1)
        return self._numbers[key]

    def new_tap(self, series: int, lane: int, run: int) -> Site:
        return self.new_part([series], lane, run, follows_end=False)

    def new_part(self, series: Sequence[int], lane: int, run: int, follows_end: bool) -> Site:
        """For tensors that are not gradients."""
        tags = [(number, lane, NO_RUN, 0, False, False, follows_end) for number in series]
        return Site(self._add(tags), len(tags), run, False, follows_end)

    def new_step_end(
        self, series: Sequence[int], may_be_absent: Sequence[bool], lane: int, run: int, flags: int
    ) -> Site:
        pairs = zip(series, may_be_absent, strict=True)
        records = [(number, lane, NO_RUN, 0, True, optional, False) for number, optional in pairs]
        first_tag = self._add([*records, (0, lane, run, flags, False, False, False)])
        return Site(first_tag, len(records), run, True)

    def _add(self, tags: Sequence[tuple[int, int, int, int, bool, bool, bool]]) -> int:
        with self._lock:
            first, self._used = self._used, self._used + len(tags)
            if self._used > len(self.tags):
                self.tags = np.concatenate([self.tags, np.zeros(2 * self._used, TAG)])
            self.tags[first : first + len(tags)] = tags
            return first
