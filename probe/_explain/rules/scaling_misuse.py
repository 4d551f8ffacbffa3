"""Check that the gradients given to the optimizer are those of the unscaled loss."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from probe._explain.engine import measures
from probe._explain.engine.replayer import Replayer, Result
from probe._explain.engine.scales import scale_factors
from probe._explain.evidence.examination import Examination
from probe._explain.limits import SMALLEST_HAND_SCALE
from probe._explain.program.graph import Node, Value, downstream, upstream
from probe._explain.program.step import Gradient, Objective, Scaler, Step
from probe._explain.program.traits import Does
from probe._explain.rules.diagnosis import Diagnosis, advice
from probe._explain.rules.loss_scale import place
from probe._explain.wording.phrase import Phrase, say
from probe._findings.kinds import Severity

_CLIPPING = Does.CLAMPS | Does.ROOTS | Does.MEASURES_NORM
_VARIED_BY = 4.0
_FAR_OFF = 10.0


class _Route(NamedTuple):
    """An objective's gradients, from the tape to the optimizer."""

    taped: list[Gradient]
    applied: list[Gradient]
    is_direct: bool  # nothing but these gradients goes into what is applied
    clips: bool
    clips_first: bool


def misused_scale(exam: Examination) -> list[Diagnosis]:
    step = exam.step
    if all(_is_by_the_book(step, objective) for objective in step.objectives):
        return []
    # In float32 no scale overflows, and a power of two changes nothing.
    reference = _with_applied(exam.given)
    found = [_vary_scale(exam.given, reference, scaler) for scaler in step.scalers]
    if not any(found):
        found = [_compare_factors(step, reference, objective) for objective in step.objectives]
    return list({(each.kind, each.at): each for each in found if each}.values())


def _with_applied(replayer: Replayer) -> Result:
    return replayer.run_wide(watch=[value for g in replayer.step.applied for value in g.parts])


def _values(gradients: list[Gradient]) -> set[Value]:
    return {gradient.values for gradient in gradients if gradient.values}


def _scalings(objective: Objective) -> set[Node]:
    """The products that an optimizer's own loss scaling makes."""
    nodes = {value.node for value in upstream([objective.target])}
    return {node for node in nodes if node.origin.scales_loss and node.does(Does.MULTIPLIES)}


def _is_by_the_book(step: Step, objective: Objective) -> bool:
    """Its optimizer alone scales this loss, once, and unscales it. That needs no replay."""
    scaled = {factor.node for factor in objective.factors}
    if (
        scaled != _scalings(objective)
        or len(scaled) != len(step.scalers)
        or len(step.objectives) > 1
    ):
        return False
    taped = _values(objective.gradients)
    between = {value.node for value in downstream(taped) & upstream(_values(step.applied)) - taped}
    outside = [node for node in between if not node.origin.optimizer and not node.does(Does.COPIES)]
    expected = len(taped) * sum(not scaler.unscales_itself for scaler in step.scalers)
    return len(outside) == expected and all(node.origin.unscales for node in outside)


def _vary_scale(replayer: Replayer, reference: Result, scaler: Scaler) -> Diagnosis | None:
    step, variable = replayer.step, scaler.variable
    if variable is None or not step.objectives:
        return None
    scale = float(replayer.start_of(variable))
    start = replayer.kernels.tensor(scale * _VARIED_BY, variable.dtype)
    varied = _with_applied(replayer.but(starts={variable: start}))

    def power(gradients: list[Gradient]) -> float | None:
        """Of the loss scale, that they are in proportion to."""
        after, before = _flat(step, gradients, varied), _flat(step, gradients, reference)
        if after is None or before is None:
            return None
        return math.log(measures.norm([after]) / measures.norm([before]), _VARIED_BY)

    is_used = not downstream([variable.parameter]).isdisjoint(o.target for o in step.objectives)
    for objective in step.objectives:
        route = _route(step, objective)
        taped, applied = power(route.taped), power(route.applied) if route.is_direct else None
        if taped is None:
            continue
        if applied is None and scaler.unscales_itself:
            # The update waits for more batches; the tape alone shows whether the loss is scaled.
            applied = taped - 1 if not is_used or taped > 1.5 else None
        if applied is None or abs(applied) < 0.01:
            if not is_used and not scaler.unscales_itself:
                return _misuse(step, objective, "unused", None, "warning")
            continue
        if applied > 0:
            kind = "doubled" if taped > 1.5 else "not-unscaled"
        elif taped < 0.99:
            kind = "forgotten" if abs(taped) < 1e-6 else "partial"
        else:
            kind = "clipped" if route.clips_first else "unscaled-twice"
        effect = _too(scale ** round(applied))
        if kind in ("clipped", "partial"):
            effect = say("applied_shrinks", times=_VARIED_BY**-applied, varied=_VARIED_BY)
        return _misuse(step, objective, kind, say("at_scale", scale=scale, effect=effect))
    return None


