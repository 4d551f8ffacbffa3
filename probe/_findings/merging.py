"""Putting what replays found together with what a run's history shows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

from probe._findings.finding import Finding, Findings, sentences, why_of
from probe._findings.kinds import KINDS, SEVERITIES
from probe._findings.parts import Harm


def merge(seen: Iterable[Finding], replayed: Iterable[Finding]) -> Findings:
    """A replayed finding takes the place of one seen in the history, if both are about the same
    step and the same harm. Within a severity, what began first comes first.
    """
    causes, unexplained = _without_aftermath(replayed), []
    merged: dict[tuple[str, str], Finding] = {}
    for cause in causes:  # Several replays may find one fault.
        merged.setdefault((cause.kind, cause.where), cause)
    for symptom in seen:
        if found := next((cause for cause in causes if _explains(cause, symptom)), None):
            key = (found.kind, found.where)
            merged[key] = _absorb(merged[key], symptom)
        else:
            unexplained.append(symptom)
    ranked: list[tuple[float, Finding]] = [
        (-1 if f.step is None else f.step, f) for f in merged.values()
    ]
    ranked += [(math.inf if f.step is None else f.step, f) for f in unexplained]
    return Findings(finding for _, finding in sorted(ranked, key=lambda pair: pair[0]))


def _without_aftermath(replayed: Iterable[Finding]) -> Findings:
    found = sorted(replayed, key=lambda finding: finding.step or 0)
    breaking = [f for f in found if f.severity == "error" and Harm.NON_FINITE in _harms(f)]
    broke_at = next((f.step for f in breaking if f.step is not None), math.inf)
    # A replay of the wreck runs on stand-ins, and can add nothing to that of the step that broke.
    wrecked = {f.step for f in found if f.kind in KINDS and KINDS[f.kind].is_aftermath}
    return Findings(f for f in found if f.step not in wrecked or (f.step or 0) <= broke_at)


def _harms(finding: Finding) -> tuple[Harm, ...]:
    if finding.symptom:
        return (finding.symptom.harm,)
    # One that an earlier version saved, or whose harm was not measured.
    is_known = finding.severity == "error" and finding.kind in KINDS
    return KINDS[finding.kind].harms if is_known else ()


def _explains(cause: Finding, seen: Finding) -> bool:
    if not seen.symptom or not (cause.step is None or seen.symptom.spans(cause.step)):
        return False
    return cause.kind == seen.kind or seen.symptom.harm in _harms(cause)


def _absorb(cause: Finding, seen: Finding) -> Finding:
    """The history tells the symptom better, since it knows when it began and how often it came."""
    symptom = seen.symptom if seen.symptom and seen.symptom.text else cause.symptom
    if cause.symptom and cause.symptom.earliest is not None:
        symptom = cause.symptom  # It has absorbed one already.
    # A finding's step is the one that its message gives.
    steps = [seen.step] * (symptom is seen.symptom) + [cause.step, seen.step]
    return dataclasses.replace(
        cause,
        severity=min(cause.severity, seen.severity, key=SEVERITIES.index),
        message=sentences(symptom.text if symptom else "", why_of(cause)),
        step=next((step for step in steps if step is not None), None),
        symptom=symptom,
    )
