"""The order in which the rules speak, and which gives way to which."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from probe._explain.evidence.examination import Examination
from probe._explain.rules import gaps, inaccuracy, loss_scale, non_finite, ranges, risks, state
from probe._explain.rules.diagnosis import Diagnosis
from probe._explain.rules.lost_gradients import lost_gradients
from probe._explain.rules.mistakes import mistakes, summed_losses
from probe._explain.rules.scaling_misuse import misused_scale

Find = Callable[[Examination], Iterable[Diagnosis]]


class Rule(NamedTuple):
    find: Find
    unless: tuple[Find, ...] = ()
    """It is not asked once one of these rules has found an error."""
    softened_by: tuple[Find, ...] = ()
    """Its errors are warnings once one of these has."""


_OUT_OF_RANGE = (non_finite.raising_op, ranges.out_of_range)
_ANY_CAUSE = (
    *_OUT_OF_RANGE,
    ranges.wrapped_integers,
    misused_scale,
    mistakes,
    summed_losses,
    state.divergence,
    loss_scale.scale_too_high,
    inaccuracy.inaccurate_in_16_bits,
    non_finite.non_finite_results,
    inaccuracy.lost_updates,
)

RULES = (
    # Nothing past an op that raises can be judged.
    Rule(non_finite.raising_op),
    Rule(ranges.out_of_range, unless=(non_finite.raising_op,)),
    # What the user wrote comes before what precision made of it.
    Rule(misused_scale),
    Rule(mistakes),
    Rule(ranges.wrapped_integers),
    Rule(summed_losses),
    Rule(state.divergence, unless=(*_OUT_OF_RANGE, misused_scale, summed_losses)),
    Rule(loss_scale.scale_too_high, unless=(misused_scale, state.divergence)),
    Rule(inaccuracy.inaccurate_in_16_bits, unless=(*_OUT_OF_RANGE, state.divergence)),
    Rule(
        non_finite.non_finite_results,
        unless=(*_OUT_OF_RANGE, state.divergence, summed_losses, inaccuracy.inaccurate_in_16_bits),
        softened_by=(ranges.wrapped_integers,),
    ),
    Rule(inaccuracy.lost_updates, unless=_OUT_OF_RANGE),
    Rule(lost_gradients, unless=_ANY_CAUSE),
    # Risks matter only while nothing is wrong yet.
    Rule(risks.lost_constants, unless=(*_ANY_CAUSE, lost_gradients)),
    Rule(risks.near_overflow, unless=(*_ANY_CAUSE, lost_gradients)),
    # What earlier steps left behind.
    Rule(state.spoiled_variables),
    Rule(state.stale_metrics, unless=_ANY_CAUSE),
    Rule(loss_scale.collapsed_scale, unless=(state.divergence,), softened_by=_ANY_CAUSE),
    Rule(gaps.obstacles, unless=_OUT_OF_RANGE),
)


def apply_rules(exam: Examination) -> list[Diagnosis]:
    found: list[Diagnosis] = []
    erring: set[Find] = set()
    for rule in RULES:
        told = {each.kind for each in found}
        for each in () if erring.intersection(rule.unless) else rule.find(exam):
            if each.severity == "error" and erring.intersection(rule.softened_by):
                each = each._replace(severity="warning")
            if each.severity == "error":
                erring.add(rule.find)
            if each.severity == "error" or each.kind not in told:
                found.append(each)
    return gaps.with_unseen_harm(exam, found)
