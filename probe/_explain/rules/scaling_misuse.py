"""Check that the gradients given to the optimizer are those of the unscaled loss."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from probe._analysis.thresholds import SMALLEST_HAND_SCALE
from probe._core.text import number
from probe._explain.examination import Examination
from probe._explain.replay import measures
from probe._explain.replay.replayer import Replayer, Result
from probe._explain.rules.loss_scale import place
from probe._explain.search.scales import scale_factors
from probe._explain.trace.program import Value, downstream, upstream
from probe._explain.trace.step import Gradient, Objective, Step
from probe._findings.finding import Finding, Severity, diagnosis
from probe._tf.private.loss_scales import LossScale

_CLIPPING = {"Minimum", "Maximum", "ClipByValue", "L2Loss", "Sqrt", "Rsqrt", "EuclideanNorm"}
_COPIES = {"Identity", "IdentityN", "Placeholder"}
_PROBE_RATIO = 4.0
_FAR_OFF = 10.0
_WORDING = {
    "forgotten": (
        "The gradients are divided by the loss scale, but the loss was never multiplied by it.",
        "take the gradient of the scaled loss: call optimizer.scale_loss(loss) inside the tape.",
    ),
    "doubled": (
        "The loss is scaled twice, and the gradients are unscaled once.",
        "scale the loss once.",
    ),
    "unscaled-twice": (
        "The loss is scaled once, and the gradients are unscaled twice.",
        "unscale once. Keras 3's optimizers do it themselves, inside apply.",
    ),
    "not-unscaled": (
        "The loss is scaled, and the gradients are never unscaled.",
        "divide the gradients by the scale (get_unscaled_gradients in Keras 2), or give them to "
        "the optimizer that scaled the loss.",
    ),
    "clipped": (
        "The gradients are clipped while still scaled, and unscaled afterwards.",
        "clip after unscaling: set clipnorm, global_clipnorm or clipvalue on the inner optimizer.",
    ),
    "partial": (
        "Only part of the loss is scaled, and all of the gradient is unscaled.",
        "add up every term first, then scale the total.",
    ),
    "unused": (
        "The optimizer has a loss scale, but the step never applies it.",
        "call get_scaled_loss inside the tape, and get_unscaled_gradients after it.",
    ),
}


@dataclass
class _Route:
    """An objective's gradients, from the tape to the optimizer."""

    taped: list[Gradient]
    applied: list[Gradient]
    is_direct: bool  # nothing but these gradients goes into what is applied
    clips_first: bool


def misused_scale(exam: Examination) -> list[Finding]:
    step, replayer = exam.step, exam.restarted
    if all(_is_by_the_book(step, objective) for objective in step.objectives):
        return []
    # In float32 no scale overflows, and a power of two changes nothing.
    reference = replayer.run(
        "checking the loss scaling", watch=step.applied_values, until="gradients"
    )
    findings = [_vary_scale(replayer, reference, scaler) for scaler in step.scalers]
    if not any(findings):
        findings = [_compare_factors(step, reference, objective) for objective in step.objectives]
    return list(dict.fromkeys(filter(None, findings)))


def _is_by_the_book(step: Step, objective: Objective) -> bool:
    """Keras alone scales this loss, once, and unscales its gradients. That needs no replay."""
    scaled = [factor.node for factor in objective.factors]
    behind = {value.node for value in upstream([objective.target])}
    products = [node for node in behind if node.origin.scales_loss and node.type == "Mul"]
    if scaled != products or len(scaled) != len(step.scalers) or len(step.objectives) > 1:
        return False
    taped = {gradient.values for gradient in objective.gradients if gradient.values}
    applied = upstream(g.values for g in step.applied if g.values)
    between = {value.node for value in downstream(taped) & applied - taped}
    outside = [n for n in between if not n.origin.optimizer and n.type not in _COPIES]
    expected = len(taped) * sum(not scaler.unscales_itself for scaler in step.scalers)
    return len(outside) == expected and all(node.origin.unscales for node in outside)


def _vary_scale(replayer: Replayer, reference: Result, scaler: LossScale) -> Finding | None:
    step = replayer.step
    variable = step.variable(scaler.variable)
    if variable is None or not step.objectives:
        return None
    scale = replayer.start_of(variable)
    varied = replayer.changed({variable: scale * _PROBE_RATIO}).run(
        "varying the loss scale", watch=step.applied_values, until="gradients"
    )
    reached = downstream([variable.parameter])
    is_used = any(objective.target in reached for objective in step.objectives)
    for objective in step.objectives:
        route = _route(step, objective)
        taped = _growth(route.taped, varied, reference)
        applied = _growth(route.applied, varied, reference) if route.is_direct else None
        if taped is None:
            continue
        if applied is None and scaler.unscales_itself:
            # The update waits for more batches; the tape alone shows whether the loss is scaled.
            applied = taped - 1 if not is_used or taped > 1.5 else None
        if applied is None or abs(applied) < 0.01:
            if not is_used and not scaler.unscales_itself:
                return _finding(step, objective, "unused", "", "warning")
            continue
        if applied > 0:
            kind = "doubled" if taped > 1.5 else "not-unscaled"
        elif taped < 0.99:
            kind = "forgotten" if abs(taped) < 1e-6 else "partial"
        else:
            kind = "clipped" if route.clips_first else "unscaled-twice"
        effect = f"At a scale of {number(float(scale))}, "
        if kind in ("clipped", "partial"):
            effect += (
                f"what is applied shrinks {_PROBE_RATIO**-applied:.2g} times if the scale grows 4."
            )
        else:
            effect += f"what is applied is {_times(float(scale) ** round(applied))}."
        return _finding(step, objective, kind, effect)
    return None


