"""Findings about the optimizer's settings: its learning rate, its epsilon and its memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from probe._analysis import names
from probe._analysis.convergence import has_converged, has_improved, opening_loss, typical_loss
from probe._analysis.divergence import LOWER_THE_RATE, divergence_before
from probe._analysis.leaps import Leap, is_whole
from probe._analysis.survey import Survey
from probe._analysis.thresholds import (
    DELIBERATE_EPSILON,
    HARMLESS_UPDATE,
    HOPELESS_STEPS,
    IMPROVED,
    LASTING_STEPS,
    LEAP,
    LEAP_ONSET,
    LEAP_STEPS,
    LEARNT,
    RECENT_STEPS,
    SHORT_MEMORY,
    SWAMPED,
    WILD_LEAP,
    WRECKING_UPDATE,
)
from probe._core.roles import Role
from probe._core.text import number
from probe._findings.finding import Finding, Severity, diagnosis, sentences
from probe._findings.parts import Cause, Harm, Symptom


def optimizer(survey: Survey) -> Iterator[Finding]:
    runaway = _runaway(survey)
    for leap in survey.leaps:
        found = _stale_moment(survey, leap)
        is_its_start = runaway and survey.step(leap.at) >= (runaway.step or 0)
        if not found and (leap.is_opening or not is_its_start):
            found = _wrecked(survey, leap)
        if found:
            break
    else:
        found = runaway or _relapse(survey)
    if finding := _swamped(survey) or found:
        yield finding


def _cause(survey: Survey) -> Cause:
    kind = survey.run.optimizer.get("kind")
    return Cause(optimizer=kind.lower()) if kind else Cause(stage="the update")


def _first_update(survey: Survey) -> float | None:
    """Its size, over that of the weights. An adaptive optimizer moves each by its learning rate."""
    settings = survey.run.optimizer
    if "learning_rate" not in settings or not settings.get("weight_size"):
        return None
    ratio = settings["learning_rate"] / settings["weight_size"]
    if "beta_2" in settings or "epsilon" in settings:
        return ratio
    norms = survey.gradient_norm.values
    values = sum(tensor.size for tensor in survey.of_role(Role.GRADIENT))
    if settings.get("kind") != "SGD" or survey.run.clips_gradients or not (norms > 0).any():
        return None
    return ratio * norms[norms > 0][0] / math.sqrt(values)


def rewrites_the_weights(survey: Survey) -> bool:
    """Whatever the gradients are."""
    is_adaptive = {"beta_2", "epsilon"} & survey.run.optimizer.keys()
    return bool(is_adaptive) and (_first_update(survey) or 0) >= WRECKING_UPDATE


def _rate_rise(survey: Survey) -> float | None:
    """The learning rate at its highest or at the end, over that at the start."""
    first, last = map(survey.run.optimizer.get, ("learning_rate", "last_learning_rate"))
    return None if first is None or last is None else last / max(first, 1e-30)


def _wrecked(survey: Survey, leap: Leap) -> Finding | None:
    """The loss leaps, and the model does not get over it."""
    run, end = survey.run, survey.failure.telling if survey.failure else None
    since = np.arange(len(run.steps))[leap.at : end]
    if len(since) < LASTING_STEPS and not survey.failure:
        return None
    now = typical_loss(survey, since[-min(max(len(since) // 2, 1), RECENT_STEPS) :])
    now, height = leap.peak if now is None else now, leap.peak / leap.ceiling
    is_no_better = now >= leap.level * (1 - IMPROVED)
    update, why, fix = _first_update(survey), "", LOWER_THE_RATE
    if leap.is_opening:
        is_large = update is not None and update >= WRECKING_UPDATE
        if update is None:  # then only the gradients can tell a changed model from a hard batch
            norms = survey.gradient_norm.values[: leap.at + LEAP_STEPS]
            norms = norms[~np.isnan(norms)]
            if not len(norms) or norms.max() < LEAP * norms.min():
                return None
        elif update < HARMLESS_UPDATE:
            return None
        if _levels(survey, since).min(initial=now) < leap.level * LEARNT:
            return None
        is_dwarfed = now > WILD_LEAP * leap.peak and len(survey.leaps) > 1
        if not is_large and (is_dwarfed or _is_only_noise(survey, leap, since)):
            return None
        is_wild = height >= (LEAP if is_large else WILD_LEAP)
        if not (is_wild or (is_no_better and (is_large or height >= LEAP))):
            return None
        if is_large and update:
            why = (
                f"At a learning rate of {number(run.optimizer['learning_rate'])}, the first update "
                f"is {number(update)} times the size of the weights."
            )
        if run.optimizer.get("kind") == "SGD":
            fix += " If the loss is a sum over the batch, take the mean."
    else:
        opening = opening_loss(survey) or 0
        if height < LEAP or not leap.is_lasting or now < max(LEAP * leap.level, opening * LEARNT):
            return None
        if _is_only_noise(survey, leap, since):
            return None
        if (_rate_rise(survey) or 0) > LEAP_ONSET:
            first, last = run.optimizer["learning_rate"], run.optimizer["last_learning_rate"]
            why = f"The learning rate has risen from {number(first)} to {number(last)}."
        elif _rate_rise(survey) and leap in survey.moments.stale and not survey.failure:
            return None  # the rate is as it was, and the loss and its gradients changed together
        else:
            fix = f"unless the data or the loss changed at that step, {fix}"
    step = survey.step(leap.at)
    seen = (
        f"Training diverges at step {step:,}: the loss leaps from {number(leap.level)} to "
        f"{number(leap.peak)}" + ("." if survey.failure else f", and ends near {number(now)}.")
    )
    is_sure = leap.is_opening and is_no_better and len(since) >= HOPELESS_STEPS
    # The updates that did it came before: all so far, or the last few.
    earliest = survey.step(0 if leap.is_opening else max(leap.at - LEAP_STEPS, 0))
    return diagnosis(
        "error" if is_sure and (update or 0) >= WRECKING_UPDATE else "warning",
        "divergence",
        _cause(survey),
        why,
        fix,
        symptom=Symptom(Harm.GROWTH, seen, earliest),
        step=step,
    )


def _levels(survey: Survey, steps: np.ndarray) -> np.ndarray:
    """The typical loss of each whole stretch of these steps."""
    losses = survey.run.loss[steps[: len(steps) - len(steps) % LASTING_STEPS]]
    return np.median(np.where(np.isnan(losses), np.inf, losses).reshape(-1, LASTING_STEPS), axis=1)


def _is_only_noise(survey: Survey, leap: Leap, since: np.ndarray) -> bool:
    """Small batches differ so much that the losses before and after may both be ordinary."""
    later = survey.run.loss[since[LEAP_STEPS:][: 4 * RECENT_STEPS]]
    later = later[np.isfinite(later) & (later > 0)]
    if len(later) < LEAP_STEPS:
        return False
    low, high, top = np.quantile(later, [0.25, 0.75, 0.9])
    after = typical_loss(survey, since[:LEAP_STEPS]) or 0
    return bool(leap.level >= later.min() * low / high and after <= top)


def _relapse(survey: Survey) -> Finding | None:
    """A rising rate need make no leap: the model may only lose, bit by bit, all that it learnt."""
    settings, steps = survey.run.optimizer, np.flatnonzero(survey.sound)
    levels, opening = _levels(survey, steps), opening_loss(survey)
    if (_rate_rise(survey) or 0) <= LEAP or not {"beta_2", "epsilon"} & settings.keys():
        return None
    update = settings["last_learning_rate"] / (settings.get("weight_size") or math.inf)
    if update < WRECKING_UPDATE or len(levels) < 2 or not opening or not np.isfinite(levels).all():
        return None
    if levels[-1] < opening * LEARNT or not 0 < levels.min() * (1 + IMPROVED) < levels[-1]:
        return None
    best = int(levels.argmin()) * LASTING_STEPS
    step = survey.step(steps[best + LASTING_STEPS // 2])
    seen = (
        f"Training diverges from step {step:,}: the loss goes back up from {number(levels.min())} "
        f"to {number(levels[-1])}."
    )
    why = (
        f"The learning rate has risen to {number(settings['last_learning_rate'])}, where an update "
        f"is {number(update)} times the size of the first weights."
    )
    symptom = Symptom(Harm.GROWTH, seen, survey.step(steps[best]))
    return diagnosis(
        "warning", "divergence", _cause(survey), why, LOWER_THE_RATE, symptom=symptom, step=step
    )


def _runaway(survey: Survey) -> Finding | None:
    """The loss climbs step after step; or the very first updates break the model."""
    failure, update = survey.failure, _first_update(survey)
    if diverging := divergence_before(survey.run, survey.step(failure.onset if failure else -1)):
        step = earliest = diverging.start
        seen = diverging.account
    elif failure and is_whole(survey.run) and update and update >= WRECKING_UPDATE:
        if not 0 < np.count_nonzero(survey.sound) <= LEAP_STEPS:
            return None
        step, earliest = survey.step(failure.onset), survey.step(0)
        seen = (
            f"Training diverges at step {step:,}. At a learning rate of "
            f"{number(survey.run.optimizer['learning_rate'])}, the first update is "
            f"{number(update)} times the size of the weights."
        )
    else:
        return None
    return diagnosis(
        "warning",
        "divergence",
        _cause(survey),
        "",
        LOWER_THE_RATE,
        symptom=Symptom(Harm.GROWTH, seen, earliest),
        step=step,
    )


def _stale_moment(survey: Survey, leap: Leap) -> Finding | None:
    """The gradients leap first, and the loss follows."""
    stale, rise = survey.moments.stale.get(leap), _rate_rise(survey)
    if not stale or (rise or 0) > LEAP_ONSET or (stale.at == leap.at and rise is None):
        return None
    losses = survey.run.loss[stale.at : leap.at + LASTING_STEPS]
    if not np.isfinite(losses[0]) or np.nanmax(losses) < LEAP_ONSET * max(losses[0], leap.ceiling):
        return None
    decay, step = survey.run.optimizer["beta_2"], survey.step(stale.at)
    if decay <= SHORT_MEMORY:
        return None
    seen = (
        f"The optimizer's second moment is stale from step {step:,}: {stale.name} stays "
        f"{number(stale.ratio)} times the size that it remembers."
    )
    why = (
        f"With beta_2={decay:g} it is slow to catch up, so the updates are too large, and the loss "
        f"rises from {number(losses[0])} to {number(np.nanmax(losses))}."
    )
    return diagnosis(
        "warning",
        "stale-moment",
        _cause(survey)._replace(variables=names.place(stale.name).variables, tensor=stale.name),
        why,
        f"give the optimizer {survey.say.beta_2.format(SHORT_MEMORY)}, or warm the learning rate "
        "up again at that step.",
        symptom=Symptom(Harm.GROWTH, seen, step),
        step=step,
    )


def _swamped(survey: Survey) -> Finding | None:
    settings, moments = survey.run.optimizer, survey.moments
    if not settings.get("epsilon", 0) > 0 or not moments.recent or survey.failure:
        return None
    power = 2 if settings.get("epsilon_under_root") else 1
    floor = settings["epsilon"] ** (1 / power)

    def is_under(sizes: dict[str, float]) -> bool:
        return np.median(list(sizes.values())) < floor * SWAMPED and max(sizes.values()) < 3 * floor

    steps = np.flatnonzero(survey.sound)
    recent = steps[-min(len(steps) // 2, RECENT_STEPS) :]
    if not is_under(moments.recent) or has_converged(survey, recent):
        return None
    is_stuck = not has_improved(survey, recent)
    is_innate = is_whole(survey.run) and is_under(moments.opening)
    # Gradients that fade later may only be those of a model that is done.
    if not (is_innate or (is_whole(survey.run) and is_stuck)):
        return None
    if floor >= DELIBERATE_EPSILON and not (is_stuck and len(steps) >= HOPELESS_STEPS):
        return None
    size = float(np.median(list(moments.recent.values())))
    step = survey.step(0 if is_innate else recent[0])
    better = 10.0 ** (power * math.floor(math.log10(min(moments.recent.values()) / 1000)))
    when = f"{'from' if is_innate else 'by'} step {step:,}"
    seen = f"The optimizer's epsilon swamps the gradients, {when}."
    why = (
        f"They are typically {number(size)}, and epsilon is {number(settings['epsilon'])}"
        f"{', under a square root' * (power == 2)}, so each update is at most "
        f"{number(size / (size + floor))} of what the learning rate asks for."
    )
    is_sure = is_innate and is_stuck and len(steps) >= HOPELESS_STEPS and floor < DELIBERATE_EPSILON
    severity: Severity = "error" if is_sure else "warning"
    return diagnosis(
        severity,
        "large-epsilon",
        _cause(survey),
        sentences(
            why, "The loss has not fallen." * (is_stuck and survey.run.has_loss.any().item())
        ),
        f"give the optimizer {survey.say.epsilon.format(max(better, 1e-30))}, or make the "
        "loss larger.",
        symptom=Symptom(Harm.LOST_UPDATES, seen, step),
        step=step,
    )
