"""What `probe run` does inside the script's process, and in each child of it."""

from __future__ import annotations

import atexit
import contextlib
import json
import multiprocessing.util
import os
import sys
from pathlib import Path
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING

from probe._core.frameworks import TORCH, refuse_unless_tensorflow
from probe._core.text import counted
from probe._core.warn import WarnOnce
from probe._findings.errors import NumericsError
from probe._keras import keras_parts
from probe._recording.jobs import uncaught
from probe._recording.options import check_options
from probe._report.text.report import summary
from probe._run import data_of
from probe._storage.folder import run_number, runs_in
from probe._storage.reader import read_streams

if TYPE_CHECKING:
    from probe._attach.script import ScriptWatch

_NOTHING = (
    "nothing was recorded in this process: no Keras or PyTorch optimizer applied gradients. A "
    "child process is recorded if it keeps the environment, and prints a summary of its own."
)


class Attachment:
    def __init__(self, settings: str, *, is_child: bool) -> None:
        """`settings` is the JSON that `probe run` made."""
        fields = json.loads(settings)
        self._options = check_options(**fields["options"])
        self._explains, self._first_run = fields["explain"], fields["first_run"]
        self._watches: dict[str, ScriptWatch] = {}
        self._warn = WarnOnce()
        self._is_child, self._process, self._has_finished = is_child, os.getpid(), False

    def watch(self, package: ModuleType) -> None:
        with self._warn.on_failure(f"attach to {package.__name__}"):
            framework = TORCH if package.__name__ == TORCH else keras_parts.backend(package)
            if framework not in self._watches:
                self._watches[framework] = self._start(framework)
            self._watches[framework].watch(package)

    def _start(self, framework: str) -> ScriptWatch:
        try:
            refuse_unless_tensorflow("--explain", framework if self._explains else None)
        except RuntimeError as refusal:
            self._has_finished = True
            sys.exit(f"probe run: {refusal}")
        from probe._attach.script import ScriptWatch
        from probe._recording.pipeline import close_all

        # It would run before those of the script's exit handlers that are already registered.
        atexit.unregister(close_all)
        if multiprocessing.parent_process():  # whose children may end without any exit handler
            multiprocessing.util.Finalize(None, self.finish, exitpriority=-sys.maxsize)
        if self._options.stop_on_error:
            _tell_of_a_stop_briefly()
        return ScriptWatch(framework, self._options, self._explains)

    def finish(self) -> None:
        if self._has_finished or os.getpid() != self._process:
            return
        self._has_finished = True
        with self._warn.on_failure("print the summary"):
            runs = [run for watch in self._watches.values() for run in watch.finish(uncaught())]
            is_first_rank = os.environ.get("RANK", "0") == "0"  # torchrun's share one run
            parts = [summary(*map(data_of, runs))] if runs and is_first_rank else []
            if not self._is_child:
                parts += _pointer(self._options.logdir, self._first_run, len(runs))
            if parts or not self._is_child:
                origin = f"in child process {self._process}, " * self._is_child
                _say(origin + ("\n\n".join(parts) or _NOTHING))
        if self._watches:
            from probe._recording.pipeline import close_all

            close_all()


def _pointer(logdir: Path | None, first_run: int, own_runs: int) -> list[str]:
    """Where the runs are, and what other processes have added to them."""
    new = [run for run in runs_in(logdir) if run_number(run) >= first_run] if logdir else []
    lines = []
    if len(new) > own_runs:
        lines.append(
            f"Child processes, or other jobs, recorded {counted(len(new) - own_runs, 'run')}."
        )
        if cut_short := sum(any(s.is_unfinished for s in read_streams(run)) for run in new):
            lines[0] += f" {cut_short:,} had not finished, and may lack their last steps."
    return lines + [f"For more: probe report {logdir}"] * bool(new)


def _tell_of_a_stop_briefly() -> None:
    earlier_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if isinstance(error, NumericsError):
            _say("training was stopped by --stop-on-error")
        else:
            earlier_hook(kind, error, frames)

    sys.excepthook = hook


def _say(text: str) -> None:
    """The script may have closed or replaced either stream."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        if sys.__stderr__:
            print(f"\nprobe: {text}", file=sys.__stderr__, flush=True)
