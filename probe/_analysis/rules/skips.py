"""Findings about a loss scaler that copes, but works harder than it should."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probe._analysis.failure import bad_losses, lone_overflows
from probe._analysis.origin import nonfinite_origin
from probe._analysis.survey import Survey
from probe._analysis.thresholds import HARMFUL_SKIPS, MANY_SKIPS, SCALE_FALL, WASTEFUL_SKIPS
from probe._core.text import counted, number
from probe._findings.finding import Finding, diagnosis, sentences
from probe._findings.parts import Cause, Harm, Symptom


def skips(survey: Survey) -> Iterator[Finding]:
    bad = survey.run.nonfinite_gradient
    if survey.failure or not bad.any() or bad_losses(survey.run)[bad].all():
        return
    if finding := _frequent(survey) or _falling(survey) or _one_replica(survey):
        yield finding


def _where(survey: Survey, index: int) -> Cause:
    origin = nonfinite_origin(survey, index)
    return origin.cause if origin else Cause(stage="the loss scaler")


def _falling(survey: Survey) -> Finding | None:
    bad, scale = survey.run.nonfinite_gradient, survey.scale
    # A scaler may start far too high, so a fall counts from a scale that has worked, if any has.
    worked = scale if bad.all() else np.where(bad, 0, scale)
    top = int(np.argmax(worked))
    if survey.run.scale_is_measured:
        return None
    if worked[top] < SCALE_FALL * scale[-1] or scale[-1] > SCALE_FALL:
        return None
    first = top + int(np.argmax(bad[top:]))
    message = (
        f"The loss scale is collapsing: it fell from {number(scale[first])} at step "
        f"{survey.step(first):,} to {number(scale[-1])}, as gradients kept going non-finite."
    )
    fix = "lower the learning rate if the gradients are growing."
    fix = sentences(fix, survey.say.find_nan, survey.say.better_scaler)
    where = _where(survey, int(np.flatnonzero(bad)[-1]))
    symptom = Symptom(Harm.NON_FINITE, message, survey.step(first))
    return diagnosis(
        "warning", "loss-scale-falling", where, "", fix, symptom=symptom, step=symptom.earliest
    )


def _frequent(survey: Survey) -> Finding | None:
    bad, scale = survey.run.nonfinite_gradient, survey.scale
    settled = int(np.argmin(bad))
    skipped = settled + np.flatnonzero(bad[settled:])
    share = len(skipped) / (len(bad) - settled)
    # The skips that bring a scale down for good are how a scaler finds its level.
    spent = 0 if survey.run.scale_is_measured else max(np.log2(scale[settled] / scale[-1]), 0)
    if bad.all() or len(skipped) - spent < MANY_SKIPS or share < WASTEFUL_SKIPS:
        return None
    message = (
        f"Gradients were non-finite in {len(skipped):,} of {counted(len(bad) - settled, 'step')} "
        f"({share:.0%}), from step {survey.step(skipped[0]):,}, and those steps are lost."
    )
    fix = sentences(
        f"let the scale grow less often ({survey.say.growth_option}), or lower it if it is fixed.",
        survey.say.better_scaler,
    )
    if survey.run.scale_is_measured:
        fix = "look for outlier batches, NaN in the inputs or an infinite derivative."
        fix = sentences(fix, survey.say.find_nan)
    is_harmful = share >= HARMFUL_SKIPS and len(skipped) - spent >= 4 * MANY_SKIPS
    step = survey.step(skipped[0])
    return diagnosis(
        "error" if is_harmful else "warning",
        "skipped-steps",
        _where(survey, skipped[0]),
        "A settled loss scaler skips one in 2,000.",
        fix,
        symptom=Symptom(Harm.NON_FINITE, message, step, survey.step(skipped[-1])),
        step=step,
    )


def _one_replica(survey: Survey) -> Finding | None:
    bad = np.flatnonzero(survey.run.nonfinite_gradient)
    lone = lone_overflows(survey.run)[bad]
    if len(bad) < MANY_SKIPS or lone[0] < 0 or (lone != lone[0]).any():
        return None
    message = f"All {len(bad):,} overflows were on replica {lone[0]} only."
    fix = "check that replica's share of the data, and its device."
    where = _where(survey, bad[0])._replace(replicas=(int(lone[0]),))
    return diagnosis("warning", "replica-overflow", where, message, fix, step=survey.step(bad[0]))
