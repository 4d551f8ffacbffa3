"""Weights, moving statistics and metrics that hold inf or NaN."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from probe._analysis.failure import bad_losses
from probe._core.text import listing
from probe._explain.examination import Examination
from probe._explain.trace.location import first_reader, locate
from probe._findings.finding import Finding, diagnosis, sentences
from probe._findings.parts import Cause, Harm, Symptom

_ONLY_INFERENCE = "Training does not use them, but every evaluation and prediction does."
_RESTORE = "restore those statistics from a checkpoint, or reset them"


def spoiled_variables(exam: Examination) -> Iterator[Finding]:
    spoiled = [variable for variable in exam.stand_ins if variable.owner != "metric"]
    if not spoiled:
        return
    first = min(spoiled, key=lambda variable: (not variable.trainable, not variable.is_statistic))
    reader = first_reader(first)
    cause = locate(exam.step, reader, first) if reader else Cause(variables=(first.name,))
    if first.is_statistic:
        names = tuple(variable.name for variable in spoiled if variable.is_statistic)
        why = sentences(
            f"The moving statistics are ruined: {listing(names)} hold inf or NaN before the step.",
            _ONLY_INFERENCE,
            f"{_ruining_batch(exam)} did it; a loss scaler that skips a step does not undo them.",
        )
        cause, fix = cause._replace(variables=names), f"{_RESTORE}. Then explain that batch."
    else:
        why = (
            f"{len(spoiled)} of the step's variables hold inf or NaN before it starts, so an "
            "earlier step did the damage. The step was replayed with small finite values in their "
            "place."
        )
        fix = "restart from a finite checkpoint, and explain the first step that goes non-finite."
    yield diagnosis(
        "error", "non-finite-variable", cause, why, fix, symptom=Symptom(Harm.NON_FINITE)
    )


def _ruining_batch(exam: Examination) -> str:
    run = exam.history
    earlier = run.steps[bad_losses(run) & (run.steps < exam.at_step)] if run else np.zeros(0)
    if len(earlier) == 1:
        return f"The batch of step {earlier[0]:,}"
    return "An earlier batch" + (
        f", most likely that of step {earlier[0]:,}," if len(earlier) else ""
    )


def stale_metrics(exam: Examination) -> Iterator[Finding]:
    if names := tuple(variable.name for variable in exam.stand_ins if variable.owner == "metric"):
        why = "A metric holds inf or NaN from an earlier batch. This one is not at fault."
        yield diagnosis(
            "note", "stale-metric", Cause(variables=names), why, "call its reset_state()."
        )


def with_ruined_statistics(exam: Examination, finding: Finding) -> Finding:
    """A skipped step spares the weights, but the forward pass has already changed these."""
    if not exam.ruined or not exam.ruined[0].is_statistic or not finding.cause:
        return finding
    names = tuple(variable.name for variable in exam.ruined if variable.is_statistic)
    batch = f"The batch of step {exam.at_step:,}" if exam.history else "This batch"
    remark = (
        f"{batch} ruins the moving statistics, even if its update is skipped. {_ONLY_INFERENCE}"
    )
    then = "; ".join(filter(None, [finding.cause.then, f"ruins {Cause(variables=names)}"]))
    cause = finding.cause._replace(then=then)
    return dataclasses.replace(
        finding,
        where=str(cause),
        cause=cause,
        message=sentences(finding.message, remark),
        fix=f"{finding.fix} Then {_RESTORE}.",
    )
