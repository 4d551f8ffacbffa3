"""Keeping TensorBoard up to date with a run that is being recorded."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING

from probe._capture.channel import Channel
from probe._capture.monitor import Monitor
from probe._capture.pacer import Pacer

if TYPE_CHECKING:
    from probe._report.tensorboard import LiveEvents

_SECONDS_BETWEEN = 1.0


class Board:
    def __init__(self, folder: Path, channel: Channel, monitor: Monitor) -> None:
        self._folder, self._channel, self._monitor = folder, channel, monitor
        self._events: LiveEvents | None = None
        self._steps, self._updated_at = 0, time.monotonic()

    def update(self, pacer: Pacer, is_last: bool) -> None:
        from probe._report.tensorboard import LiveEvents

        is_due = is_last or time.monotonic() - self._updated_at >= _SECONDS_BETWEEN
        if is_due and self._channel.steps > self._steps:
            with pacer.lock:
                self._channel.flush()
                run = self._channel.recent()
                self._steps, self._updated_at = self._channel.steps, time.monotonic()
            self._events = self._events or LiveEvents(self._folder)
            self._events.write(run, list(self._monitor.errors.values()))
        if is_last and self._events:
            self._events.close()
            self._events = None
