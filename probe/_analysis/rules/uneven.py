"""Findings about one step, or one variable, that is far out of line with the others."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probe._analysis import names
from probe._analysis.survey import Survey
from probe._analysis.thresholds import (
    FAST_PACE,
    LASTING_STEPS,
    OPENING_STEPS,
    SLOW_PACE,
    SPIKE,
    SPIKE_OVER_OPENING,
    UNSTABLE_RATIO,
)
from probe._core.roles import Role
from probe._core.text import counted, number
from probe._findings.finding import Finding, diagnosis


def uneven(survey: Survey) -> Iterator[Finding]:
    if not survey.failure:
        yield from _spike(survey)
        yield from _out_of_pace(survey)


def _spike(survey: Survey) -> Iterator[Finding]:
    known = np.flatnonzero(survey.gradient_norm.values > 0)
    if len(known) <= LASTING_STEPS:
        return
    norms, tensors = survey.gradient_norm.values[known], survey.pools[Role.GRADIENT].tensors[known]
    before = np.lib.stride_tricks.sliding_window_view(norms[:-1], LASTING_STEPS)
    later = norms[LASTING_STEPS:]
    is_spike = later >= SPIKE * before.max(axis=1)
    is_spike &= later >= SPIKE_OVER_OPENING * np.median(norms[:OPENING_STEPS])
    is_spike &= tensors[LASTING_STEPS:] <= tensors[LASTING_STEPS - 1 : -1]  # none was unfrozen
    if not is_spike.any():
        return
    first = int(np.argmax(is_spike))
    index, usual = int(known[LASTING_STEPS + first]), float(np.median(before[first]))
    message = (
        f"The gradient norm spikes to {number(later[first])} at step {survey.step(index):,}, "
        f"{number(later[first] / usual)} times the {number(usual)} of the steps before."
    )
    if others := int(is_spike.sum()) - 1:
        message += f" It does so at {counted(others, 'later step')} too."
    fix = "look for an outlier in that step's batch"
    if is_clipped := survey.run.clips_gradients:
        message += " The optimizer clips its gradients, which limits the harm."
    else:
        fix += ", and " + survey.say.clip.format(float(f"{2 * usual:.1g}"))
    yield diagnosis(
        "note" if is_clipped else "warning",
        "gradient-spike",
        names.place(survey.gradient_norm.largest_at(index)),
        message,
        fix + ".",
        step=survey.step(index),
    )


def _out_of_pace(survey: Survey) -> Iterator[Finding]:
    ratios = survey.paces.ratios()
    if len(ratios) < 3:  # of two, either may be the odd one
        return
    usual = float(np.median(list(ratios.values())))
    fast = [p for p, ratio in ratios.items() if ratio >= max(FAST_PACE * usual, UNSTABLE_RATIO)]
    slow = [p for p, ratio in ratios.items() if ratio * SLOW_PACE < usual]
    for paths, is_fast in ((fast, True), (slow, False)):
        if not paths:
            continue
        paths.sort(key=ratios.__getitem__, reverse=is_fast)
        message = (
            f"{paths[0]} changes far {'faster' if is_fast else 'more slowly'} than the other "
            f"layers: each update is {number(ratios[paths[0]])} of its norm, and theirs "
            f"{number(usual)}."
        )
        fix = (
            "lower its learning rate, or start it with larger weights."
            if is_fast
            else "raise its learning rate, or start it with smaller weights."
        )
        if not is_fast and survey.run.dtype(Role.WEIGHT.named(paths[0])) in ("float16", "bfloat16"):
            fix = "keep it in float32, as a mixed policy does: small updates are rounded away."
        cause = names.variables([Role.UPDATE.named(path) for path in paths])
        yield diagnosis("warning", "update-ratio", cause, message, fix)
