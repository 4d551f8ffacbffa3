"""Explain one step: when the user asks, or when a recorded run does."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from probe._core.progress import Progress
from probe._explain.engine.replayer import Replayer, Result, Until
from probe._explain.evidence.examination import Examination
from probe._explain.mend.training import train_on
from probe._explain.program.graph import Value
from probe._explain.program.step import Step
from probe._explain.wording.writer import findings_of
from probe._findings.finding import Findings
from probe._keras import keras_parts
from probe._storage.run_data import RunData
from probe._tf.plan.planner import plan
from probe._tf.private.functions import python_tokens
from probe._tf.replay.capture import Trace, capture
from probe._tf.replay.errors import check_traced, replay_failure
from probe._tf.replay.kept import Kept
from probe._tf.replay.kernels import true_float32
from probe._tf.replay.recorded import arguments_for
from probe._tf.replay.traced import Traced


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
    step = Traced(trace).step
    with _explaining(False) as report:
        replayer = Replayer(step, report)
        return step, replayer.run("", step.halves, watch=step.model_outputs, until=until)


def losses_with(
    trace: Trace, batches: Sequence[Mapping[str, Any]], optimizer: Any, changes: Mapping[str, float]
) -> list[float] | None:
    """Train on, on copies, with an optimizer's settings changed. None if one is not in the step.

    "learning_rate" is changed by a factor, and any other setting to a value.
    """
    step, inner = Traced(trace).step, getattr(optimizer, "inner_optimizer", optimizer)
    name, forced = keras_parts.optimizer_name(inner), dict[Value, Any]()
    for setting in changes.keys() - {"learning_rate"}:
        old, new = getattr(inner, setting, None), changes[setting]
        if not isinstance(old, float):
            return None
        # A decay rate is in the step as it is, and as its distance from 1.
        for before, after in [(old, new), *[(1 - old, 1 - new)] * (old > 0.5)]:
            found = _constants_of(step, name, before)
            forced |= dict.fromkeys(found, step.framework.kernels.tensor(after, "float32"))
        if not forced:
            return None
    given = (arguments_for(trace, batch) for batch in batches)
    inputs = [dict(zip(step.batch, each, strict=True)) for each in given if each is not None]
    with _explaining(False) as report:
        replayer, pace = Replayer(step, report, forced=forced), changes.get("learning_rate", 1)
        return list(train_on(replayer, inputs, pace=pace, optimizer=name)) or None


def _constants_of(step: Step, optimizer: str, number: float) -> Iterator[Value]:
    """A step that ran eagerly has its constants as inputs."""
    used = {v for node in step.nodes if node.origin.optimizer == optimizer for v in node.inputs}
    for value in used:
        if value.is_floating and value.shape == () and value not in step.batch:
            held = value.node.constant() if value.node.constant else step.inputs.get(value)
            if held is not None and np.float32(held) == np.float32(number):
                yield value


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
        replayer = Replayer(Traced(trace).step, progress)
        return Findings(findings_of(Examination(replayer, history, at_step, has_plan)))
    except Exception as error:
        # The replay leans on TensorFlow's internals, and must not take a training run down.
        return Findings([replay_failure(error)])


def _has_plan(model: Any, batch: Sequence[Any]) -> bool:
    try:
        made = plan(model, *batch, progress=False)
    except ValueError:  # The model runs only in the dtypes that it has now.
        return False
    return made.verified and not made.safe
