"""Explain one step: when the user asks, or when a recorded run does."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from probe._core.progress import Progress
from probe._explain.examination import Examination
from probe._explain.precedence import apply_rules
from probe._explain.replay.replayer import Replayer, Result, Until
from probe._explain.rules.obstacles import check_traced, replay_failure
from probe._explain.trace.step import Step
from probe._findings.finding import Findings
from probe._keras import keras_parts
from probe._storage.run_data import RunData
from probe._tf.plan.planner import plan
from probe._tf.private.functions import python_tokens
from probe._tf.replay.capture import Trace, capture
from probe._tf.replay.kept import Kept
from probe._tf.replay.kernels import true_float32


def explain(
    step: Any, *batch: Any, training: bool | None = None, progress: bool | None = None
) -> Findings:
    """Replay one step, and say where it goes wrong, why, and what to change.

    `step` is a function or a `tf.function`, which is given `batch` and returns the unscaled loss
    if anything; a compiled Keras model, with `batch` as `x, y` and optionally `sample_weight`; or a
    loaded SavedModel. A model that is given only `x`, or `training=False`, is replayed as it runs
    in inference. The replay works on copies: no variable, optimizer or seed changes.

    `progress` shows each stage on stderr. By default that starts once the call is slow.
    """
    if training is not None and not isinstance(training, bool):
        raise TypeError(f"training must be True, False or None, not {training!r}")
    with _explaining(progress) as report:
        report.stage("tracing the step")
        trace = capture(step, batch, training=training)
        check_traced(trace)
        tokens = python_tokens(trace.function.graph)
        trace.kept = Kept({token: [] for token in tokens}, may_call=True)
        is_model = keras_parts.is_keras_model(step) and keras_parts.has_stock_train_step(step)
        can_plan = is_model and training is None and not tokens  # a plan would call them often
        has_plan = functools.partial(_has_plan, step, batch) if can_plan else None
        return _examine(trace, report, has_plan=has_plan)


def explain_recorded(trace: Trace, *, at_step: int, history: RunData) -> Findings:
    """Explain step `at_step` of a run, whose variables hold what they did just before it.

    `history` may go past that step. Nobody asked about this very step, so what is routine in it is
    left out.
    """
    with _explaining(None) as report:
        found = _examine(trace, report, history, at_step)
    return Findings(
        dataclasses.replace(
            finding,
            step=at_step,
            # A step that cannot be replayed says nothing against the run.
            severity="note" if finding.kind == "not-replayed" else finding.severity,
        )
        for finding in found
        if finding.severity != "note"
    )


def run_recorded(trace: Trace, until: Until = "end") -> tuple[Step, Result]:
    """As written, on copies of the variables."""
    step = Step(trace)
    with Progress("probe.explain", False) as report, np.errstate(all="ignore"):
        replayer = Replayer(step, report)
        return step, replayer.run("", step.halves, watch=step.model_outputs, until=until)


@contextlib.contextmanager
def _explaining(show: bool | None) -> Iterator[Progress]:
    # Overflow is the subject here, not an accident.
    with Progress("probe.explain", show) as progress, np.errstate(all="ignore"), true_float32():
        yield progress


def _examine(
    trace: Trace,
    progress: Progress,
    history: RunData | None = None,
    at_step: int = 0,
    has_plan: Callable[[], bool] | None = None,
) -> Findings:
    try:
        exam = Examination(Replayer(Step(trace), progress), history, at_step)
        exam.has_plan = has_plan
        return Findings(apply_rules(exam))
    except Exception as error:
        # The replay leans on TensorFlow's internals, and must not take a training run down.
        return Findings([replay_failure(error)])


def _has_plan(model: Any, batch: Sequence[Any]) -> bool:
    try:
        made = plan(model, *batch, progress=False)
    except ValueError:  # The model runs only in the dtypes that it has now.
        return False
    return made.verified and not made.safe
