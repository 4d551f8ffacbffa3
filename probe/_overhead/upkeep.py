"""Charging a pipeline's background work to the steps that cause it."""

from __future__ import annotations

import time

from probe._core.timing import timed
from probe._recording.pipeline import Pipeline


class Upkeep:
    """Drains, writes and reviews as often as the thread would if these steps ran alone.

    Left to the thread, that work would slow whichever contender happened to be running.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._now = pipeline, time.monotonic()
        self._serve = timed(pipeline.drive(lambda: self._now))
        self._serve()
        self._seconds, self._steps = 0.0, 0

    def after_step(self, seconds: float) -> float:
        self._now += seconds
        self._steps += 1
        if self._pipeline.is_due():
            self._seconds += self._serve()
        return seconds

    def seconds_per_step(self) -> float:
        self._seconds += self._serve()
        return self._seconds / max(self._steps, 1)
