"""Say which part of a step could not be replayed, and why."""

from __future__ import annotations

import re
import traceback

from probe._data.finding import Finding
from probe._explain.capture import Trace
from probe._explain.location import user_line, where
from probe._explain.replay import Missing, Outcome
from probe._explain.step import Step

_WRONG_ARGUMENTS = re.compile(r"positional arguments?|required keyword-only argument")


def check_traced(trace: Trace) -> None:
    """A step that rejects its batch outright is the caller's mistake, not a finding."""
    has_begun = any(op.type != "Placeholder" for op in trace.notes.origins)
    error = trace.error
    if isinstance(error, TypeError) and not has_begun and _WRONG_ARGUMENTS.search(str(error)):
        raise TypeError(f"The step cannot be called with this batch: {_summary(error)}") from error


def find_obstacles(step: Step, reference: Outcome) -> list[Finding]:
    error = step.trace.error
    missing = (value for value in reference.values.values() if isinstance(value, Missing))
    obstacle = next(missing, reference.raised)
    checked = _what_was_checked(step, reference)
    if obstacle:
        message = f"{obstacle.node.type} cannot be replayed: {obstacle.reason}. {checked}"
        fix = "check that the step runs on this batch, and pass the batch in as tensors."
        return [Finding("warning", "not-replayed", where(step, obstacle.node), message, fix)]
    if error:
        return [untraceable(error, checked)]
    if not step.gradients and not step.objectives:
        message = f"The step takes no gradient of any variable. {checked}"
        fix = "pass the whole training step, with its tape and its optimizer."
        return [Finding("note" if step.losses else "warning", "not-replayed", "", message, fix)]
    return []


def untraceable(error: Exception, consequence: str) -> Finding:
    message = f"The step cannot be traced to its end. {_summary(error)} {consequence}"
    fix = (
        "make the step work under tf.function: move .numpy(), float() and other Python on "
        "tensor values out of it, and return the tensors instead."
    )
    return Finding("warning", "not-replayed", _raised_at(error), message, fix)


def _what_was_checked(step: Step, reference: Outcome) -> str:
    parts = {
        "the forward pass": any(reference.get(loss) is not None for loss in step.losses),
        "the gradients": any(reference.get(g.values) is not None for g in step.gradients),
        "the update": any(variable.trainable for variable in reference.state),
    }
    checked = [name for name, is_checked in parts.items() if is_checked]
    return f"Checked: {', '.join(checked)}." if checked else "Nothing could be checked."


def _summary(error: Exception) -> str:
    # AutoGraph puts the user's traceback before the cause.
    text = str(error)
    causes = re.findall(r"^\s*\w+(?:Error|Exception): (.*)", text, re.MULTILINE)
    cause = causes[-1] if causes else text.strip().split("\n")[0]
    return f"{type(error).__name__}: {cause.rstrip('.')}."


def _raised_at(error: Exception) -> str:
    quoted = re.findall(r'File "(.+?)", line (\d+), in (\S+)', str(error))
    frames = [traceback.FrameSummary(file, int(line), name) for file, line, name in quoted]
    return user_line(frames or traceback.extract_tb(error.__traceback__))