def _compare_factors(step: Step, reference: Result, objective: Objective) -> Finding | None:
    route = _route(step, objective)
    taped, applied = _flat(route.taped, reference), _flat(route.applied, reference)
    if objective.is_seeded or not route.is_direct or taped is None or applied is None:
        return None
    sizes = scale_factors(objective, reference)
    behind = {value.node for value in upstream([objective.target])}
    keras_products = {n for n in behind if n.origin.scales_loss and n.type == "Mul"}
    if keras_products - {factor.node for factor in sizes}:
        return None  # Keras scaled something deeper inside the loss.
    scale, unscaling = math.prod(sizes.values()), measures.norm([applied]) / measures.norm([taped])
    net = scale * unscaling
    is_certain = objective.is_returned or bool(step.scalers)
    cosine = (
        float(np.dot(taped.astype(float), applied))
        / measures.norm([taped])
        / measures.norm([applied])
    )
    is_multiple = cosine > 0.999 and not route.clips_first and not _clips(route)
    if sizes and net > _FAR_OFF:
        kind = "doubled" if len(sizes) > 1 and unscaling < 1 / _FAR_OFF else "not-unscaled"
    elif sizes and net < 1 / _FAR_OFF and route.clips_first:
        kind = "clipped"
    elif sizes and is_multiple and math.isclose(net * scale, 1, rel_tol=0.01) and scale > 1:
        kind = "unscaled-twice"
    elif not sizes and is_multiple and is_certain and _is_a_scale(step, objective, 1 / net):
        kind = "forgotten"
    else:
        return None
    effect = f"What is applied is {_times(net)}."
    return _finding(step, objective, kind, effect, "error" if is_certain else "warning")


def _is_a_scale(step: Step, objective: Objective, divisor: float) -> bool:
    """Whether gradients divided by `divisor` were unscaled, rather than averaged."""
    if any(math.isclose(divisor, scaler.initial, rel_tol=0.01) for scaler in step.scalers):
        return divisor > 1.5 and (objective.is_returned or not objective.factors)
    is_summed = objective.loss.node.type == "Sum" or objective.target.shape.num_elements() != 1
    return divisor >= SMALLEST_HAND_SCALE and objective.is_returned and not is_summed


def _route(step: Step, objective: Objective) -> _Route:
    taped = {g.variable: g for g in objective.gradients if g.values}
    starts = {g.values for g in taped.values() if g.values}
    reached = downstream(starts)
    applied = {g.variable: g for g in step.applied if g.variable in taped and g.values in reached}
    ends = [g.values for g in applied.values() if g.values]
    feeding = upstream(ends, through=lambda value: value not in starts)
    strangers = {g.values for g in step.gradients} - starts
    strangers |= {v.parameter for v in step.variables if v.start.shape.rank}
    before_unscaling = downstream(starts, through=lambda v: v in starts or not _rescales(v))
    return _Route(
        [taped[variable] for variable in applied] or list(taped.values()),
        list(applied.values()),
        is_direct=bool(applied) and not feeding & strangers,
        clips_first=any(
            value.node.type in _CLIPPING for value in feeding & before_unscaling - starts
        ),
    )


def _rescales(value: Value) -> bool:
    node = value.node
    return node.type in ("Mul", "RealDiv") and node.inputs[0] is not node.inputs[1]


def _clips(route: _Route) -> bool:
    starts = {g.values for g in route.taped if g.values}
    between = downstream(starts) & upstream(g.values for g in route.applied if g.values)
    return any(value.node.type in _CLIPPING for value in between - starts)


def _flat(gradients: list[Gradient], outcome: Result) -> np.ndarray | None:
    """The gradients as one vector, if all were computed and it has a direction."""
    arrays = [measures.dense(outcome, gradient) for gradient in gradients]
    known = [array.ravel() for array in arrays if array is not None]
    is_usable = len(known) == len(arrays) and 0 < measures.norm(known) < math.inf
    return np.concatenate(known) if is_usable else None


def _growth(gradients: list[Gradient], varied: Result, reference: Result) -> float | None:
    """The power of the loss scale that the gradients are proportional to."""
    after, before = _flat(gradients, varied), _flat(gradients, reference)
    if after is None or before is None:
        return None
    return math.log(measures.norm([after]) / measures.norm([before]), _PROBE_RATIO)


def _times(ratio: float) -> str:
    return f"{number(max(ratio, 1 / ratio))} times too {'large' if ratio > 1 else 'small'}"


def _finding(
    step: Step, objective: Objective, kind: str, effect: str, severity: Severity = "error"
) -> Finding:
    message, fix = _WORDING[kind]
    return diagnosis(
        severity, f"loss-scale-{kind}", place(step, objective), f"{message} {effect}".strip(), fix
    )
