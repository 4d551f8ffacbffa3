"""What to say of an error: the step's own as it was traced, or one of the replay's."""

from __future__ import annotations

import os
import re
import textwrap
import traceback

import tensorflow as tf

from probe._core.warn import logger
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Cause
from probe._tf.replay.capture import Trace
from probe._tf.replay.lines import user_line

_KERAS_PREAMBLE = "Exception encountered when calling"
_LONGEST_CAUSE = 200
_WRONG_ARGUMENTS = re.compile(r"positional arguments?|required keyword-only argument")


def check_traced(trace: Trace) -> None:
    """A step that rejects its batch outright is the caller's mistake, not a finding."""
    has_begun = any(op.type != "Placeholder" for op in trace.notes.origins)
    error = trace.error
    if isinstance(error, TypeError) and not has_begun and _WRONG_ARGUMENTS.search(str(error)):
        raise TypeError(f"The step cannot be called with this batch: {summary(error)}") from error


def replay_failure(error: Exception) -> Finding:
    """The replay itself raised. Unless memory ran out, that is a bug of probe's."""
    if isinstance(error, MemoryError | tf.errors.ResourceExhaustedError):
        message = f"There is not enough memory to replay the step. {summary(error)}"
        return diagnosis("warning", "not-replayed", Cause(), message, "use a smaller batch.")
    if os.environ.get("PROBE_RAISE"):
        raise error
    logger.error("probe failed while it replayed a step", exc_info=error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = Cause(line=f"{frame.name} at {os.path.basename(frame.filename)}:{frame.lineno}")
    message = (
        f"The step was not checked, because of a fault in probe and not in the step. "
        f"{summary(error)} This is TensorFlow {tf.__version__}."
    )
    return diagnosis("warning", "probe-fault", cause, message, "report the logged traceback.")


def summary(error: Exception) -> str:
    # AutoGraph puts the user's traceback before the cause, and Keras the layers around it.
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    text = re.split(r"^\s*\w+(?:Error|Exception): ", text, flags=re.MULTILINE)[-1]
    lines = (line.strip() for line in text.split("\n"))
    cause = next((line for line in lines if line and not line.startswith(_KERAS_PREAMBLE)), "")
    cause = textwrap.shorten(cause, _LONGEST_CAUSE, placeholder=" [...]").removesuffix(".")
    return f"{type(error).__name__}: {cause}."


def raised_at(error: Exception) -> str:
    quoted = re.findall(r'File "(.+?)", line (\d+), in (\S+)', str(error))
    frames = [traceback.FrameSummary(file, int(line), name) for file, line, name in quoted]
    return user_line(frames or traceback.extract_tb(error.__traceback__))
