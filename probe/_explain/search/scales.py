"""Find a step's loss scales, Keras's or hand-written, and replay it at others."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from probe._analysis.thresholds import HARMFUL, SMALLEST_HAND_SCALE
from probe._explain.replay import measures
from probe._explain.replay.replayer import Replayer, Result
from probe._explain.trace.program import Value, upstream
from probe._explain.trace.step import Factor, Objective, Variable
from probe._scaler import rule
from probe._tf.peaks import peaks_of
from probe._tf.private.loss_scales import LossScale
from probe._tf.replay.kernels import to_numpy

_HALVINGS_A_TRY = 4
_LOWEST_TRIED = 2.0**-24


@dataclass(frozen=True)
class Scale:
    """A loss scale, held in a Keras optimizer's `variable` or else applied by `factor`."""

    value: float
    variable: Variable | None = None
    factor: Factor | None = None

    @property
    def is_fixed(self) -> bool:
        behind = upstream([self.factor.value]) if self.factor else ()
        return bool(behind) and all(v.parents or v.node.type == "Const" for v in behind)


def scale_factors(objective: Objective, outcome: Result) -> dict[Factor, float]:
    """Those of an objective's factors that are loss scales, each with its size."""
    scales = {}
    for factor in objective.factors:
        tensor = outcome.get(factor.value)
        size = 0.0 if tensor is None else float(to_numpy(tensor).item())
        if not 0 < size < math.inf:
            continue
        size = 1 / size if factor.divides else size
        is_evident = objective.is_returned or math.log2(size).is_integer()
        if factor.node.origin.scales_loss or (size >= SMALLEST_HAND_SCALE and is_evident):
            scales[factor] = size
    return scales


def find_scales(replayer: Replayer, reference: Result) -> list[Scale]:
    step = replayer.step
    variables = [v for scaler in step.scalers if (v := step.variable(scaler.variable))]
    scales = [Scale(float(replayer.start_of(v)), variable=v) for v in variables]
    handles = {variable.parameter for variable in variables}
    for objective in step.objectives:
        for factor, size in scale_factors(objective, reference).items():
            if not handles & upstream([factor.value]):
                scales.append(Scale(size, factor=factor))
    return scales


def restart_collapsed(replayer: Replayer) -> tuple[Replayer, list[tuple[LossScale, float]]]:
    """At a scale near zero everything underflows, which hides what drove the scale there.

    Gives the scale at which each restarted scaler was found.
    """
    fallen = []
    for scaler in replayer.step.scalers:
        variable = replayer.step.variable(scaler.variable)
        if peaks_of(scaler.optimizer):
            replayer = _at_measured_scale(replayer, variable) if variable else replayer
        elif variable and (now := float(variable.start)) < 1 <= scaler.initial:
            start = tf.constant(scaler.initial, variable.start.dtype)
            replayer = replayer.changed({variable: start})
            fallen.append((scaler, now))
    return replayer, fallen


def _at_measured_scale(replayer: Replayer, variable: Variable) -> Replayer:
    """probe's scaler leaves a scale that is too low within a few steps, so that is no fault."""
    step = replayer.step
    start = tf.constant(1, variable.start.dtype)
    exact = replayer.changed({variable: start}).run("measuring the scale", until="gradients")
    arrays = [array for g in step.gradients if (array := measures.dense(exact, g)) is not None]
    peak = np.max([np.abs(array).max(initial=0) for array in arrays], initial=0)
    if not 0 < peak < math.inf or peak * float(variable.start) >= 1:
        return replayer
    is_narrow = any(objective.target.dtype == tf.float16 for objective in step.objectives)
    bits = min(rule.TARGET - math.ceil(math.log2(peak)), rule.bounds(is_narrow)[1])
    return replayer.changed({variable: start * 2.0**bits})


def rescaled(replayer: Replayer, scales: list[Scale], largest: float) -> Replayer:
    """The largest scale becomes `largest`. The others fall with it, but no further."""
    starts: dict[Variable, tf.Tensor] = {}
    forced: dict[Value, tf.Tensor] = {}
    ratio = largest / max(scale.value for scale in scales)
    for scale in scales:
        size = max(scale.value * ratio, min(scale.value, largest, 1.0))
        if scale.variable:
            starts[scale.variable] = tf.constant(size, scale.variable.start.dtype)
        elif scale.factor:
            value = scale.factor.value
            size = 1 / size if scale.factor.divides else size
            # A 16-bit factor is cast down by the op that reads it.
            dtype = tf.float64 if value.dtype == tf.float64 else tf.float32
            forced[value] = tf.constant(size, dtype, value.shape)
    return replayer.changed(starts, forced)


class Settled(NamedTuple):
    """A replay as written, at the loss scale at which the step is judged.

    `safe` is a lower scale at which gradients that overflowed do not.
    """

    replayer: Replayer
    native: Result
    safe: float | None = None


def back_off(replayer: Replayer, scales: list[Scale]) -> Settled:
    """Gradients overflow: go on at a lower scale at which they do not, or else at 1."""
    step, largest = replayer.step, max(scale.value for scale in scales)

    def attempt(size: float) -> Settled:
        trial = rescaled(replayer, scales, size)
        result = trial.run("trying a lower loss scale", step.halves, keep_state=False)
        return Settled(trial, result, None if measures.is_spoiled(step, result) else size)

    most = math.ceil(math.log2(largest))
    for halvings in range(_HALVINGS_A_TRY, most, max(_HALVINGS_A_TRY, most // 4)):
        if (settled := attempt(largest / 2**halvings)).safe:
            return settled
    # At 1, no overflow that the scale alone causes can be mistaken for the fault.
    unscaled = attempt(min(largest, 1.0))
    if (
        unscaled.safe
        or not any(scale.variable for scale in scales)
        or not attempt(_LOWEST_TRIED).safe
    ):
        return unscaled
    sizes = [2.0**-bits for bits in range(1, 1 - round(math.log2(_LOWEST_TRIED)))]
    size = sizes[bisect.bisect_left(sizes, True, key=lambda size: bool(attempt(size).safe))]
    settled = attempt(size)
    exact = measures.measure(
        step, settled.replayer.run("replaying it in float32", until="gradients")
    )
    errors = measures.errors(measures.measure(step, settled.native), exact)
    return settled if max(errors.values(), default=0) <= HARMFUL else unscaled
