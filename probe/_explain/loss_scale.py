"""Find a step's loss scales, Keras's or hand-written, and replay it at others."""

from __future__ import annotations

import math
from dataclasses import dataclass

import tensorflow as tf

from probe._explain import harm
from probe._explain.kernels import to_numpy
from probe._explain.location import source_line
from probe._explain.program import Value, upstream
from probe._explain.replay import Outcome, Replayer
from probe._explain.step import Factor, Objective, Step, Variable
from probe._findings.finding import Finding

# A smaller factor is taken for a loss weight.
SMALLEST_HAND_SCALE = 100.0
_HALVINGS_A_TRY = 4


@dataclass(frozen=True)
class Scale:
    """A loss scale, held in a Keras optimizer's `variable` or else applied by `factor`."""

    value: float
    variable: Variable | None = None
    factor: Factor | None = None


def place(step: Step, objective: Objective | None = None) -> str:
    objective = objective or next(iter(step.objectives), None)
    line = source_line(objective.target.node.op) if objective else ""
    gradients = [g.values for g in step.applied if g.values]
    if objective and not objective.factors and gradients:
        line = source_line(gradients[0].node.op) or line
    return ", ".join(filter(None, ["the training step", line]))


def scale_factors(objective: Objective, outcome: Outcome) -> dict[Factor, float]:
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


def find_scales(replayer: Replayer, reference: Outcome) -> list[Scale]:
    step = replayer.step
    variables = [v for scaler in step.scalers if (v := step.variable(scaler.variable))]
    scales = [Scale(float(replayer.start_of(v)), variable=v) for v in variables]
    handles = {variable.parameter for variable in variables}
    for objective in step.objectives:
        for factor, size in scale_factors(objective, reference).items():
            if not handles & upstream([factor.value]):
                scales.append(Scale(size, factor=factor))
    return scales


def restart_collapsed(replayer: Replayer) -> tuple[Replayer, list[Finding]]:
    """At a scale near zero everything underflows, which hides what drove the scale there."""
    step, findings = replayer.step, []
    for scaler in step.scalers:
        variable = step.variable(scaler.variable)
        if variable and (now := float(variable.start)) < 1 <= scaler.initial:
            replayer = replayer.changed(
                {variable: tf.constant(scaler.initial, variable.start.dtype)}
            )
            message = (
                f"The loss scale has fallen from {scaler.initial:,.0f} to {now:.2g}: step after "
                "step was skipped for non-finite gradients. The step was replayed from the "
                "starting scale."
            )
            fix = "remove what makes the gradients non-finite, then restart with a new optimizer."
            findings.append(
                Finding("error", "loss-scale-collapsed", f"optimizer {scaler.name}", message, fix)
            )
    return replayer, findings


def lowered(replayer: Replayer, scales: list[Scale], halvings: int) -> Replayer:
    starts: dict[Variable, tf.Tensor] = {}
    forced: dict[Value, tf.Tensor] = {}
    for scale in scales:
        size = max(scale.value / 2**halvings, min(scale.value, 1.0))
        if scale.variable:
            starts[scale.variable] = tf.constant(size, scale.variable.start.dtype)
        elif scale.factor:
            value = scale.factor.value
            size = 1 / size if scale.factor.divides else size
            # A 16-bit factor is cast down by the op that reads it.
            dtype = tf.float64 if value.dtype == tf.float64 else tf.float32
            forced[value] = tf.constant(size, dtype, value.shape)
    return replayer.changed(starts, forced)


def back_off(
    replayer: Replayer, scales: list[Scale], native: Outcome
) -> tuple[Replayer, Outcome, list[Finding]]:
    """Gradients overflow: go on at a lower scale at which they do not, or else at 1."""
    step = replayer.step
    largest = max(scales, key=lambda scale: scale.value)
    most = math.ceil(math.log2(largest.value))
    for halvings in [*range(_HALVINGS_A_TRY, most, max(_HALVINGS_A_TRY, most // 4)), most]:
        trial = lowered(replayer, scales, halvings)
        outcome = trial.run("trying a lower loss scale", step.halves)
        spoiled = harm.non_finite(harm.measure(step, outcome))
        if not spoiled or harm.LOSS in spoiled:
            break
    if spoiled:
        # At 1, no overflow that the scale alone causes can be mistaken for the fault.
        trial = lowered(replayer, scales, most)
        return (
            trial,
            outcome if halvings == most else trial.run("replaying unscaled", step.halves),
            [],
        )
    safe = max(largest.value / 2**halvings, 1.0)
    message = f"Gradients overflow at loss scale {largest.value:,.0f}, and not at {safe:,.0f}."
    if harm.newly_non_finite(replayer, native):
        message += " Nothing skips the step, so the inf reaches the variables."
    elif largest.factor and _is_constant(largest.factor.value):
        message += " The scale is fixed, so it will not come down."
    else:
        message += " This step is skipped, which is routine for a dynamic loss scale."
        finding = Finding("note", "routine-overflow", place(step), message, "")
        return trial, outcome, [finding]
    fix = f"use a scale of {safe:,.0f} or less, or a dynamic one (LossScaleOptimizer)."
    finding = Finding("error", "loss-scale-too-high", place(step), message, fix)
    return trial, outcome, [finding]


def _is_constant(value: Value) -> bool:
    return all(v.parents or v.node.type == "Const" for v in upstream([value]))
