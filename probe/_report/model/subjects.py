"""Which recorded tensors a finding is about."""

from __future__ import annotations

import re

from probe._core.roles import Role, is_scaled, path_of, role_of
from probe._findings.finding import Finding, is_about_the_log
from probe._findings.parts import Cause, Harm
from probe._report.model.layers import Layers
from probe._report.model.risk import Totals

_NAMED = re.compile(r"\b(layer|variable)s? ([^\s,;]+)")
_BACKWARD = re.compile(r"\((gradient of|backward)")
_OF_GRADIENTS = (Harm.SMALL_GRADIENTS, Harm.WRONG_GRADIENTS, Harm.NO_GRADIENT)


def subjects(finding: Finding, rows: list[Totals], layers: Layers) -> list[str]:
    """The most telling first. `rows` are most at risk first."""
    if is_about_the_log(finding):
        return []
    cause = finding.cause or _cause_in(finding.where)
    named = [row.name for row in rows if row.name == cause.tensor]
    for variable in cause.variables:
        own = (row.name for row in rows if path_of(row.name) == variable)
        named += sorted(own, key=lambda name: role_of(name) is not Role.GRADIENT)[:1]
    if path := cause.layer or cause.after_layer:
        named += _in_layers(finding, rows, layers, set(layers.at(path)))[:1]
    if not named and finding.step is not None:
        named = [row.name for row in rows if row.first_harm_step == finding.step][:1]
    return list(dict.fromkeys(named))


def _cause_in(where: str) -> Cause:
    """A finding that an early version saved has only its text."""
    named = dict(_NAMED.findall(where)[::-1])
    variables = (named["variable"],) if "variable" in named else ()
    return Cause(variables=variables, layer=named.get("layer", ""))


def _in_layers(finding: Finding, rows: list[Totals], layers: Layers, wanted: set[str]) -> list[str]:
    harm = finding.symptom.harm if finding.symptom else None
    is_backward = harm in _OF_GRADIENTS or bool(
        finding.cause and _BACKWARD.search(finding.cause.op)
    )

    def rank(row: Totals) -> tuple[bool, bool]:
        is_spoilt = harm is Harm.NON_FINITE and row.first_harm_step is not None
        is_apt = is_scaled(row.name) if is_backward else role_of(row.name) is Role.ACTIVATION
        return not is_spoilt, not is_apt

    return [row.name for row in sorted(rows, key=rank) if layers.of.get(row.name) in wanted]
