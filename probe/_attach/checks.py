"""Harm that no gradient shows: ruined statistics, and an evaluation that gives NaN."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from probe._analysis.names import separator
from probe._attach.session import Session
from probe._core.frameworks import JAX, TENSORFLOW, TORCH
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Cause, Harm, Symptom
from probe._scan import scan

_FIND_IN_EVALUATION = {
    JAX: "evaluate a batch of that data under jax.debug_nans and jax.debug_infs.",
    TORCH: "evaluate a batch of that data with a forward hook that checks each layer's output.",
}


def note_learning_rate(session: Session, run: int) -> None:
    """A loss that leaps has another cause if the rate has not been raised."""
    with session.instrument.warn.on_failure("read the optimizer's settings"):
        if (rate := session.instrument.learning_rate(run)) is not None:
            session.pipeline.note_settings(run, last_learning_rate=rate)


def check_state(session: Session, run: int, model: Any) -> None:
    """A scaler skips a step whose forward pass overflowed, but not the statistics that it moved."""
    pipeline = session.pipeline
    with session.instrument.warn.on_failure("check the model's state"):
        # An inf may be meant, as in a mask. Not in a variance, which would silence its layer.
        ruined = [
            path
            for path, stats in scan(session.instrument.state_of(model)).items()
            if stats.nans or (stats.infs and ("variance" in path or "running_var" in path))
        ]
        if not ruined or has_failed(session, run):
            return
        step = min((suspect.step for suspect in pipeline.runs[run].suspects), default=None)
        why = "The model's state holds inf or NaN, so evaluation and prediction are ruined."
        why += "" if step is None else f" The first sign of it was at step {step:,}."
        cause = Cause(variables=tuple(ruined), layer=ruined[0].rpartition(separator(ruined[0]))[0])
        fix = "go back to an earlier checkpoint."
        if session.instrument.framework == TENSORFLOW:
            fix += " explain=True or Probe.watch catches the batch and the op."
        _save(session, run, diagnosis("error", "non-finite-variable", cause, why, fix, step=step))


def check_model(session: Session, model: Any) -> None:
    for each in list(session.instrument.runs.values()):
        note_learning_rate(session, each)
    if (run := session.instrument.run_of(model.optimizer)) is not None:
        check_state(session, run, model)


def check_evaluation(session: Session, model: Any, logs: Any) -> None:
    run = session.instrument.run_of(model.optimizer)
    with session.instrument.warn.on_failure("check an evaluation"):
        if run is not None and is_nonfinite(logs):
            check_state(session, run, model)
            report_evaluation(session, run)


def is_nonfinite(logs: Any) -> bool:
    """Whether an evaluation's loss is."""
    loss = logs.get("loss") if isinstance(logs, Mapping) else np.ravel(logs)[0]
    return loss is not None and not math.isfinite(np.mean(loss))


def report_evaluation(session: Session, run: int) -> None:
    if not has_failed(session, run):
        symptom = Symptom(Harm.NON_FINITE, "The loss is inf or NaN in evaluation.")
        why = "Training itself shows no harm."
        fix = _FIND_IN_EVALUATION.get(
            session.instrument.framework or "",
            "call probe.explain(model, x, y, training=False) on a batch of that data.",
        )
        step = session.pipeline.runs[run].next_step(0)
        cause = Cause(stage="evaluation")
        finding = diagnosis("error", "non-finite", cause, why, fix, symptom=symptom, step=step)
        _save(session, run, finding)


def has_failed(session: Session, run: int) -> bool:
    """Whether an error already tells of an inf or a NaN, or there is no run to speak of."""
    session.pipeline.review()
    live = session.pipeline.runs.get(run)
    if live is None:
        return True
    return any(
        error.kind == "non-finite-variable"
        or (error.symptom and error.symptom.harm is Harm.NON_FINITE)
        for error in live.errors.values()
    )


def _save(session: Session, run: int, finding: Finding) -> None:
    session.pipeline.save_findings(run, [finding])
