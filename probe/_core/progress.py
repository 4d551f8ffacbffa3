"""Saying on stderr what a slow call is doing."""

from __future__ import annotations

import threading
import time

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

QUIET_SECONDS = 2.0
_LOG_SECONDS = 10.0


class Progress:
    """Shows always, never, or (`show` is None) once the call is slow. Use it in a `with`.

    A terminal gets one line that goes away. A log gets a line for each stage.
    """

    def __init__(self, title: str, show: bool | None = None) -> None:
        if show is not None and not isinstance(show, bool):
            raise TypeError(f"progress must be True, False or None, not {show!r}")
        self._title, self._delay = title, {True: 0.0, False: None, None: QUIET_SECONDS}[show]
        self._started, self._logged_at = time.monotonic(), 0.0
        self._stage = self._detail = self._logged = ""
        self._console: Console | None = None
        self._live: Live | None = None
        self._spinner = Spinner("line")
        # A timer, since one stage can take long without a chance to speak.
        self._timer = threading.Timer(self._delay or 0, self._appear)
        self._timer.daemon = True
        self._lock = threading.RLock()

    def __enter__(self) -> Progress:
        if self._delay == 0:
            self._appear()
        elif self._delay:
            self._timer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        if self._live:
            self._live.stop()
        self._console = self._live = None

    def stage(self, stage: str, detail: str = "") -> None:
        with self._lock:
            self._stage, self._detail = stage, detail
            self._show()

    def _appear(self) -> None:
        with self._lock:
            console = self._console = Console(stderr=True, force_jupyter=False)
            if console.is_interactive:
                self._live = Live(
                    self._spinner,
                    console=console,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
            self._show()

    def _show(self) -> None:
        if not (self._console and self._stage):
            return
        elapsed = time.monotonic() - self._started
        line = Text(f"{self._title} [{elapsed:5.1f} s] {self._stage} {self._detail}".rstrip())
        if self._live:
            self._spinner.update(text=line)
        elif self._stage != self._logged or elapsed - self._logged_at >= _LOG_SECONDS:
            self._logged, self._logged_at = self._stage, elapsed
            self._console.print(line, soft_wrap=True)
