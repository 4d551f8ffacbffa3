"""A loss scale that is too high, that cannot go low enough, or that has collapsed."""

from __future__ import annotations

from collections.abc import Iterator

from probe._analysis.dialects import MEASURE_THE_SCALE
from probe._analysis.thresholds import SCALE_FALL
from probe._core.text import number
from probe._explain.examination import Examination
from probe._explain.replay import measures
from probe._explain.rules.remedies import UNTRIED, Fix, tried_fix
from probe._explain.rules.trials import Tried
from probe._explain.search.nearness import shortfall
from probe._explain.search.scales import Scale, rescaled
from probe._explain.trace.location import source_line
from probe._explain.trace.step import Objective, Step
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Cause, Harm, Remedy, Symptom
from probe._keras.keras_parts import optimizer_name


def place(step: Step, objective: Objective | None = None) -> Cause:
    objective = objective or next(iter(step.objectives), None)
    line = source_line(objective.target.node.op) if objective else ""
    gradients = [g.values for g in step.applied if g.values]
    if objective and not objective.factors and gradients:
        line = source_line(gradients[0].node.op) or line
    return Cause(stage="the training step", line=line)


def scale_too_high(exam: Examination) -> Iterator[Finding]:
    safe = exam.settled.safe
    if not safe:
        return
    largest, cause = max(exam.scales, key=lambda scale: scale.value), place(exam.step)
    now = min((now for _, now in exam.fallen_scales), default=largest.value)
    why = f"Gradients overflow at loss scale {number(now)}, and not at {number(safe)}."
    kind = "loss-scale-too-high"
    if exam.is_scale_measured:
        if largest.variable and largest.value == float(largest.variable.start):
            why += " This step is skipped, and the scaler comes down by itself."
            yield diagnosis("note", "routine-overflow", cause, why, "")
        return
    if safe < 1 and _has_floor(exam, largest):
        kind = "loss-scale-floor"
        why = (
            f"Gradients overflow even at loss scale 1, and not at {number(safe)}. The scale cannot "
            "go below 1, so every such step is skipped."
        )
    elif now <= safe:
        return
    elif any(v.trainable for v in measures.newly_non_finite(exam.restarted, exam.as_written)):
        why += " Nothing skips the step, so the inf reaches the variables."
    elif largest.is_fixed:
        why += " The scale is fixed, so it will not come down."
    else:
        why += " This step is skipped, which is routine for a dynamic loss scale."
        yield diagnosis("note", "routine-overflow", cause, why, "")
        return
    fix, symptom = (
        _lower_scale(exam, safe, now, kind == "loss-scale-floor"),
        Symptom(Harm.NON_FINITE),
    )
    yield diagnosis(
        "error",
        kind,
        cause,
        why,
        fix.text,
        symptom=symptom,
        remedy=fix.remedy,
        verified=fix.verified,
    )


def _lower_scale(exam: Examination, safe: float, now: float, has_floor: bool) -> Fix:
    """The search for a `safe` one takes long strides, and may have passed those that work."""
    lack = shortfall(exam.replayer, exam.native, exam.reference)
    while lack and 2 * safe < now:
        replayer = rescaled(exam.restarted, exam.scales, 2 * safe)
        native = replayer.run("trying another loss scale", exam.step.halves, until="gradients")
        if measures.is_spoiled(exam.step, native):
            break
        exact = replayer.run("replaying it in float32", until="gradients")
        safe, lack = 2 * safe, shortfall(replayer, native, exact)
    if lack:
        return Fix(
            f"use mixed_bfloat16, or bring the terms of the loss closer in size {UNTRIED}. The "
            f"largest scale that fits, {number(safe)}, was tried, and is not enough: {lack}."
        )
    tried = Tried(Remedy(loss_scale=safe), "")
    if has_floor:
        other = f"divide the loss by {1 / safe:,.0f} or more: take a mean in place of a sum"
        more = f", as probe.LossScaleOptimizer does, or {other}"
        return tried_fix("let the scale fall below 1", tried, more)
    more = ", or a dynamic one (probe.LossScaleOptimizer)"
    return tried_fix(f"use a scale of {number(safe)}", tried, more)


def _has_floor(exam: Examination, scale: Scale) -> bool:
    """Whether a step that overflows at a scale of 1 leaves the scale there."""
    if exam.fallen_scales or scale.variable is None:
        return False
    result = rescaled(exam.restarted, exam.scales, 1.0).run(
        "trying a scale of 1", exam.step.halves, keep_state=False
    )
    # A step that does not write the scale has left that to something outside it.
    return scale.variable in result.state and float(result.state[scale.variable]) >= 1


def collapsed_scale(exam: Examination) -> Iterator[Finding]:
    safe = exam.settled.safe
    for scaler, now in exam.fallen_scales:
        if not safe or now * SCALE_FALL <= min(safe, 1):
            why = (
                f"The loss scale has fallen from {scaler.initial:,.0f} to {now:.2g}: step after "
                "step was skipped for non-finite gradients. The step was replayed from the "
                "starting scale."
            )
            fix = "remove what makes the gradients non-finite, then restart with a new optimizer."
            fix += f" {MEASURE_THE_SCALE}"
            yield diagnosis(
                "error",
                "loss-scale-collapsed",
                Cause(optimizer=optimizer_name(scaler.optimizer.inner_optimizer)),
                why,
                fix,
            )
