"""Deciding when the rings are drained."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

_SHORTEST_WAIT, LONGEST_WAIT = 0.01, 1.0


@dataclass
class Launch:
    """Something that writes rows each time it is called."""

    rows: int = 0
    calls: int = 0


class Pacer:
    """Drains on a thread of its own, and holds training back only if that thread falls behind.

    It never looks at the device. It adds up the rows that launches are expected to write, and
    learns from each drain what tracing cannot tell, such as how often a loop runs.
    """

    def __init__(self, drain: Callable[[], int]) -> None:
        """`drain` gives the number of rows it read."""
        self.capacity = 0
        self.lock = threading.RLock()
        self.clock: Callable[[], float] = time.monotonic
        self.is_driven = False
        """True while someone else does the thread's work, in order to time it."""
        self._drain = drain
        self._expected = self._expected_at_drain = 0
        self._calls = self._calls_at_drain = 0
        self._latest = Launch()
        self._wait = _SHORTEST_WAIT
        self._wake = threading.Event()
        self._stopping = False
        self._thread: threading.Thread | None = None

    def start(self, after_drain: Callable[[bool], None]) -> None:
        """`after_drain` runs on the thread, and is told whether that drain was the last."""
        self._stopping = False
        self._thread = threading.Thread(
            target=self._run, args=(after_drain,), name="probe-drain", daemon=True
        )
        self._thread.start()

    def announce(self, launch: Launch) -> None:
        """Call just before the launch."""
        # The second call waits for the first, to learn its true size before any row can be lost.
        if launch.calls == 1 or self._unread() + launch.rows > self.capacity // 2:
            self._wait = _SHORTEST_WAIT
            self.drain()
        elif self.is_behind() and not self.is_driven:
            self._wake.set()
        launch.calls += 1
        self._latest = launch
        self._calls += 1
        self._expected += launch.rows

    def is_behind(self) -> bool:
        return self._unread() > self.capacity // 4

    def _unread(self) -> int:
        return self._expected - self._expected_at_drain

    def drain(self) -> None:
        with self.lock:
            expected, calls = self._expected, self._calls
            rows = self._drain()
            per_call = rows // max(self._calls - self._calls_at_drain, 1)
            self._latest.rows = max(self._latest.rows, per_call)
            self._expected_at_drain, self._calls_at_drain = expected, calls
            is_busy = per_call > self.capacity // 16
            self._wait = _SHORTEST_WAIT if is_busy else min(2 * self._wait, LONGEST_WAIT)

    def stop_soon(self) -> None:
        """Takes no lock, so a finalizer may call it."""
        self._stopping = True

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        if self._thread is not None:
            self._thread.join()

    def _run(self, after_drain: Callable[[bool], None]) -> None:
        is_last = False
        while not is_last:
            self._wake.wait(LONGEST_WAIT if self.is_driven else self._wait)
            self._wake.clear()
            is_last = self._stopping
            if is_last or not self.is_driven:
                self.drain()
                after_drain(is_last)
