"""Measuring the ops inside a step's layers now and then, to warn of one that will overflow."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from probe._analysis.forecast import Peaks
from probe._core.warn import WarnOnce
from probe._findings.finding import Finding
from probe._tf.replay.capture import Trace
from probe._tf.replay.headroom import HeadroomMeter
from probe._tf.replay.rebuild import NotRebuildableError

_FIRST_STEP, _FEWEST_STEPS_BETWEEN = 48, 16
_CALM_SHARE, _ALARMED_SHARE = 0.005, 0.015  # of the time; snapshots take another 0.005
_FREE_SECONDS = 0.1  # so that a short run is measured at all


class HeadroomWatch:
    """While all is calm it saves up time, which it spends once an op begins to climb."""

    def __init__(self, warn: WarnOnce) -> None:
        self.has_measured = False
        self._warn = warn
        self._trace: Trace | None = None
        self._measuring: tuple[HeadroomMeter, Peaks] | None = None
        self._is_over = False
        self._steps_to_wait = _FIRST_STEP
        self._began, self._spent = time.monotonic(), 0.0

    def offer(self, trace: Trace) -> None:
        if not (self._trace or self._measuring or self._is_over):
            self._trace = trace

    def is_due(self, steps: int) -> bool:
        self._steps_to_wait -= steps
        if self._steps_to_wait > 0 or self._is_over or not (self._trace or self._measuring):
            return False
        is_alarmed = self._measuring and self._measuring[1].is_rising
        allowed = (time.monotonic() - self._began) * (_ALARMED_SHARE if is_alarmed else _CALM_SHARE)
        return self._spent < allowed + _FREE_SECONDS * (2 if is_alarmed else 1)

    def measure(self, step: int, batch: Mapping[str, Any]) -> Finding | None:
        """Gives a warning once at most. `step` is the next."""
        self._steps_to_wait, self._is_over = _FEWEST_STEPS_BETWEEN, True
        # The all-clear says that ops inside layers were not measured.
        with (
            self._warn.on_failure("measure the ops' headroom"),
            contextlib.suppress(NotRebuildableError),
        ):
            if self._measuring is None:
                assert self._trace
                meter, self._trace = HeadroomMeter(self._trace), None
                if not meter.ops:
                    return None
                self._measuring = meter, Peaks(meter.ops)
                meter(batch)  # its first call compiles it
            (meter, peaks), started = self._measuring, time.monotonic()
            peaks.add(step, meter(batch))
            self.has_measured = True
            found = peaks.warning()
            self._spent += time.monotonic() - started
            self._is_over = found is not None
            return found
        return None
