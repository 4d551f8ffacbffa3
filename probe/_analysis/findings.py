"""A run's findings: the rules', together with those that `explain` saved."""

from __future__ import annotations

from probe._analysis.completeness import shortcomings
from probe._analysis.reading import tracks
from probe._analysis.rules.growth import growth
from probe._analysis.rules.non_finite import non_finite
from probe._analysis.rules.skips import skips
from probe._analysis.rules.small_gradients import missing_gradients, small_gradients
from probe._analysis.rules.uneven import uneven
from probe._analysis.survey import Survey
from probe._findings.finding import Findings
from probe._findings.merging import merge
from probe._storage.run_data import RunData

_RULES = (non_finite, skips, growth, uneven, small_gradients, missing_gradients)


def find(run: RunData) -> Findings:
    survey = Survey(run)
    for name, history in tracks(run, "looking for problems"):
        survey.add(name, history)
    return conclude(survey)


def conclude(survey: Survey) -> Findings:
    """The findings of a survey to which every tensor has been added."""
    seen = [finding for rule in _RULES for finding in rule(survey)] if len(survey.run.steps) else []
    return Findings([*shortcomings(survey.run), *merge(seen, survey.run.saved_findings())])
