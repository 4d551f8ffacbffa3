"""The finding for a run that its own loss-scale advice does not call safe."""

from __future__ import annotations

import math

import numpy as np

from probe._analysis import names
from probe._analysis.advice import ScaleAdvice, power, verdict
from probe._analysis.cast import range_error
from probe._analysis.convergence import has_converged
from probe._analysis.spectrum import Spectra, Spectrum, noise_in
from probe._analysis.survey import Survey
from probe._analysis.thresholds import LOST_GRADIENT, RECENT_STEPS
from probe._core.formats import TARGETS, Format
from probe._core.roles import Role, role_of
from probe._core.zones import Zones
from probe._findings.finding import Finding, diagnosis, sentences
from probe._findings.parts import Cause


def unsafe_scale(survey: Survey, spectra: Spectra, advice: ScaleAdvice) -> Finding | None:
    run, target = survey.run, TARGETS[advice.target]
    if run.compute_dtype == "bfloat16" and target.name == "float16":
        return None  # the advice is then about a format that the model has no use for
    if advice.obstacle:
        return diagnosis("note", "unsafe-scale", Cause(), advice.obstacle, "")
    if not advice.scales or not survey.sound.any():
        return None
    scale = float(survey.scale[survey.sound][-1])
    # A float32 model has no scale yet, and the advice only says which it would need.
    is_moot = run.compute_dtype == "float32" and target.name == "float16"
    if advice.lowest and (is_moot or scale >= advice.lowest):
        return None
    noise = noise_in(spectra.tensors)
    judged = [t for t in spectra.tensors if role_of(t.name) is Role.GRADIENT and t.late.any()]
    losses = {t.name: _lost(t, target, round(math.log2(scale))) for t in judged}
    worst = max(losses.keys() - noise, key=lambda name: (losses[name], name), default=None)
    why = f"The loss scale, {power(scale)}, is not predicted to keep every gradient within 1%."
    is_severe = bool(worst and losses[worst] >= LOST_GRADIENT)
    if worst and is_severe:
        why += f" By the end, {target.name} loses {losses[worst]:.0%} of {worst}."
    recent = np.flatnonzero(survey.sound)[-RECENT_STEPS:]
    is_real = run.compute_dtype in (None, target.name) and not has_converged(survey, recent)
    fix = sentences("run.advise_scale() shows what each scale would lose.", verdict(advice))
    cause = names.place(worst) if worst and is_severe else Cause()
    return diagnosis(
        "warning" if is_severe and is_real else "note", "unsafe-scale", cause, why, fix
    )


def _lost(tensor: Spectrum, target: Format, bits: int) -> float:
    """In the last steps: of its norm, or of its values, whichever is more."""
    flushed = Zones.of(target).counts(tensor.late, bits)[0] / tensor.late.sum()
    return max(float(flushed), float(range_error(tensor.late, target, np.array([bits]))[0]))
