"""Findings about formats of 8 bits and fewer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probe._analysis.rounding import LayerError
from probe._analysis.survey import Survey
from probe._analysis.thresholds import CLIPPED_TIMES
from probe._core.roles import path_of
from probe._core.text import counted, listing, number
from probe._findings.finding import Finding, diagnosis, sentences
from probe._findings.parts import Cause

_NAMED = 8
_TENSORS = {"inputs": "input", "kernel": "kernel", "outputs_grad": "output's gradient"}


def keep_wider(survey: Survey) -> Iterator[Finding]:
    layers = survey.rounding.layers()
    odd = [row for row in layers if row.stands_out_in]
    costly = sorted((row for row in layers if row.is_costly), key=lambda row: -row.cost)
    if not (named := list(dict.fromkeys(row.layer for row in odd + costly))):
        return
    target = survey.run.target_title
    why = sentences(
        f"{counted(len(named), 'layer')} of {len(layers):,} should stay wider than {target}.",
        f"The error stands out in {listing(list(map(_error, odd)), _NAMED)}." * bool(odd),
        f"{sum(row.cost for row in costly):.0%} of what rounding is predicted to do to the loss "
        f"comes from {listing([row.layer for row in costly], _NAMED)}." * bool(costly),
    )
    fix = f"leave {'those layers' if named[1:] else 'that layer'} in 16 bits when you quantise."
    yield diagnosis("note", "keep-wider", Cause(layer=named[0]), why, fix)


def _error(row: LayerError) -> str:
    column = row.stands_out_in
    return f"{row.layer} ({row.errors[column]:.1%} in its {column.replace('_', ' ')})"


def float8_clipping(survey: Survey) -> Iterator[Finding]:
    run, clipped = survey.run, []
    for name in run.fullness_names:
        fullness = np.where(run.applied, run.track(name).max_abs, 0)
        if len(steps := np.flatnonzero(fullness >= CLIPPED_TIMES)):
            clipped.append((steps, float(fullness[steps[0]]), *path_of(name).rpartition("/")[::2]))
    if not clipped:
        return
    # A leap in a layer's input goes on to the gradients, and to the layers after it.
    steps, times, layer, tensor = min(clipped, key=lambda c: (c[0][0], c[3] == "outputs_grad"))
    step, others = (
        survey.step(steps[0]),
        list(dict.fromkeys(c[2] for c in clipped if c[2] != layer)),
    )
    when = np.unique(np.concatenate([c[0] for c in clipped]))
    why = sentences(
        f"Keras's float8 clipped values in silence at step {step:,}: the "
        f"{_TENSORS.get(tensor, tensor)} of {layer} reached {number(times)} times the most that "
        "its scale could hold. The scale follows the data two steps late, and no inf shows what "
        "it cuts off.",
        f"It clipped in {listing(others)} too." * bool(others),
        f"That happened at {counted(len(when), 'step')}, the last being step "
        f"{survey.step(when[-1]):,}." * (len(when) > 1),
    )
    fix = "normalise or clip what leaps, warm the learning rate up, or do not quantise that layer."
    yield diagnosis("warning", "float8-clipping", Cause(layer=layer), why, fix, step=step)
