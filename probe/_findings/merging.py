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
    causes, unexplained = _without_repeats(replayed), []
    merged = list(causes)
    for symptom in seen:
        at = next((at for at, cause in enumerate(causes) if _explains(cause, symptom)), None)
        if at is None:
            unexplained.append(symptom)
        else:
            merged[at] = _absorb(merged[at], symptom)
    ranked: list[tuple[float, Finding]] = [(-1 if f.step is None else f.step, f) for f in merged]
    ranked += [(math.inf if f.step is None else f.step, f) for f in unexplained]
    return Findings(finding for _, finding in sorted(ranked, key=lambda pair: pair[0]))


def _without_repeats(replayed: Iterable[Finding]) -> list[Finding]:
    """Several replays of a run may find one fault, or what an earlier one left behind."""
    kept: list[Finding] = []
    for finding in Findings(sorted(replayed, key=lambda finding: finding.step or 0)):
        if not any(_repeats(finding, earlier) for earlier in kept):
            kept.append(finding)
    return kept


def _repeats(finding: Finding, earlier: Finding) -> bool:
    if finding.kind == earlier.kind and finding.where == earlier.where:
        return True
    is_later = earlier.step is not None and (finding.step or 0) > earlier.step
    is_caused = earlier.severity == "error" and Harm.NON_FINITE in _harms(earlier)
    return is_later and is_caused and finding.kind in KINDS and KINDS[finding.kind].is_aftermath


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
    return dataclasses.replace(
        cause,
        severity=min(cause.severity, seen.severity, key=SEVERITIES.index),
        message=sentences(symptom.text if symptom else "", why_of(cause)),
        step=min((f.step for f in (cause, seen) if f.step is not None), default=None),
        symptom=symptom,
    )
