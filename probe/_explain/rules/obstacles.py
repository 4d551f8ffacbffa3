"""Say which part of a step could not be replayed, and why."""

from __future__ import annotations

import os
import re
import textwrap
import traceback

import tensorflow as tf

from probe._core.warn import logger
from probe._explain.examination import Examination
from probe._explain.replay.replayer import NOT_CALLED_AGAIN, Missing, Result
from probe._explain.trace.location import locate, user_line
from probe._explain.trace.step import Step
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Cause
from probe._tf.replay.capture import Trace

_KERAS_PREAMBLE = "Exception encountered when calling"
_LONGEST_CAUSE = 200
_WRONG_ARGUMENTS = re.compile(r"positional arguments?|required keyword-only argument")


def check_traced(trace: Trace) -> None:
    """A step that rejects its batch outright is the caller's mistake, not a finding."""
    has_begun = any(op.type != "Placeholder" for op in trace.notes.origins)
    error = trace.error
    if isinstance(error, TypeError) and not has_begun and _WRONG_ARGUMENTS.search(str(error)):
        raise TypeError(f"The step cannot be called with this batch: {summary(error)}") from error


def obstacles(exam: Examination) -> list[Finding]:
    step, native = exam.step, exam.as_written
    error = step.trace.error
    missing = (value for value in native.values.values() if isinstance(value, Missing))
    obstacle = next(missing, native.raised)
    checked = _what_was_checked(step, native)
    if obstacle is None and step.trace.kept and step.trace.kept.exchanges:
        unknown = (value for value in exam.reference.values.values() if isinstance(value, Missing))
        if obstacle := next(unknown, None):
            checked = "The step could not be compared with float32."
    if obstacle:
        message = f"{obstacle.node.type} cannot be replayed: {obstacle.reason}. {checked}"
        fix = "check that the step runs on this batch, and pass the batch in as tensors."
        if obstacle.reason == NOT_CALLED_AGAIN:
            fix = "write that function with TensorFlow's ops."
        return [diagnosis("warning", "not-replayed", locate(step, obstacle.node), message, fix)]
    if error:
        return [untraceable(error, checked)]
    if not step.gradients and not step.objectives and not step.trace.is_inference:
        message = f"The step takes no gradient of any variable. {checked}"
        fix = "pass the whole training step, with its tape and its optimizer."
        return [
            diagnosis("note" if step.losses else "warning", "not-replayed", Cause(), message, fix)
        ]
    return []


def untraceable(error: Exception, consequence: str) -> Finding:
    message = f"The step cannot be traced to its end. {summary(error)} {consequence}"
    fix = (
        "make the step run on this batch under tf.function. Move .numpy(), float() and other "
        "Python on tensor values out of it, and return the tensors instead."
    )
    return diagnosis("warning", "not-replayed", Cause(line=_raised_at(error)), message, fix)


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


def _what_was_checked(step: Step, native: Result) -> str:
    parts = {
        "the forward pass": any(native.get(loss) is not None for loss in step.losses),
        "the gradients": any(native.get(g.values) is not None for g in step.gradients),
        "the update": any(variable.trainable for variable in (*native.state, *native.forgotten)),
    }
    checked = [name for name, is_checked in parts.items() if is_checked]
    return f"Checked: {', '.join(checked)}." if checked else "Nothing could be checked."


def summary(error: Exception) -> str:
    # AutoGraph puts the user's traceback before the cause, and Keras the layers around it.
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    text = re.split(r"^\s*\w+(?:Error|Exception): ", text, flags=re.MULTILINE)[-1]
    lines = (line.strip() for line in text.split("\n"))
    cause = next((line for line in lines if line and not line.startswith(_KERAS_PREAMBLE)), "")
    cause = textwrap.shorten(cause, _LONGEST_CAUSE, placeholder=" [...]").removesuffix(".")
    return f"{type(error).__name__}: {cause}."


def _raised_at(error: Exception) -> str:
    quoted = re.findall(r'File "(.+?)", line (\d+), in (\S+)', str(error))
    frames = [traceback.FrameSummary(file, int(line), name) for file, line, name in quoted]
    return user_line(frames or traceback.extract_tb(error.__traceback__))
