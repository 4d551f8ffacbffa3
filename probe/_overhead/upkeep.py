"""Charging a session's background work to the steps that cause it."""

from __future__ import annotations

import time

from probe._capture.pacer import LONGEST_WAIT
from probe._capture.session import Session


class Upkeep:
    """Drains, writes and reviews as often as the thread would if these steps ran alone.

    Left to the thread, that work would slow whichever contender happened to be running.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._pacer = session, session.recorder.pacer
        self._now = self._served_at = self._pacer.clock()
        self._pacer.clock, self._pacer.is_driven = lambda: self._now, True
        self._serve()
        self._seconds, self._steps = 0.0, 0

    def after_step(self, seconds: float) -> float:
        self._now += seconds
        self._steps += 1
        if self._now - self._served_at >= LONGEST_WAIT or self._pacer.is_behind():
            self._seconds += self._serve()
        return seconds

    def seconds_per_step(self) -> float:
        self._seconds += self._serve()
        return self._seconds / max(self._steps, 1)

    def _serve(self) -> float:
        start, self._served_at = time.perf_counter(), self._now
        self._pacer.drain()
        self._session.after_drain(False)
        return time.perf_counter() - start
