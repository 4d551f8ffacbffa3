"""The order in which the rules speak, and which gives way to which."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

from probe._explain.examination import Examination
from probe._explain.rules import inaccuracy, loss_scale, non_finite, risks, state, targets
from probe._explain.rules.dead_ends import zero_gradients
from probe._explain.rules.divergence import divergence
from probe._explain.rules.mistakes import mistakes, summed_losses
from probe._explain.rules.obstacles import obstacles
from probe._explain.rules.remedies import marked
from probe._explain.rules.scaling_misuse import misused_scale
from probe._findings.finding import Finding

Find = Callable[[Examination], Iterable[Finding]]


class Rule(NamedTuple):
    find: Find
    unless: tuple[Find, ...] = ()
    """It is not asked once one of these rules has found an error."""
    softened_by: tuple[Find, ...] = ()
    """Its errors are warnings once one of these has."""


_OUT_OF_RANGE = (non_finite.rounding_raises, targets.out_of_range)
_ANY_CAUSE = (
    *_OUT_OF_RANGE,
    misused_scale,
    mistakes,
    summed_losses,
    divergence,
    loss_scale.scale_too_high,
    inaccuracy.inaccurate_gradients,
    non_finite.non_finite_results,
    inaccuracy.lost_updates,
)

RULES = (
    # Nothing past an op that raises can be judged.
    Rule(non_finite.rounding_raises),
    Rule(targets.out_of_range, unless=(non_finite.rounding_raises,)),
    # What the user wrote comes before what precision made of it.
    Rule(misused_scale),
    Rule(mistakes),
    Rule(summed_losses),
    Rule(divergence, unless=(*_OUT_OF_RANGE, misused_scale, summed_losses)),
    Rule(loss_scale.scale_too_high, unless=(misused_scale, divergence)),
    Rule(inaccuracy.inaccurate_gradients, unless=(*_OUT_OF_RANGE, divergence)),
    Rule(
        non_finite.non_finite_results,
        unless=(*_OUT_OF_RANGE, divergence, summed_losses, inaccuracy.inaccurate_gradients),
    ),
    Rule(inaccuracy.lost_updates, unless=_OUT_OF_RANGE),
    # Risks matter only while nothing is wrong yet.
    Rule(risks.lost_constants, unless=_ANY_CAUSE),
    Rule(risks.near_overflow, unless=_ANY_CAUSE),
    Rule(zero_gradients, unless=_ANY_CAUSE),
    # What earlier steps left behind.
    Rule(state.spoiled_variables),
    Rule(state.stale_metrics, unless=_ANY_CAUSE),
    Rule(loss_scale.collapsed_scale, unless=(divergence,), softened_by=_ANY_CAUSE),
    Rule(obstacles, unless=_OUT_OF_RANGE),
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
                found.append(finding if rule.find is obstacles else marked(finding))
    return found
