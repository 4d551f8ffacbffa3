"""The order in which the rules speak, and which gives way to which."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

from probe._explain.examination import Examination
from probe._explain.rules import inaccuracy, loss_scale, non_finite, risks
from probe._explain.rules.mistakes import mistakes
from probe._explain.rules.obstacles import obstacles
from probe._explain.rules.scaling_misuse import misused_scale
from probe._findings.finding import Finding

Find = Callable[[Examination], Iterable[Finding]]


class Rule(NamedTuple):
    find: Find
    unless: tuple[Find, ...] = ()
    """It is not asked once one of these rules has found an error."""
    softened_by: tuple[Find, ...] = ()
    """Its errors are warnings once one of these has."""


_SETUP = (misused_scale, mistakes, loss_scale.scale_too_high)
_RAISED = (non_finite.rounding_raises,)
_GRADIENTS = (inaccuracy.inaccurate_gradients, non_finite.non_finite_gradients)
_ANY_CAUSE = (*_SETUP, *_RAISED, *_GRADIENTS, non_finite.non_finite_state, inaccuracy.lost_updates)

RULES = (
    # What the user wrote comes before what precision made of it.
    Rule(misused_scale),
    Rule(mistakes),
    Rule(loss_scale.scale_too_high, unless=(misused_scale,)),
    Rule(non_finite.rounding_raises),
    Rule(inaccuracy.inaccurate_gradients, unless=_RAISED),
    Rule(non_finite.non_finite_gradients, unless=(*_RAISED, inaccuracy.inaccurate_gradients)),
    Rule(non_finite.non_finite_state, unless=_RAISED),
    Rule(inaccuracy.lost_updates, unless=_RAISED),
    # Risks matter only while nothing is wrong yet.
    Rule(risks.lost_constants, unless=_ANY_CAUSE),
    Rule(risks.near_overflow, unless=_ANY_CAUSE),
    Rule(risks.zero_gradients, unless=_ANY_CAUSE),
    # What earlier steps left behind.
    Rule(non_finite.spoiled_variables),
    Rule(loss_scale.collapsed_scale, softened_by=_ANY_CAUSE),
    Rule(obstacles, unless=_RAISED),
)


def apply_rules(exam: Examination) -> list[Finding]:
    found: list[Finding] = []
    erring: set[Find] = set()
    for rule in RULES:
        if erring.intersection(rule.unless):
            continue
        told = {finding.kind for finding in found}
        for finding in rule.find(exam):
            if finding.severity == "error" and erring.intersection(rule.softened_by):
                finding = dataclasses.replace(finding, severity="warning")
            if finding.severity == "error":
                erring.add(rule.find)
            if finding.severity == "error" or finding.kind not in told:
                found.append(finding)
    return found
