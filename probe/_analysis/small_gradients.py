"""Findings about gradients that are missing, zero or too small."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probe._analysis import names
from probe._analysis.convergence import (
    SMALL_LOSS,
    has_converged,
    has_improved,
    is_from_start,
    typical_loss,
)
from probe._analysis.failure import bad_losses
from probe._analysis.non_finite import EXPLAIN
from probe._analysis.origin import backward_origin
from probe._analysis.reading import stretches
from probe._analysis.survey import RECENT_STEPS, Survey
from probe._analysis.underflow import scaling_remedy, underflow
from probe._core.roles import Role, role_of
from probe._core.text import counted, number
from probe._findings.finding import Finding, Findings, Severity

_OPENING_STEPS, _LASTING_STEPS = 3, 16
_FADE_IN_TIME, _FADE_IN_DEPTH = 1e-4, 1e-6
_UNUSED_SCALE, _UNUSED_GRADIENT = 1024, 1e-4


def missing_gradients(survey: Survey) -> Iterator[Finding]:
    variables = [tensor.name for tensor in survey.of_role(Role.GRADIENT)]
    missing = [name for name in variables if survey.run.dtype(name) is None]
    if not missing:
        return
    fix = "look for a cast to an integer, a round or a NumPy call between them and the loss."
    if len(missing) == len(variables):
        message = "No variable has a gradient: the tape gave None for all of them."
        fix = "compute and scale the loss inside the tape, with TensorFlow ops only."
        yield Finding("error", "no-gradient", names.variables(missing), message, fix)
    else:
        message = f"The tape gave no gradient (None) for {counted(len(missing), 'variable')}."
        fix += " If they are unused on purpose, set trainable=False."
        yield Finding("warning", "no-gradient", names.variables(missing), message, fix)


def small_gradients(survey: Survey) -> Iterator[Finding]:
    """These rules describe forms of one trouble, so only the worst of them speaks."""
    steps = np.flatnonzero(survey.sound & (survey.pools[Role.GRADIENT].tensors > 0))
    if len(steps):
        rules = (_all_zero, underflow, _scale_unused, _some_zero, _vanishing)
        found = [finding for rule in rules if (finding := rule(survey, steps))]
        yield from Findings(found)[:1]


def _all_zero(survey: Survey, steps: np.ndarray) -> Finding | None:
    spans = stretches(survey.pools[Role.GRADIENT].nonzero[steps] == 0)
    judged = [
        (severity, steps[start:stop])
        for start, stop in spans[(np.diff(spans)[:, 0] >= _LASTING_STEPS) | (spans[:, 0] == 0)]
        if (severity := _judge_zeros(survey, steps[:start], steps[start:stop], stop == len(steps)))
    ]
    if not judged:
        return None
    severity, zero = judged[-1]
    first, loss = int(zero[0]), typical_loss(survey, zero)
    until = "" if zero[-1] == steps[-1] else f" to step {survey.step(zero[-1]):,}"
    message = f"Every gradient is exactly zero, from step {survey.step(first):,}{until}."
    if loss is not None:
        message += f" The loss is {number(loss)}."
    kind, fix = "zero-gradients", "look for dead ReLUs, a saturated output or a clipped loss."
    if survey.run.compute_dtype == "float16":
        if loss and abs(loss) * survey.scale[first] < SMALL_LOSS:
            kind, fix = scaling_remedy(survey, first)
            message += " The gradients of so small a loss underflow in float16."
        else:
            fix = (
                "cast to float32 before any mean: a count past 65,504 is inf in float16, and loss "
                f"scaling cannot help. Otherwise scale the loss, or {fix}"
            )
    origin = backward_origin(survey, first, lambda tensor: tensor.zero[first])
    where = origin.where if origin else ""
    return Finding(severity, kind, where, message, f"{fix} {EXPLAIN}", survey.step(first))


def _judge_zeros(
    survey: Survey, before: np.ndarray, zero: np.ndarray, is_ongoing: bool
) -> Severity | None:
    loss = typical_loss(survey, zero)
    is_half = survey.run.compute_dtype == "float16"
    if is_from_start(survey, zero[0]):
        if not is_ongoing:
            return "warning" if len(zero) >= _LASTING_STEPS else None
        if loss == 0 and not is_half:  # as a hinge loss is, with every margin met
            return "warning"
        # One batch may be wholly masked, and a head that starts at zero passes nothing back.
        has_something_to_learn = bool(loss) or bad_losses(survey.run)[zero].any()
        is_sure = len(zero) >= _OPENING_STEPS or (is_half and has_something_to_learn)
        return "error" if is_sure else "warning"
    if len(zero) < _LASTING_STEPS or has_converged(survey, zero):
        return None
    if loss is None or not is_ongoing or abs(loss) < SMALL_LOSS:
        return "warning"
    # At a minimum, the loss is steady and as low as it has been.
    earlier = typical_loss(survey, before[-_LASTING_STEPS:])
    losses = survey.run.loss[np.concatenate([before, zero])]
    best = np.nanmin(np.where(np.isfinite(losses), losses, np.nan))
    is_minimum = loss <= best + abs(best) / 100 and (earlier is None or earlier >= loss)
    return "warning" if is_minimum else "error"


def _scale_unused(survey: Survey, steps: np.ndarray) -> Finding | None:
    """Gradients that look as if they had never been multiplied by the scale stored with them."""
    if len(steps) < _LASTING_STEPS or not is_from_start(survey, steps[0]):
        return None
    opening, recent = steps[:_LASTING_STEPS], steps[-_LASTING_STEPS:]
    loss, scale = typical_loss(survey, opening), survey.scale[opening].min()
    largest = survey.pools[Role.GRADIENT].max_abs[opening].max()
    if not loss or scale < _UNUSED_SCALE or has_improved(survey, recent):
        return None
    if not _UNUSED_GRADIENT * abs(loss) < largest < _UNUSED_GRADIENT * abs(loss) * scale:
        return None
    message = (
        f"The loss stays near {number(loss)}, and the gradients look as if they were never scaled: "
        f"the largest is {number(largest)}, which the optimizer divides by {number(scale)}."
    )
    fix = (
        f"differentiate optimizer.scale_loss(loss), and leave unscaling to the optimizer. {EXPLAIN}"
    )
    return Finding("warning", "loss-scale-unused", "the training step", message, fix, 0)


def _some_zero(survey: Survey, steps: np.ndarray) -> Finding | None:
    recent = steps[-RECENT_STEPS:]
    is_alive = survey.pools[Role.GRADIENT].nonzero[recent] > 0
    dead = [
        tensor
        for tensor in survey.of_role(Role.GRADIENT)
        if len(tensor.recent) >= _LASTING_STEPS and not tensor.recent.any()
    ]
    if all(names.is_bias(t.name) for t in dead) or not is_alive.any():
        return None
    if has_converged(survey, recent):
        return None
    last = int(recent[is_alive][-1])
    where = names.variables([tensor.name for tensor in dead])
    origin = backward_origin(survey, last, lambda tensor: tensor.zero[last])
    if origin and role_of(origin.tensor.name) is Role.ACTIVATION_GRADIENT:
        where = f"{origin.where}; {where}"
    message = (
        f"The gradient of {counted(len(dead), 'variable')} has been exactly zero for the last "
        f"{counted(min(len(t.recent) for t in dead), 'step')} or more, while others have one."
    )
    fix = "look for dead ReLUs, a saturated activation or an input that is always zero"
    fix += ", or for underflow in float16." if survey.run.compute_dtype == "float16" else "."
    return Finding("warning", "dead-variables", where, message, f"{fix} {EXPLAIN}")


def _vanishing(survey: Survey, steps: np.ndarray) -> Finding | None:
    if len(steps) < _LASTING_STEPS:
        return None
    recent = steps[-min(len(steps) // 4, RECENT_STEPS) :]
    if has_converged(survey, recent):
        return None
    largest = survey.pools[Role.GRADIENT].max_abs / survey.scale
    then, now = np.median(largest[steps[:_OPENING_STEPS]]), np.median(largest[recent])
    variables = [t for t in survey.of_role(Role.GRADIENT) if len(t.recent) >= _LASTING_STEPS]
    levels = {t.name: np.quantile(t.recent[-len(recent) :], 0.9) for t in variables}
    faint = [n for n in levels if 0 < levels[n] < now * _FADE_IN_DEPTH and not names.is_bias(n)]
    if faint:
        faintest = min(faint, key=levels.__getitem__)
        message = (
            f"Gradients are vanishing on their way back through the model: {faintest} reaches only "
            f"{number(levels[faintest])}, against {number(now)} for the largest."
        )
    elif (
        0 < now < then * _FADE_IN_TIME and survey.step(0) == 0 and not has_improved(survey, recent)
    ):
        faint = list(levels)
        message = (
            f"Gradients are vanishing: the largest fell from {number(then)} to {number(now)}, "
            "with no sign that the loss fell too."
        )
    else:
        return None
    fix = "look for saturated sigmoids or tanhs; add normalisation or residual connections."
    return Finding("warning", "vanishing-gradients", names.variables(faint), message, fix)
