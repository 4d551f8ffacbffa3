"""Where two runs' gradients part."""

from __future__ import annotations

import math
import numbers
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probe._analysis import names
from probe._analysis.cast import ENERGY
from probe._analysis.matching import match
from probe._analysis.reading import usable_scale, with_progress
from probe._analysis.thresholds import (
    BIAS_NOISE,
    ESTIMATED_NORM_ERROR,
    ESTIMATED_NORM_VALUES,
    NORM_ERROR,
)
from probe._core.record import EXPONENTS
from probe._core.roles import Role, is_scaled, role_of
from probe._core.stats import History
from probe._core.text import counted, number, printable, table
from probe._storage.run_data import RunData

_ROWS_SHOWN = 30


@dataclass(frozen=True)
class Difference:
    """One tensor in both runs. `step` is where they first part; None if they never do.

    The figures are unscaled, b's over a's, at that step or else at the first one compared.
    `norm_ratio` is estimated from the exponents if either run is of format version 1.
    """

    name: str
    name_b: str
    step: int | None
    reason: str
    largest_ratio: float
    norm_ratio: float
    zeros: tuple[float, float]
    """The share of zeros in each."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """`step` is the first at which any gradient parts, or None. `tensors` go earliest first."""

    step: int | None
    steps_compared: int
    tolerance: float
    tensors: tuple[Difference, ...]
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return _describe(self)


class _Measures(NamedTuple):
    present: np.ndarray
    nonfinite: np.ndarray
    largest: np.ndarray
    norm: np.ndarray
    zeros: np.ndarray
    values: np.ndarray


def compare_runs(a: RunData, b: RunData, tolerance: float) -> Comparison:
    if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a number from 0 up, such as 0.1, not {tolerance!r}")
    steps, in_a, in_b = np.intersect1d(a.steps, b.steps, return_indices=True)
    if not len(steps):  # one optimizer had trained for longer, so go by their starts
        moved = b.steps - b.first_step + a.first_step
        steps, in_a, in_b = np.intersect1d(a.steps, moved, return_indices=True)
    if not len(steps):
        raise ValueError(f"the runs share no step: a has {_span(a)}, and b has {_span(b)}")
    pairs = match(a.names, b.names, lambda n: _size(a, n), lambda n: _size(b, n))
    if not any(map(is_scaled, pairs)):
        raise ValueError(
            f"the runs share no gradient, by name or by size: a has {a.names[:3]}, "
            f"and b has {b.names[:3]}"
        )

    # If one run has no norms, both are estimated, so that the estimates' errors cancel.
    is_estimate, differences = not (a.has_norms and b.has_norms), []
    floor, largest = np.zeros((2, len(steps)))
    for name in with_progress(list(pairs), "comparing", a):
        ours = _measure(a, name, in_a, is_estimate)
        theirs = _measure(b, pairs[name], in_b, is_estimate)
        is_noise = (np.maximum(ours.largest, theirs.largest) < floor) & names.is_bias(name)
        differences.append(
            _differ(name, pairs[name], ours, theirs, steps, is_noise, tolerance, is_estimate)
        )
        if role_of(name) is Role.GRADIENT:
            # Far below the rest, a bias's gradient is rounding noise.
            np.maximum(largest, ours.largest, out=largest)
            floor = BIAS_NOISE * largest
    differences.sort(key=_rank)
    first = next((d.step for d in differences if is_scaled(d.name)), None)
    return Comparison(
        first,
        len(steps),
        float(tolerance),
        tuple(differences),
        _unmatched(a, set(pairs), b),
        _unmatched(b, set(pairs.values()), a),
        tuple(_notes(a, b, in_a, in_b, first, tolerance)),
    )


def _span(run: RunData) -> str:
    return f"steps {run.steps[0]:,} to {run.steps[-1]:,}" if len(run.steps) else "none"


def _size(run: RunData, name: str) -> int:
    return int(run.track(name).size.max(initial=0))


def _unmatched(run: RunData, matched: set[str], other: RunData) -> tuple[str, ...]:
    """Taps are left out if the other run has none."""
    roles = {Role.GRADIENT, *map(role_of, other.names)}
    return tuple(n for n in run.names if n not in matched and role_of(n) in roles)


def _measure(run: RunData, name: str, chosen: np.ndarray, is_estimate: bool) -> _Measures:
    track = run.track(name)
    scale = usable_scale(run) if is_scaled(name) else 1.0
    measures = _Measures(
        track.present,
        track.nans + track.infs > 0,
        track.max_abs / scale,
        (_estimated_norm(track.history()) if is_estimate else track.norm) / scale,
        track.zeros / np.maximum(track.size, 1),
        track.size - track.zeros,
    )
    return _Measures(*(column[chosen] for column in measures))


def _estimated_norm(history: History) -> np.ndarray:
    """Knowing the largest value makes a scalar's norm exact."""
    top = np.clip(np.frexp(history.max_abs)[1] - 1, EXPONENTS[0], EXPONENTS[-1]) - EXPONENTS[0]
    rest = np.einsum("sb,b->s", history.histogram, ENERGY) - ENERGY[top] * (history.max_abs > 0)
    return np.hypot(np.sqrt(np.maximum(rest, 0)), history.max_abs)


