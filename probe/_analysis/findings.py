"""A run's findings: the rules', together with those that `explain` saved."""

from __future__ import annotations

from probe._analysis.advice import ScaleAdvice, advise
from probe._analysis.completeness import coverage, shortcomings
from probe._analysis.first_cause import first_cause, is_trial, with_trial
from probe._analysis.reading import tracks
from probe._analysis.rules.growth import growth
from probe._analysis.rules.narrow_formats import float8_clipping, keep_wider
from probe._analysis.rules.non_finite import non_finite
from probe._analysis.rules.optimizer import optimizer, rewrites_the_weights
from probe._analysis.rules.skips import skips
from probe._analysis.rules.small_gradients import missing_gradients, small_gradients
from probe._analysis.rules.uneven import uneven
from probe._analysis.rules.unsafe_scale import unsafe_scale
from probe._analysis.spectrum import Spectra
from probe._analysis.survey import Survey
from probe._core.formats import TARGETS
from probe._findings.finding import Finding, Findings
from probe._findings.merging import merge
from probe._storage.run_data import RunData

_RULES = (non_finite, skips, growth, uneven, small_gradients, missing_gradients, float8_clipping)


def find(run: RunData, *, is_final: bool = True) -> Findings:
    """Unless it `is_final`, it saves the work that only an all-clear needs."""
    survey, spectra = Survey(run), Spectra(run) if is_final else None
    for name, history in tracks(run, "looking for problems"):
        survey.add(name, history)
        if spectra:
            spectra.add(name, history)
    if spectra is None:
        return Findings(problems(survey))
    return conclude(survey, spectra, advise(spectra, TARGETS[run.target]))


def conclude(survey: Survey, spectra: Spectra, advice: ScaleAdvice) -> Findings:
    """The findings of a survey to which every tensor has been added."""
    found = problems(survey)
    if not found and (unsafe := unsafe_scale(survey, spectra, advice)):
        found = [unsafe]
    return Findings([*found, *keep_wider(survey)], checked=coverage(survey.run))


def problems(survey: Survey) -> list[Finding]:
    """All but what the loss-scale advice adds."""
    run, saved = survey.run, survey.run.saved_findings()
    seen = [finding for rule in _RULES for finding in rule(survey)] if len(run.steps) else []
    deaths = [finding for finding in saved if finding.kind == "crashed"]
    found = list(merge(seen, [f for f in saved if not is_trial(f) and f not in deaths]))
    for setting in optimizer(survey) if len(run.steps) else ():
        tried = with_trial(setting, list(filter(is_trial, saved)))
        found = first_cause(tried, found, is_certain=rewrites_the_weights(survey))
    return [*shortcomings(run), *found, *deaths]
