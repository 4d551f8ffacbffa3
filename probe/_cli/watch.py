"""probe report --watch: showing a report again whenever its run has grown."""

from __future__ import annotations

import contextlib
import io
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from probe._core.text import printable
from probe._report.model.report import Report

_POLL_SECONDS = 0.5
# A long run is read whole each time, which must not take a core away from training.
_REST_OVER_WORK = 3


def follow(logdir: Path, make: Callable[[], tuple[list[Report], str]]) -> list[Report]:
    """`make` gives a job's reports and their text. Gives the last, once the job has ended."""
    if logdir.is_dir() and not any(logdir.iterdir()):
        print(f"probe: waiting for a run in {printable(str(logdir))}", file=sys.stderr)
        while not any(_sizes(logdir).values()):
            time.sleep(_POLL_SECONDS)
    with _display() as show:
        while True:
            sizes, started = _sizes(logdir), time.monotonic()
            with contextlib.redirect_stderr(io.StringIO()):  # progress would tear the display
                reports, text = make()
            show(text)
            if not any(report.run.is_unfinished for report in reports):
                return reports
            time.sleep(max(_REST_OVER_WORK * (time.monotonic() - started), _POLL_SECONDS))
            while sizes == _sizes(logdir):
                time.sleep(_POLL_SECONDS)


def _sizes(logdir: Path) -> dict[Path, int]:
    logs = [*logdir.glob("*.probe"), *logdir.glob("*/*.probe")]
    return {log: log.stat().st_size for log in logs}


@contextlib.contextmanager
def _display() -> Iterator[Callable[[str], None]]:
    """A terminal shows the newest text in place. A pipe gets each in turn."""
    console = Console()
    if not console.is_interactive:
        yield lambda text: print(text, flush=True)
        return
    with Live(console=console, auto_refresh=False, redirect_stderr=False) as live:
        yield lambda text: live.update(Text.from_ansi(text), refresh=True)
