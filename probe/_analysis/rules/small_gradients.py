"""Findings about gradients that are missing, zero or too small."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probe._analysis import names
from probe._analysis.convergence import (
    has_converged,
    has_improved,
    is_from_start,
    typical_loss,
)
from probe._analysis.failure import bad_losses
from probe._analysis.origin import backward_origin
from probe._analysis.reading import stretches
from probe._analysis.rules.underflow import scaling_remedy, underflow
from probe._analysis.survey import Survey
from probe._analysis.thresholds import (
    FADE_IN_DEPTH,
    FADE_IN_TIME,
    FEWEST_STEPS,
    FOLLOWED_PEAK,
    LASTING_STEPS,
    LOWEST_SOUND_SCALE,
    OPENING_STEPS,
    RECENT_STEPS,
    SETTLING_STEPS,
    SMALL_LOSS,
    UNFOLLOWED_RISE,
    UNUSED_GRADIENT,
    UNUSED_SCALE,
)
from probe._core.roles import Role, role_of
from probe._core.text import counted, number
from probe._findings.finding import Finding, Findings, Severity, diagnosis, sentences
from probe._findings.parts import Cause, Harm, Symptom


def missing_gradients(survey: Survey) -> Iterator[Finding]:
    variables = [tensor.name for tensor in survey.of_role(Role.GRADIENT)]
    missing = [name for name in variables if survey.run.dtype(name) is None]
    if not missing:
        return
    fix = "look for a cast to an integer, a round or a NumPy call between them and the loss."
    severity: Severity = "error" if len(missing) == len(variables) else "warning"
    if severity == "error":
        why = "No variable has a gradient: the loss depends on none of them."
        fix = survey.say.no_gradient
    else:
        why = f"There is no gradient (None) for {counted(len(missing), 'variable')}."
        fix += " If they are unused on purpose, set trainable=False."
    symptom = Symptom(Harm.NO_GRADIENT)
    yield diagnosis(severity, "no-gradient", names.variables(missing), why, fix, symptom=symptom)


def small_gradients(survey: Survey) -> Iterator[Finding]:
    """These rules describe forms of one trouble, so only the worst of them speaks."""
    steps = np.flatnonzero(survey.sound & (survey.pools[Role.GRADIENT].tensors > 0))
    if survey.run.scale_is_measured and len(steps) <= SETTLING_STEPS:
        return
    if len(steps):
        rules = (_all_zero, underflow, _scale_forgotten, _some_zero, _vanishing)
        found = [finding for rule in rules if (finding := rule(survey, steps))]
        yield from Findings(found)[:1]


def _all_zero(survey: Survey, steps: np.ndarray) -> Finding | None:
    spans = stretches(survey.pools[Role.GRADIENT].nonzero[steps] == 0)
    judged = [
        (severity, steps[start:stop])
        for start, stop in spans[(np.diff(spans)[:, 0] >= LASTING_STEPS) | (spans[:, 0] == 0)]
        if (severity := _judge_zeros(survey, steps[:start], steps[start:stop], stop == len(steps)))
    ]
    if not judged:
        return None
    severity, zero = judged[-1]
    first, loss = int(zero[0]), typical_loss(survey, zero)
    until = "" if zero[-1] == steps[-1] else f" to step {survey.step(zero[-1]):,}"
    step = survey.step(first)
    seen = f"Every gradient is exactly zero, from step {step:,}{until}."
    why = "" if loss is None else f"The loss is {number(loss)}."
    kind, fix = "zero-gradients", "look for dead ReLUs, a saturated output or a clipped loss."
    if survey.run.compute_dtype == "float16":
        is_measured = survey.run.scale_is_measured
        if loss and abs(loss) * survey.scale[zero[-1] if is_measured else first] < SMALL_LOSS:
            kind, fix = scaling_remedy(survey, first)
            why += " The gradients of so small a loss underflow in float16."
        elif survey.scale[first] < LOWEST_SOUND_SCALE and not is_measured:
            why += f" The loss scale is only {number(survey.scale[first])}."
            fix = "find what made the gradients overflow earlier, and drove the scale so low."
            fix = sentences(fix, survey.say.better_scaler)
        elif _could_be_a_count(survey, first):
            fix = (
                "cast to float32 before any mean: a count past 65,504 is inf in float16, and loss "
                f"scaling cannot help. Otherwise {fix}"
            )
        else:
            fix += " In float16, an underflow or a mean over more than 65,504 values can do it too."
    origin = backward_origin(survey, first, lambda tensor: tensor.zero[first])
    symptom = Symptom(Harm.SMALL_GRADIENTS, seen, step, survey.step(zero[-1]))
    cause = origin.cause if origin else Cause()
    return diagnosis(
        severity,
        kind,
        cause,
        why.strip(),
        sentences(fix, survey.say.find_zero),
        symptom=symptom,
        step=step,
    )


def _could_be_a_count(survey: Survey, index: int) -> bool:
    """Whether a tapped tensor is large enough that a mean over it divides by inf."""
    taps = survey.of_role(Role.ACTIVATION)
    return any(tap.present[index] and tap.size > survey.format.max for tap in taps)


def _judge_zeros(
    survey: Survey, before: np.ndarray, zero: np.ndarray, is_ongoing: bool
) -> Severity | None:
    loss = typical_loss(survey, zero)
    is_half = survey.run.compute_dtype == "float16"
    if is_from_start(survey, zero[0]):
        if not is_ongoing:
            return "warning" if len(zero) >= LASTING_STEPS else None
        if loss == 0 and not is_half:  # as a hinge loss is, with every margin met
            return "warning"
        # One batch may be wholly masked, and a head that starts at zero passes nothing back.
        has_something_to_learn = bool(loss) or bad_losses(survey.run)[zero].any()
        is_sure = len(zero) >= FEWEST_STEPS or (is_half and has_something_to_learn)
        return "error" if is_sure else "warning"
    if len(zero) < LASTING_STEPS or has_converged(survey, zero):
        return None
    if loss is None or not is_ongoing or abs(loss) < SMALL_LOSS:
        return "warning"
    # At a minimum, the loss is steady and as low as it has been.
    earlier = typical_loss(survey, before[-LASTING_STEPS:])
    losses = survey.run.loss[np.concatenate([before, zero])]
    best = np.nanmin(np.where(np.isfinite(losses), losses, np.nan))
    is_minimum = loss <= best + abs(best) / 100 and (earlier is None or earlier >= loss)
    return "warning" if is_minimum else "error"


def _scale_forgotten(survey: Survey, steps: np.ndarray) -> Finding | None:
    """Gradients that look as if they had never been multiplied by the scale stored with them."""
    if len(steps) < LASTING_STEPS or not is_from_start(survey, steps[0]):
        return None
    opening, recent = steps[:LASTING_STEPS], steps[-LASTING_STEPS:]
    loss, scale = typical_loss(survey, opening), survey.scale[opening].min()
    largest = survey.pools[Role.GRADIENT].max_abs[opening].max()
    if survey.run.scale_is_measured:
        first, scale = survey.scale[steps[[0, -1]]]
        peak = survey.pools[Role.GRADIENT].max_abs[steps].max()
        if peak > FOLLOWED_PEAK or scale < UNFOLLOWED_RISE * first:
            return None
    elif scale < UNUSED_SCALE or has_improved(survey, recent):
        return None
    if not loss or not UNUSED_GRADIENT * abs(loss) < largest < UNUSED_GRADIENT * abs(loss) * scale:
        return None
    message = (
        f"The loss stays near {number(loss)}, and the gradients look as if they were never scaled: "
        f"the largest is {number(largest)}, which the optimizer divides by {number(scale)}."
    )
    fix = sentences(survey.say.apply_scale, survey.say.find_zero)
    cause, symptom = Cause(stage="the training step"), Symptom(Harm.SMALL_GRADIENTS)
    return diagnosis(
        "warning", "loss-scale-forgotten", cause, message, fix, symptom=symptom, step=0
    )


def _some_zero(survey: Survey, steps: np.ndarray) -> Finding | None:
    recent = steps[-RECENT_STEPS:]
    is_alive = survey.pools[Role.GRADIENT].nonzero[recent] > 0
    dead = [
        tensor
        for tensor in survey.of_role(Role.GRADIENT)
        if tensor.zero_from or (len(tensor.recent) >= LASTING_STEPS and not tensor.recent.any())
    ]
    if all(names.is_bias(t.name) for t in dead) or not is_alive.any():
        return None
    if has_converged(survey, recent):
        return None
    last = int(recent[is_alive][-1])
    where = names.variables([tensor.name for tensor in dead])
    origin = backward_origin(survey, last, lambda tensor: tensor.zero[last])
    if origin and role_of(origin.tensor.name) is Role.ACTIVATION_GRADIENT:
        where = origin.cause._replace(then=str(where))
    step = min((survey.step(t.zero_from) for t in dead if t.zero_from), default=None)
    span = f"for the last {counted(min(len(t.recent) for t in dead), 'step')} or more"
    if step is not None:
        span = f"from step {step:,}"
    message = (
        f"The gradient of {counted(len(dead), 'variable')} has been exactly zero {span}, while "
        "others have one."
    )
    largest = np.median(survey.pools[Role.GRADIENT].max_abs[recent[is_alive]])
    if not survey.is_prediction and largest < 2.0**survey.format.min_exponent:
        # What is left is subnormal, so the rest has underflowed.
        kind, fix = scaling_remedy(survey, last)
        message += (
            f" Those reach only {number(largest)}, under {survey.format.name}'s normal range."
        )
        symptom = Symptom(Harm.SMALL_GRADIENTS)
        return diagnosis("warning", kind, where, message, fix, symptom=symptom, step=step)
    fix = "look for dead ReLUs, a saturated activation or an input that is always zero"
    fix += ", or for underflow in float16." if survey.run.compute_dtype == "float16" else "."
    return diagnosis(
        "warning",
        "dead-variables",
        where,
        message,
        sentences(fix, survey.say.find_zero),
        symptom=Symptom(Harm.SMALL_GRADIENTS),
        step=step,
    )


def _vanishing(survey: Survey, steps: np.ndarray) -> Finding | None:
    if len(steps) < LASTING_STEPS:
        return None
    recent = steps[-min(len(steps) // 4, RECENT_STEPS) :]
    if has_converged(survey, recent):
        return None
    largest = survey.pools[Role.GRADIENT].max_abs / survey.scale
    then, now = np.median(largest[steps[:OPENING_STEPS]]), np.median(largest[recent])
    variables = [t for t in survey.of_role(Role.GRADIENT) if len(t.recent) >= LASTING_STEPS]
    levels = {t.name: np.quantile(t.recent[-len(recent) :], 0.9) for t in variables}
    faint = [n for n in levels if 0 < levels[n] < now * FADE_IN_DEPTH and not names.is_bias(n)]
    if faint:
        faintest = min(faint, key=levels.__getitem__)
        message = (
            f"Gradients are vanishing on their way back through the model: {faintest} reaches only "
            f"{number(levels[faintest])}, against {number(now)} for the largest."
        )
    elif 0 < now < then * FADE_IN_TIME and survey.step(0) == 0 and not has_improved(survey, recent):
        faint = list(levels)
        message = (
            f"Gradients are vanishing: the largest fell from {number(then)} to {number(now)}, "
            "with no sign that the loss fell too."
        )
    else:
        return None
    fix = "look for saturated sigmoids or tanhs; add normalisation or residual connections."
    return diagnosis(
        "warning",
        "vanishing-gradients",
        names.variables(faint),
        message,
        fix,
        symptom=Symptom(Harm.SMALL_GRADIENTS),
    )
