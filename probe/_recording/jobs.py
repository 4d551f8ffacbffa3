"""Which runs of a log folder belong to one job, and how a job that dies is told of."""

from __future__ import annotations

import os
import re
import secrets
import sys
from pathlib import Path

from probe._findings.errors import NumericsError
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Cause

JOB_VARIABLE = "PROBE_RUN_JOB"
_LONGEST_QUOTE = 300
_newest: dict[Path | None, str] = {}


def new_name() -> str:
    return secrets.token_hex(8)


def begin(logdir: Path | None) -> None:
    """Every run that takes a step from now on belongs to this job, whenever it was opened."""
    _newest[logdir] = os.getenv(JOB_VARIABLE) or new_name()


def current(logdir: Path | None) -> str:
    return _newest.get(logdir, "")


def uncaught() -> BaseException | None:
    """The exception that is ending the process. At a prompt, none does."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def death(error: BaseException | None, step: int, *, is_in_step: bool) -> list[Finding]:
    """`step` is the first that was not finished. `error` is None if it could not be seen."""
    if isinstance(error, NumericsError | SystemExit | GeneratorExit):
        return []
    when = f"{'at' if is_in_step else 'before'} step {step:,}"
    if error is None:
        why = f"The fit ended {when}, in an exception from a callback, the data or an evaluation."
        return [diagnosis("error", "crashed", Cause(), why, "see the traceback.", step=step)]
    if not isinstance(error, Exception):
        why = f"Training was interrupted {when}."
        return [diagnosis("note", "crashed", Cause(), why, "", step=step)]
    why = f"Training died {when}, of {type(error).__name__}{_gist(error)}"
    cause = Cause(stage="the training step" * is_in_step)
    return [diagnosis("error", "crashed", cause, why, "see the traceback.", step=step)]


def _gist(error: Exception) -> str:
    """TensorFlow puts a traceback before what went wrong, and the node's name after it."""
    try:
        text = re.sub(r"\{\{function_node .*?\}\} ", "", str(error)).partition("\nTraceback")[0]
        lines = [line for line in text.splitlines() if line.strip()]
    except Exception:
        lines = []
    own = [line for line in lines if not line[0].isspace()]
    gist = own[-1] if own and lines[0].startswith("Graph execution error") else " ".join(lines)
    return f": {gist[:_LONGEST_QUOTE].rstrip('.')}." if gist else "."
