"""Looking over a run while it is recorded."""

from __future__ import annotations

import threading
import time

from probe._analysis.findings import find
from probe._capture.channel import Channel
from probe._capture.pacer import Pacer
from probe._core.warn import logger
from probe._findings.finding import Finding

# A review waits for this many times as long as the last one took.
_CALM_PAUSE, _ALARMED_PAUSE = 1000, 20


class Monitor:
    """Logs each kind of error in a run once."""

    def __init__(self, channel: Channel, pacer: Pacer) -> None:
        self.errors: dict[str, Finding] = {}
        self._channel, self._pacer = channel, pacer
        self._lock = threading.Lock()
        self._steps = self._nonfinite_steps = 0
        self._reviewed_at, self._cost = pacer.clock(), 0.002

    def is_due(self) -> bool:
        is_alarmed = self._channel.nonfinite_steps > self._nonfinite_steps
        pause = self._cost * (_ALARMED_PAUSE if is_alarmed else _CALM_PAUSE)
        return self._pacer.clock() - self._reviewed_at >= max(pause, 0.5)

    def review(self) -> None:
        with self._lock:
            with self._pacer.lock:
                channel = self._channel
                if channel.steps == self._steps:
                    return
                self._steps, self._nonfinite_steps = channel.steps, channel.nonfinite_steps
                channel.flush()
                run = channel.recent()
            started = time.thread_time()
            for finding in find(run):
                if finding.severity == "error" and finding.kind not in self.errors:
                    self.errors[finding.kind] = finding
                    logger.error("probe%s:\n%s", f" ({run.label})" if run.label else "", finding)
            self._reviewed_at, self._cost = self._pacer.clock(), time.thread_time() - started
