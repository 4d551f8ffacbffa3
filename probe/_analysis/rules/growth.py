"""Findings about values that are, or are becoming, too large."""

from __future__ import annotations

from collections.abc import Iterator

from probe._analysis import names
from probe._analysis.survey import Survey, Tensor
from probe._analysis.trend import Climb
from probe._core.roles import Role, is_scaled, role_of
from probe._core.text import counted, number
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Harm, Symptom


def growth(survey: Survey) -> Iterator[Finding]:
    if survey.failure:
        return
    climbing = [(t, t.climb) for t in survey.tensors if t.climb and _stands_out(survey, t, t.climb)]
    if climbing:
        tensor, climb = max(climbing, key=lambda c: (_upstream(c[0].name), c[1].high))
        yield _climbing(survey, tensor, climb, len(climbing) - 1)
    elif survey.is_prediction:
        yield from _past_the_target(survey)


def _upstream(name: str) -> tuple[bool, bool]:
    """Growing weights make activations grow, and those make gradients grow."""
    return role_of(name) is Role.WEIGHT, not is_scaled(name)


def _stands_out(survey: Survey, tensor: Tensor, climb: Climb) -> bool:
    """Behind a head that starts at zero, gradients climb only to where the head's already are."""
    if not is_scaled(tensor.name) or survey.is_scale_dynamic:
        return True
    largest = survey.pools[role_of(tensor.name)].max_abs
    return bool(climb.high > largest[: climb.start + 1].max())


def _climbing(survey: Survey, tensor: Tensor, climb: Climb, others: int) -> Finding:
    limit = survey.format_of(tensor.name)
    start, stop = survey.step(climb.start), survey.step(climb.stop)
    unscaled = "unscaled " * (is_scaled(tensor.name) and survey.is_scale_dynamic)
    message = (
        f"{tensor.name} is climbing toward overflow: its largest {unscaled}value rose from "
        f"{number(climb.low)} at step {start:,} to {number(climb.high)} at step {stop:,}, and "
        f"{limit.name} ends at {number(limit.max)}."
    )
    room = Climb(0, 0, climb.high, limit.max).bits
    arrival = stop + round(room / climb.bits * (stop - start))
    if arrival > survey.step(-1):
        message += f" At this rate it is predicted to get there near step {arrival:,}."
    if others:
        message += f" The same goes for {counted(others, 'other tensor')}."
    if is_scaled(tensor.name):
        fix = "lower the learning rate, or the loss scale if it is fixed."
    elif role_of(tensor.name) is Role.OPTIMIZER and limit.name == "float16":
        fix = "keep the variables, and so the optimizer's state, in float32: "
        fix += f"{survey.say.wide_weights}."
    elif not role_of(tensor.name).is_tapped:
        fix = "add weight decay, or lower the learning rate."
    else:
        fix = "normalise that layer's input, add weight decay, or run it in float32 or bfloat16."
        if survey.run.compute_dtype != "float16":
            fix = "normalise that layer's input, or add weight decay."
    return diagnosis(
        "warning",
        "near-overflow",
        names.place(tensor.name),
        message,
        fix,
        symptom=Symptom(Harm.GROWTH, "", start),
        step=start,
    )


def _past_the_target(survey: Survey) -> Iterator[Finding]:
    limit = survey.format
    beyond = [t for t in survey.tensors if t.peak > limit.max and survey.format_of(t.name) == limit]
    if beyond and (survey.scale == 1).all():
        worst = max(beyond, key=lambda tensor: tensor.peak)
        message = (
            f"A cast to {limit.name}, which ends at {number(limit.max)}, is predicted to overflow "
            f"in {counted(len(beyond), 'tensor')}. {worst.name} reaches {number(worst.peak)}."
        )
        fix = "keep those in a wider format; run.advise_scale() shows which formats would fit."
        yield diagnosis("note", "predicted-overflow", names.place(worst.name), message, fix)
