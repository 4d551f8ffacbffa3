"""Say what a slow call is doing."""

from __future__ import annotations

import sys
import time

QUIET_SECONDS = 3.0


class Progress:
    """Prints each stage to stderr: always, never, or (`show` is None) once the call is slow."""

    def __init__(self, show: bool | None) -> None:
        if show is not None and not isinstance(show, bool):
            raise TypeError(f"progress must be True, False or None, not {show!r}")
        self._started = time.monotonic()
        self._delay = {True: 0.0, False: float("inf"), None: QUIET_SECONDS}[show]
        self._unsaid = ""

    def begin(self, stage: str) -> None:
        self._unsaid = stage
        self.tick()

    def tick(self) -> None:
        if self._unsaid and (elapsed := time.monotonic() - self._started) >= self._delay:
            print(f"probe.explain [{elapsed:5.1f} s] {self._unsaid}", file=sys.stderr, flush=True)
            self._unsaid = ""
