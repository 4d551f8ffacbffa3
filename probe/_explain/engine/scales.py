"""Find a step's loss scales, an optimizer's or hand-written, and replay it at others."""

from __future__ import annotations

import bisect
import math
from typing import NamedTuple

import numpy as np

from probe._explain.engine import measures
from probe._explain.engine.replayer import Replayer, Result
from probe._explain.limits import GOOD_GRADIENT, HARMFUL, SMALLEST_HAND_SCALE, USUAL_SCALE
from probe._explain.program.graph import upstream
from probe._explain.program.step import Factor, Objective, Scaler, Step, Variable
from probe._explain.program.traits import Does

_HALVINGS_A_TRY = 4
_MOST_HALVINGS_UNDER_ONE = 24


class Scale(NamedTuple):
    """A loss scale, held in an optimizer's `variable` or else applied by `factor`."""

    value: float
    variable: Variable | None = None
    factor: Factor | None = None

    @property
    def is_fixed(self) -> bool:
        behind = upstream([self.factor.value]) if self.factor else ()
        return bool(behind) and all(v.parents or v.node.constant for v in behind)


def scale_factors(step: Step, objective: Objective, outcome: Result) -> dict[Factor, float]:
    """Those of an objective's factors that are loss scales, each with its size."""
    scales = {}
    for factor in objective.factors:
        tensor = outcome.get(factor.value)
        size = 0.0 if tensor is None else float(step.framework.kernels.array(tensor).item())
        if 0 < size < math.inf:
            size = 1 / size if factor.node.does(Does.DIVIDES) else size
            is_evident = objective.is_returned or math.log2(size).is_integer()
            if factor.node.origin.scales_loss or (size >= SMALLEST_HAND_SCALE and is_evident):
                scales[factor] = size
    return scales


def find_scales(replayer: Replayer, reference: Result) -> list[Scale]:
    step = replayer.step
    variables = [scaler.variable for scaler in step.scalers if scaler.variable]
    handles = {variable.parameter for variable in variables}
    return [Scale(float(replayer.start_of(v)), variable=v) for v in variables] + [
        Scale(size, factor=factor)
        for objective in step.objectives
        for factor, size in scale_factors(step, objective, reference).items()
        if not handles & upstream([factor.value])
    ]


def collapsed(step: Step) -> list[tuple[Scaler, float]]:
    """The scalers that overflows have driven under 1, each with its scale."""
    now = ((s, float(s.variable.start)) for s in step.scalers if s.variable and not s.is_measured)
    return [(scaler, scale) for scaler, scale in now if scale < 1 <= scaler.initial]


def at_sound_scale(replayer: Replayer) -> Replayer:
    """At a scale near zero everything underflows, which hides what drove the scale there."""
    step = replayer.step

    def at(scaler: Scaler, scale: float) -> Replayer:
        assert scaler.variable
        start = replayer.kernels.tensor(scale, scaler.variable.dtype)
        return replayer.but(starts={scaler.variable: start})

    for scaler, _ in collapsed(step):
        replayer = at(scaler, scaler.initial)
    for scaler in step.scalers:
        if scaler.is_measured and scaler.variable:
            exact = measures.measure(step, at(scaler, 1).run_wide())
            arrays = [a for name in exact if name.kind == "gradient" for a in exact[name]]
            peak = float(np.max([np.abs(array).max(initial=0) for array in arrays], initial=0))
            if 0 < peak * float(scaler.variable.start) < 1:
                is_narrow = any(each.target.dtype == "float16" for each in step.objectives)
                replayer = at(scaler, min(good_scale(peak), USUAL_SCALE if is_narrow else 2.0**100))
    return replayer


def good_scale(largest_gradient: float) -> float:
    return 2.0 ** math.floor(math.log2(GOOD_GRADIENT / largest_gradient))


def rescaled(replayer: Replayer, scales: list[Scale], largest: float) -> Replayer:
    """The largest scale becomes `largest`. The others fall with it, but no further."""
    starts, forced, tensor = {}, {}, replayer.kernels.tensor
    ratio = largest / max(scale.value for scale in scales)
    for scale in scales:
        size = max(scale.value * ratio, min(scale.value, largest, 1.0))
        if scale.variable:
            starts[scale.variable] = tensor(size, scale.variable.dtype)
        elif scale.factor:
            node, value = scale.factor
            size = 1 / size if node.does(Does.DIVIDES) else size
            # The op that reads it casts it down.
            forced[value] = tensor(np.full([1] * len(value.shape or ()), size), "float64")
    return replayer.but(starts=starts, forced=forced)


class Settled(NamedTuple):
    """A replay as written, at the loss scale at which the step is judged.

    `safe` is a lower scale at which gradients that overflowed do not.
    """

    replayer: Replayer
    native: Result
    safe: float | None = None


def attempt(replayer: Replayer, scales: list[Scale], size: float) -> Settled:
    trial = rescaled(replayer, scales, size)
    result = trial.run("trying another loss scale", trial.narrow, keep_state=False)
    return Settled(trial, result, None if measures.is_spoiled(trial.step, result) else size)


def back_off(replayer: Replayer, scales: list[Scale]) -> Settled:
    """Gradients overflow: go on at a lower scale at which they do not, or else at 1."""
    step, largest = replayer.step, max(scale.value for scale in scales)
    most = math.ceil(math.log2(largest))
    for halvings in range(_HALVINGS_A_TRY, most, max(_HALVINGS_A_TRY, most // 4)):
        if (settled := attempt(replayer, scales, largest / 2**halvings)).safe:
            return settled
    # At 1, no overflow that the scale alone causes can be mistaken for the fault.
    unscaled = attempt(replayer, scales, min(largest, 1.0))
    sizes = [2.0**-bits for bits in range(1, 1 + _MOST_HALVINGS_UNDER_ONE)]

    def fits(size: float) -> bool:
        return bool(attempt(replayer, scales, size).safe)

    if unscaled.safe or not any(scale.variable for scale in scales) or not fits(sizes[-1]):
        return unscaled
    settled = attempt(replayer, scales, sizes[bisect.bisect_left(sizes, True, key=fits)])
    exact = measures.measure(step, settled.replayer.run_wide())
    errors = measures.errors(measures.measure(step, settled.native), exact)
    return settled if max(errors.values(), default=0) <= HARMFUL else unscaled
