"""The finding about gradients that are piled against the bottom of the range."""

from __future__ import annotations

import numpy as np

from probe._analysis import names
from probe._analysis.convergence import has_converged, has_improved, is_from_start
from probe._analysis.survey import Pool, Survey
from probe._analysis.thresholds import FEWEST_STEPS, LASTING_STEPS, NEARLY_ALWAYS, RECENT_STEPS
from probe._core.roles import Role, path_of
from probe._core.text import number
from probe._findings.finding import Finding, Severity, diagnosis
from probe._findings.parts import Cause, Harm, Symptom


def underflow(survey: Survey, steps: np.ndarray) -> Finding | None:
    weights, taps = survey.pools[Role.GRADIENT], survey.pools[Role.ACTIVATION_GRADIENT]
    alive = steps[weights.nonzero[steps] > 0]
    if len(alive) < FEWEST_STEPS:
        return None
    opening, recent = alive[:LASTING_STEPS], alive[-RECENT_STEPS:]
    # A weight's gradient sums many of an activation's, and can look sound when most were lost.
    taps_starved = (taps.starved == taps.nonzero) & (taps.nonzero > 0)
    is_piled = _most(weights, weights.piled) | taps_starved
    is_starved = _most(weights, weights.starved) & (weights.piled == weights.judged)
    if is_piled[recent].mean() < NEARLY_ALWAYS:
        return None
    # Only what was so from the start is surely not convergence.
    is_innate = is_from_start(survey, steps[0]) and is_piled[opening].mean() >= NEARLY_ALWAYS
    is_confirmed = len(opening) == LASTING_STEPS or _most(weights, weights.piled)[opening].all()
    is_severe = is_starved[opening].all() or (taps_starved[opening].all() and is_confirmed)
    first = int(alive[np.argmax(is_piled[alive])])
    if survey.is_prediction:
        if not is_innate and (has_converged(survey, recent) or has_improved(survey, recent)):
            return None
        is_severe = is_starved[recent].mean() >= NEARLY_ALWAYS and not has_improved(survey, recent)
        return _predicted(survey, "warning" if is_severe else "note", first, recent)
    if not is_innate and has_converged(survey, recent):
        return None
    return _suffered(survey, "error" if is_innate and is_severe else "warning", first, recent)


def _most(pool: Pool, counts: np.ndarray) -> np.ndarray:
    return 2 * counts > pool.nonzero


def _predicted(survey: Survey, severity: Severity, first: int, recent: np.ndarray) -> Finding:
    name, step = survey.format.name, survey.step(first)
    message = (
        f"Gradients are piled against the bottom of {name}'s range, from step {step:,}: a cast is "
        f"predicted to leave {_small_share(survey, recent):.0%} of the non-zero values subnormal "
        "or zero."
    )
    fix = f"scale the loss before training in {name}; run.advise_scale() gives a scale."
    return diagnosis(
        severity,
        "predicted-underflow",
        _where(survey),
        message,
        fix,
        symptom=Symptom(Harm.SMALL_GRADIENTS, "", step),
        step=step,
    )


def _suffered(survey: Survey, severity: Severity, first: int, recent: np.ndarray) -> Finding:
    step = survey.step(first)
    seen = (
        f"Gradients are underflowing {survey.format.name} at loss scale "
        f"{number(survey.scale[recent[-1]])}, from step {step:,}."
    )
    why = (
        f"{_small_share(survey, recent):.0%} of the non-zero values are subnormal, and anything "
        f"under {number(survey.format.min_subnormal / 2)} has already become zero."
    )
    kind, fix = scaling_remedy(survey, recent[-1])
    return diagnosis(
        severity,
        kind,
        _where(survey),
        why,
        fix,
        symptom=Symptom(Harm.SMALL_GRADIENTS, seen, step),
        step=step,
    )


def _small_share(survey: Survey, steps: np.ndarray) -> float:
    pools = survey.pools.values()
    return sum(p.small[steps].sum() for p in pools) / max(
        sum(p.values[steps].sum() for p in pools), 1
    )


def _where(survey: Survey) -> Cause:
    """Nearest the loss first, since that is where a small gradient enters the format."""
    taps = survey.of_role(Role.ACTIVATION_GRADIENT)
    if taps:
        stage = f"backward pass, from the loss into layer {path_of(taps[0].name)}"
        return Cause(stage=stage, tensor=taps[0].name)
    present = [t.name for t in reversed(survey.of_role(Role.GRADIENT)) if t.present.count]
    return names.variables(present)


def scaling_remedy(survey: Survey, index: int) -> tuple[str, str]:
    """The kind and the fix, for gradients that are too small at this step's scale."""
    if survey.run.scale_is_measured:
        return "underflow", (
            "compute the loss in float32, since a float16 one holds the scale to 2^15. If it is so "
            f"already, no one scale suits these gradients: {survey.say.use_bfloat16}."
        )
    if survey.scale[index] == 1 and not survey.is_scale_dynamic:
        return "loss-scale-missing", survey.say.add_scaling
    return "loss-scale-too-low", (
        f"use {survey.say.scaler}, which finds the scale by itself, or start from a higher loss "
        "scale; run.advise_scale() gives one."
    )
