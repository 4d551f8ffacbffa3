"""Judging what was said of each case, and adding that up."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import probe
from bench.detection.cases import FAULTS, Case
from probe._core.text import table

_DATED_WITHIN = 2


class Score(NamedTuple):
    case: Case
    said: str
    """The first finding, in short."""
    severity: str
    is_right: bool
    did_harm: bool
    notice: int | None
    """How many steps before the first non-finite loss a warning of growth came."""
    is_stopped: bool | None
    """By `enable_check_numerics`. None if that was not run."""


def score(
    case: Case, runs: Sequence[probe.Run], found: Sequence[probe.Finding], is_stopped: bool | None
) -> Score:
    first = found[0] if found else None
    said = f"{first.severity} {first.kind} at step {first.step}" if first else "all clear"
    severity = first.severity if first else ""
    if not case.fault:
        return Score(case, said, severity, severity in ("", "note"), False, None, is_stopped)
    fault, notice = FAULTS[case.fault], None
    is_right = first is not None and first.kind in fault.kinds and severity != "note"
    if first and fault.is_dated:
        is_right &= first.step is not None and abs(first.step - case.at) <= _DATED_WITHIN
    if case.fault == "growth":
        broke = min((s for run in runs for s in run.steps[~np.isfinite(run.loss)]), default=None)
        warned = next((f.step for f in found if f.kind == "near-overflow"), None)
        notice = None if broke is None else 0 if warned is None else max(int(broke) - warned, 0)
        said += "" if notice is None else f", with {notice} steps' notice"
    return Score(case, said, severity, is_right, _did_harm(case, runs[0]), notice, is_stopped)


def _did_harm(case: Case, run: probe.Run) -> bool:
    """Adam may ride a stale moment out. Its harm is a loss that doubles."""
    if case.fault != "stale moment":
        return True
    before = run.loss[case.at - 16 : case.at] * 10 ** (2 + case.size)  # at today's weight
    return bool(run.loss[case.at + 1 : case.at + 16].max() > 2 * max(*before, run.loss[case.at]))


def summary(scores: Sequence[Score]) -> str:
    faulty = [s for s in scores if s.case.fault and s.did_harm]
    healthy = [s for s in scores if not s.case.fault]

    def row(name: str, some: Sequence[Score]) -> list[str]:
        counts = len(some), sum(s.is_right for s in some), sum(not s.severity for s in some)
        return [name, *map(str, counts), _stopped(some)]

    rows = [["fault", "runs", "cause is first", "false all-clear", "check_numerics stops"]]
    rows += [row(name, [s for s in faulty if s.case.fault == name]) for name in FAULTS]
    lines = [table([*rows, row("all", faulty)], "<>>>>"), ""]
    if harmless := len(scores) - len(faulty) - len(healthy):
        lines.append(f"Planted faults that did no harm, and are left out: {harmless}.")
    alarms = (sum(s.severity == each for s in healthy) for each in ("error", "warning", "note"))
    lines.append(
        "Healthy runs: {}. With an error: {}; a warning: {}; a note: {}.".format(
            len(healthy), *alarms
        )
    )
    lines.append(f"Healthy runs that enable_check_numerics stops: {_stopped(healthy)}.")
    if notices := [s.notice for s in faulty if s.notice is not None]:
        lines.append(
            f"Notice of growth, in steps: least {min(notices)}, median "
            f"{statistics.median(notices):g}, over {len(notices)} runs."
        )
    return "\n".join(lines)


def _stopped(scores: Sequence[Score]) -> str:
    checked = [score.is_stopped for score in scores if score.is_stopped is not None]
    return f"{sum(checked)} of {len(checked)}"