def _compare_factors(step: Step, reference: Result, objective: Objective) -> Diagnosis | None:
    route, sizes = _route(step, objective), scale_factors(step, objective, reference)
    taped, applied = _flat(step, route.taped, reference), _flat(step, route.applied, reference)
    is_deeper = _scalings(objective) - {factor.node for factor in sizes}  # inside the loss
    if objective.is_seeded or not route.is_direct or is_deeper or taped is None or applied is None:
        return None
    before, after, scale = (
        measures.norm([taped]),
        measures.norm([applied]),
        math.prod(sizes.values()),
    )
    net = scale * after / before
    is_certain = objective.is_returned or bool(step.scalers)
    is_multiple = np.dot(taped.astype(float), applied) > 0.999 * before * after and not route.clips
    if sizes and net > _FAR_OFF:
        kind = "doubled" if len(sizes) > 1 and after < before / _FAR_OFF else "not-unscaled"
    elif sizes and net < 1 / _FAR_OFF and route.clips_first:
        kind = "clipped"
    elif sizes and is_multiple and math.isclose(net * scale, 1, rel_tol=0.01) and scale > 1:
        kind = "unscaled-twice"
    elif not sizes and is_multiple and is_certain and _is_a_scale(step, objective, 1 / net):
        kind = "forgotten"
    else:
        return None
    return _misuse(step, objective, kind, _too(net), "error" if is_certain else "warning")


def _is_a_scale(step: Step, objective: Objective, divisor: float) -> bool:
    """Whether gradients divided by `divisor` were unscaled, rather than averaged."""
    if any(math.isclose(divisor, scaler.initial, rel_tol=0.01) for scaler in step.scalers):
        return divisor > 1.5 and (objective.is_returned or not objective.factors)
    is_summed = objective.loss.node.does(Does.SUMS) or objective.target.size != 1
    return divisor >= SMALLEST_HAND_SCALE and objective.is_returned and not is_summed


def _route(step: Step, objective: Objective) -> _Route:
    taped = {g.variable: g for g in objective.gradients if g.values}
    starts = _values(objective.gradients)
    reached = downstream(starts)
    applied = {g.variable: g for g in step.applied if g.variable in taped and g.values in reached}
    feeding = upstream(_values(list(applied.values())), lambda value: value not in starts)
    strangers = _values(step.gradients) - starts
    strangers |= {variable.parameter for variable in step.variables if len(variable.start.shape)}
    clips = {value for value in feeding & reached - starts if value.node.does(_CLIPPING)}

    def is_still_scaled(value: Value) -> bool:
        node = value.node
        rescales = node.does(Does.MULTIPLIES | Does.DIVIDES) and len(set(node.inputs)) > 1
        return value in starts or not rescales

    return _Route(
        [taped[variable] for variable in applied] or list(taped.values()),
        list(applied.values()),
        is_direct=bool(applied) and not feeding & strangers,
        clips=bool(clips),
        clips_first=bool(clips & downstream(starts, is_still_scaled)),
    )


def _flat(step: Step, gradients: list[Gradient], outcome: Result) -> np.ndarray | None:
    """The gradients as one vector, if all were computed and it has a direction."""
    arrays = [measures.dense(step, outcome, gradient) for gradient in gradients]
    known = [array.ravel() for array in arrays if array is not None]
    is_usable = len(known) == len(arrays) and 0 < measures.norm(known) < math.inf
    return np.concatenate(known) if is_usable else None


def _too(ratio: float) -> Phrase:
    return say("applied_large" if ratio > 1 else "applied_small", times=max(ratio, 1 / ratio))


def _misuse(
    step: Step, objective: Objective, how: str, effect: Phrase | None, severity: Severity = "error"
) -> Diagnosis:
    kind = f"loss-scale-{how}"
    return Diagnosis(
        severity, kind, place(step, objective), [say(kind), effect], advice(f"{kind} fix")
    )
