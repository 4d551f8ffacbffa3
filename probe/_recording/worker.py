"""The drain thread. All that changes while a run is recorded belongs to it, and others only ask.

So there is no lock to hold when a signal handler runs, and Ctrl-C, which only the main thread gets,
can cut short a wait but never a write.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_POLL_SECONDS = 0.05


class Worker:
    """Calls `tick` many times a second until it is stopped or gives False, and then `finish`."""

    def __init__(self, tick: Callable[[], bool], finish: Callable[[], None]) -> None:
        self._requests: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._is_stopping = self._is_done = False
        self._process = os.getpid()
        self._thread = threading.Thread(
            target=self._run, args=(tick, finish), name="probe-drain", daemon=True
        )
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """A forked child has the object, but not the thread."""
        return os.getpid() != self._process

    @property
    def is_running(self) -> bool:
        return not (self._is_stopping or self.is_inherited)

    def post(self, action: Callable[[], object]) -> None:
        """Neither waits nor locks, so a finalizer may call it. `action` must not raise."""
        self._requests.put(action)

    def call(self, action: Callable[[], T]) -> T:
        """Run `action` on the thread; once that has ended, here."""
        replies: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

        def answer() -> None:
            try:
                replies.put((action(), None))
            except Exception as error:
                replies.put((None, error))

        if threading.current_thread() is self._thread:
            return action()
        self.post(answer)
        while not (self._is_done or self.is_inherited) or not replies.empty():
            with contextlib.suppress(queue.Empty):
                result, error = replies.get(timeout=_POLL_SECONDS)
                break
        else:
            return action()
        if error is not None:
            raise error
        return result

    def stop_soon(self) -> None:
        self._is_stopping = True
        self.post(lambda: None)

    def stop(self, patience: float) -> None:
        self.stop_soon()
        deadline = time.monotonic() + patience
        if threading.current_thread() is not self._thread and not self.is_inherited:
            # Not join, whose lock a signal handler could find held by the code that it interrupted.
            while not self._is_done and time.monotonic() < deadline:
                time.sleep(0.001)

    def _run(self, tick: Callable[[], bool], finish: Callable[[], None]) -> None:
        try:
            while not self._is_stopping:
                with contextlib.suppress(queue.Empty):
                    self._requests.get(timeout=_POLL_SECONDS)()
                if not self._is_stopping and not tick():
                    self._is_stopping = True
            finish()
        finally:
            self._is_done = True
