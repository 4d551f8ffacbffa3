"""A loss scale that is too high, that cannot go low enough, or that has collapsed."""

from __future__ import annotations

from collections.abc import Iterator

from probe._analysis.dialects import MEASURE_THE_SCALE
from probe._analysis.thresholds import SCALE_FALL
from probe._explain.engine import measures
from probe._explain.engine.scales import Scale, attempt, collapsed
from probe._explain.evidence.examination import Examination, Replays
from probe._explain.mend.judging import shortfall
from probe._explain.mend.remedies import Fix
from probe._explain.program.step import Objective, Step
from probe._explain.rules.diagnosis import Diagnosis, Seen, advice
from probe._explain.wording.phrase import say
from probe._findings.parts import Cause, Harm, Remedy


def place(step: Step, objective: Objective | None = None) -> Cause:
    objective = objective or next(iter(step.objectives), None)
    values = [objective.target] if objective else []
    if objective and not objective.factors:
        values[:0] = [value for gradient in step.applied[:1] for value in gradient.parts[:1]]
    lines = (step.framework.line_of(value.node) for value in values)
    return Cause(stage="the training step", line=next(filter(None, lines), ""))


def scale_too_high(exam: Examination) -> Iterator[Diagnosis]:
    if not (safe := exam.settled.safe):
        return
    step, largest = exam.step, max(exam.scales, key=lambda scale: scale.value)
    now = min((now for _, now in collapsed(step)), default=largest.value)
    why = say("overflows_at", now=now, safe=safe)

    def routine(key: str) -> Diagnosis:
        return Diagnosis("note", "routine-overflow", place(step), [why, say(key)], Fix(None))

    if any(scaler.is_measured for scaler in step.scalers):
        if largest.variable and largest.value == float(largest.variable.start):
            yield routine("comes_down")
        return
    has_floor = safe < 1 and _has_floor(exam, largest)
    if has_floor:
        kind, told = "loss-scale-floor", [say("scale_floor", safe=safe)]
    elif now <= safe:
        return
    elif any(v.trainable for v in measures.newly_non_finite(exam.given, exam.as_written)):
        kind, told = "loss-scale-too-high", [why, say("never_skipped")]
    elif largest.is_fixed:
        kind, told = "loss-scale-too-high", [why, say("fixed_scale")]
    else:
        yield routine("routine_skip")
        return
    yield Diagnosis(
        "error",
        kind,
        place(step),
        told,
        _lower_scale(exam, safe, now, has_floor),
        Seen(Harm.NON_FINITE),
    )


def _lower_scale(exam: Examination, safe: float, now: float, has_floor: bool) -> Fix:
    """The search for a `safe` one takes long strides, and may have passed those that work."""
    lack = shortfall(Replays(exam.replayer, exam.native))
    while lack and 2 * safe < now and (higher := attempt(exam.given, exam.scales, 2 * safe)).safe:
        safe, lack = 2 * safe, shortfall(Replays(higher.replayer, higher.native))
    if lack:
        return advice("no_scale_fits").adding(say("largest_scale", safe=safe, lack=lack))
    key = "scale_under_one" if has_floor else "lower_scale"
    other_way = say(f"or_{key}", divisor=1 / safe)
    return Fix(say(key, safe=safe), Remedy(loss_scale=safe), None, other_way)


def _has_floor(exam: Examination, scale: Scale) -> bool:
    """Whether a step that overflows at a scale of 1 leaves the scale there."""
    if collapsed(exam.step) or scale.variable is None:
        return False
    state = attempt(exam.given, exam.scales, 1.0).native.state
    # A step that does not write the scale has left that to something outside it.
    return scale.variable in state and float(state[scale.variable]) >= 1


def collapsed_scale(exam: Examination) -> Iterator[Diagnosis]:
    safe = exam.settled.safe
    for scaler, now in collapsed(exam.step):
        if not safe or now * SCALE_FALL <= min(safe, 1):
            why = [say("scale_collapsed", initial=scaler.initial, now=now)]
            fix = advice("restart_scale").adding(say("quoted", text=MEASURE_THE_SCALE))
            yield Diagnosis(
                "error", "loss-scale-collapsed", Cause(optimizer=scaler.optimizer), why, fix
            )
