"""The first cause wins: what follows from an update that went wrong is told as its aftermath."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from probe._findings.finding import Finding, sentences
from probe._findings.parts import Harm

SETTINGS = {"divergence": "learning_rate", "large-epsilon": "epsilon", "stale-moment": "beta_2"}
"""The optimizer's setting that each of these kinds blames."""
_OVERSHOOTS = ("divergence", "stale-moment")
# These make gradients small, so an epsilon that swamps them is not the cause.
_SHRINKERS = ("loss-scale-clipped", "loss-scale-forgotten", "loss-scale-unscaled-twice")
# No update makes any of these, however wild.
_INDEPENDENT = (
    "abandoned-error",
    "bad-index",
    "bad-target",
    "crashed",
    "gradient-cut",
    "no-gradient",
    "non-finite-input",
    "replica-overflow",
)


def is_trial(finding: Finding) -> bool:
    """A replay saves what a better setting did as a note, which counts only beside its finding."""
    return finding.severity == "note" and finding.kind in SETTINGS


def with_trial(finding: Finding, trials: Sequence[Finding]) -> Finding:
    if trial := next((trial for trial in trials if trial.kind == finding.kind), None):
        return dataclasses.replace(finding, fix=trial.fix, verified=trial.verified)
    return finding


def first_cause(
    overshoot: Finding, others: Sequence[Finding], *, is_certain: bool
) -> list[Finding]:
    """`overshoot` is the history's finding about the optimizer, and `others` are all the rest.

    Unless the setting `is_certain` to do harm, an op that a replay blames just then is the cause.
    """
    if overshoot.kind not in _OVERSHOOTS or not overshoot.symptom or overshoot.step is None:
        if any(finding.kind in _SHRINKERS for finding in others):
            return list(others)
        predictions = [finding for finding in others if finding.kind == "predicted-underflow"]
        return _in_order([*(f for f in others if f not in predictions), overshoot, *predictions])
    began = overshoot.step
    related = [f for f in others if f.severity != "note" and f.kind not in _INDEPENDENT]
    aftermath = [f for f in related if f.step is None or f.step >= began or f.kind in _OVERSHOOTS]
    earlier = [f for f in others if f not in aftermath and f.step is not None and f.step <= began]
    if not is_certain:
        earlier += [f for f in related if f.cause and f.cause.op and (f.step or 0) <= began + 1]
    if any(f.severity == "error" or _foretells(f, overshoot) for f in earlier):
        return list(others)
    if worst := next((f for f in _in_order(aftermath) if f.severity == "error"), None):
        told = worst.symptom.text if worst.symptom else ""
        message = sentences(overshoot.message, told and f"What followed: {told}")
        overshoot = dataclasses.replace(overshoot, severity="error", message=message)
    return _in_order([overshoot, *(f for f in others if f not in aftermath)])


def _foretells(finding: Finding, overshoot: Finding) -> bool:
    """Values were on their way out before the updates in question."""
    is_growth = finding.symptom is not None and finding.symptom.harm is Harm.GROWTH
    earliest = overshoot.symptom.earliest if overshoot.symptom else None
    return is_growth and (finding.step or 0) < (earliest or 0)


def _in_order(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda f: float("inf") if f.step is None else f.step)