def _ratio(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(ours == theirs, 1.0, theirs / ours)


def _differ(
    name: str,
    name_b: str,
    ours: _Measures,
    theirs: _Measures,
    steps: np.ndarray,
    is_noise: np.ndarray,
    tolerance: float,
    is_estimate: bool,
) -> Difference:
    largest, norm = _ratio(ours.largest, theirs.largest), _ratio(ours.norm, theirs.norm)
    values = np.minimum(ours.values, theirs.values)
    judged = ~(is_noise | ours.nonfinite | theirs.nonfinite)

    def is_far(ratio: np.ndarray, margin: float) -> np.ndarray:
        return judged & ((ratio > 1 + margin) | (ratio < 1 / (1 + margin)))

    is_norm_far = is_far(norm, tolerance + (ESTIMATED_NORM_ERROR if is_estimate else NORM_ERROR))
    if is_estimate:
        is_norm_far &= values >= ESTIMATED_NORM_VALUES
    reasons = {
        "missing in a": theirs.present & ~ours.present,
        "missing in b": ours.present & ~theirs.present,
        "non-finite in a": ours.nonfinite & ~theirs.nonfinite,
        "non-finite in b": theirs.nonfinite & ~ours.nonfinite,
        "all zero in a": judged & (ours.largest == 0) & (theirs.largest > 0),
        "all zero in b": judged & (theirs.largest == 0) & (ours.largest > 0),
        "size": is_far(largest, tolerance) | is_norm_far,
        "zeros": judged & (np.abs(ours.zeros - theirs.zeros) > tolerance),
    }
    parted = np.any(list(reasons.values()), axis=0)
    at = int(np.argmax(parted))
    return Difference(
        name,
        name_b,
        int(steps[at]) if parted[at] else None,
        next((reason for reason, mask in reasons.items() if mask[at]), ""),
        float(largest[at]),
        float(norm[at]),
        (float(ours.zeros[at]), float(theirs.zeros[at])),
    )


def _rank(difference: Difference) -> tuple[float, bool, float]:
    ratios = (difference.largest_ratio, difference.norm_ratio)
    distance = max(abs(math.log(ratio)) if ratio else math.inf for ratio in ratios)
    step = math.inf if difference.step is None else difference.step
    return step, difference.reason in ("size", "zeros"), -distance


def _notes(
    a: RunData, b: RunData, in_a: np.ndarray, in_b: np.ndarray, first: int | None, tolerance: float
) -> list[str]:
    notes, steps = [], a.steps[in_a]
    ours, theirs = a.loss[in_a], b.loss[in_b]
    known = ~np.isnan(ours) & ~np.isnan(theirs)
    apart = np.flatnonzero(known & ~np.isclose(ours, theirs, rtol=tolerance, atol=0))
    if len(apart):
        at = apart[0]
        notes.append(
            f"The losses part at step {steps[at]:,}: {number(ours[at])} in a, "
            f"{number(theirs[at])} in b."
        )
    if first == 0 and not (a.nonfinite_gradient[0] or b.nonfinite_gradient[0]):
        notes.append(
            "No update comes before step 0, so if the weights and the batch were the same, the "
            "loss, its scaling or the precision differs."
        )
    alone = np.flatnonzero(a.applied[in_a] != b.applied[in_b])
    if len(alone) and first is not None and steps[alone[0]] <= first:
        side = "b" if a.applied[in_a[alone[0]]] else "a"
        notes.append(
            f"Only {side} skipped step {steps[alone[0]]:,}, so the weights differ from there on. "
            "A lower starting loss scale would keep the runs in step."
        )
    return notes


def _describe(comparison: Comparison) -> str:
    steps, tensors = counted(comparison.steps_compared, "step"), comparison.tensors
    gradients = [d for d in tensors if is_scaled(d.name)]
    if comparison.step is None:
        lines = [f"The gradients agree to within {comparison.tolerance * 100:g}% over {steps}."]
    else:
        first, together = gradients[0], sum(d.step == comparison.step for d in gradients)
        how = {
            "size": f"whose largest value in b is {_times(first.largest_ratio)} that in a, and "
            f"whose norm is {_times(first.norm_ratio)}",
            "zeros": f"which is {first.zeros[0]:.0%} zeros in a and {first.zeros[1]:.0%} in b",
        }.get(first.reason, f"which is {first.reason}")
        lines = [
            f"The gradients first part at step {comparison.step:,}, in {together:,} of "
            f"{counted(len(gradients), 'tensor')}. The furthest apart is {first.name}, {how}."
        ]
    lines += comparison.notes
    for side, alone in (("a", comparison.only_in_a), ("b", comparison.only_in_b)):
        if alone:
            lines.append(f"Only in {side}: {', '.join(alone[:5])}{', ...' * (len(alone) > 5)}.")
    rows = [["tensor (as in a)", "parts at", "how", "max b/a", "norm b/a", "zeros a", "zeros b"]]
    rows += [
        [
            d.name,
            "-" if d.step is None else f"{d.step:,}",
            d.reason,
            f"{d.largest_ratio:.3g}",
            f"{d.norm_ratio:.3g}",
            *(f"{zeros:.0%}" for zeros in d.zeros),
        ]
        for d in tensors[:_ROWS_SHOWN]
    ]
    rest = f"\nand {len(tensors) - _ROWS_SHOWN:,} more" * (len(tensors) > _ROWS_SHOWN)
    text = "\n".join(textwrap.fill(printable(line), 100) for line in lines)
    return f"{text}\n\n{table(rows, '<><>>>>')}{rest}"


def _times(ratio: float) -> str:
    return f"{ratio:.3g} times"
