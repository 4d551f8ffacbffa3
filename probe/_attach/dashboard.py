"""Keeping TensorBoard up to date with the runs that are being recorded."""

from __future__ import annotations

import time
from pathlib import Path

from probe._recording.live_run import LiveRun
from probe._report.tensorboard.live import LiveEvents

_SECONDS_BETWEEN = 1.0


class Dashboard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._events: dict[int, LiveEvents] = {}
        self._steps_shown: dict[int, int] = {}
        self._updated_at = time.monotonic()

    def update(self, runs: dict[int, LiveRun], is_last: bool) -> None:
        if not is_last and time.monotonic() - self._updated_at < _SECONDS_BETWEEN:
            return
        self._updated_at = time.monotonic()
        for index, run in enumerate(runs.values()):
            if run.steps > self._steps_shown.get(index, 0):
                self._steps_shown[index] = run.steps
                if index not in self._events:
                    self._events[index] = LiveEvents(self._folder / f"probe-{index}")
                self._events[index].write(run.recent(), run.errors.values())
        while is_last and self._events:
            self._events.popitem()[1].close()
