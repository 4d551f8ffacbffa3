"""Putting the rules' findings together with those that `explain` saved."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from probe._analysis.growth import growth
from probe._analysis.non_finite import non_finite
from probe._analysis.reading import histories
from probe._analysis.skips import skips
from probe._analysis.small_gradients import missing_gradients, small_gradients
from probe._analysis.survey import Survey
from probe._findings.finding import SEVERITIES, Finding, Findings
from probe._storage.run_data import RunData

_RULES = (non_finite, skips, growth, small_gradients, missing_gradients)
# Errors of explain's that make no gradient zero or non-finite.
_NOT_CAUSES = {"broadcast", "gradient-cut", "no-gradient", "update-lost", "integers-merged"}


def find(run: RunData) -> Findings:
    survey = Survey(run)
    for name, history in histories(run, "looking for problems"):
        survey.add(name, history)
    return conclude(survey)


def conclude(survey: Survey) -> Findings:
    """The findings of a survey to which every tensor has been added."""
    seen = [finding for rule in _RULES for finding in rule(survey)] if len(survey.run.steps) else []
    return _merge(seen, survey.run.saved_findings())


def _merge(symptoms: Iterable[Finding], saved: Findings) -> Findings:
    """A symptom whose cause was found by `explain` becomes the opening sentence of that finding."""
    merged, unexplained = list(saved), []
    for symptom in symptoms:
        at = next((at for at, cause in enumerate(saved) if _explains(cause, symptom)), None)
        if at is None:
            unexplained.append(symptom)
            continue
        cause, opening = merged[at], symptom.message.partition(". ")[0].rstrip(".")
        is_said = symptom.step is None or opening.partition(", from step")[0] in cause.message
        merged[at] = dataclasses.replace(
            cause,
            severity=min(cause.severity, symptom.severity, key=SEVERITIES.index),
            message=cause.message if is_said else f"{opening}. {cause.message}",
            step=cause.step if symptom.step is None else symptom.step,
        )
    return Findings([*merged, *unexplained])


def _explains(cause: Finding, symptom: Finding) -> bool:
    if symptom.kind == "no-gradient":
        return cause.kind in ("no-gradient", "gradient-cut")
    if cause.step is not None and symptom.step is not None and cause.step < symptom.step:
        return False
    if cause.kind == symptom.kind:
        return True
    is_about_the_step = symptom.kind not in ("replica-overflow", "predicted-overflow")
    return cause.severity == "error" and cause.kind not in _NOT_CAUSES and is_about_the_step
