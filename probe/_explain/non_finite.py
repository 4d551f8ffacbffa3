"""Explain a loss, gradient or update that is inf or NaN."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

from probe._explain import harm
from probe._explain.blame import accuse, find_culprits
from probe._explain.kernels import to_numpy
from probe._explain.location import forward_of, op_name, where
from probe._explain.program import Node, upstream
from probe._explain.replay import Outcome, Replayer
from probe._explain.step import Step
from probe._explain.suspects import inspect
from probe._explain.taint import Taint, Tracker
from probe._findings.finding import Finding

_FLOOR = "add a small constant to its argument, or clamp it away from 0."
_DIVISION = "add a small constant to the divisor, or use tf.math.divide_no_nan."
_FIXES = {
    **dict.fromkeys(["Sqrt", "Rsqrt", "Log", "Log1p", "Pow", "EuclideanNorm"], _FLOOR),
    **dict.fromkeys(["RealDiv", "Div", "Reciprocal"], _DIVISION),
    **dict.fromkeys(["Acos", "Asin", "Atanh"], "clip its argument to just inside -1 and 1."),
    "Exp": "clamp its argument, or subtract the maximum first as softmax does.",
    "Const": "use a large finite constant.",
    "Mean": "do not average an empty tensor.",
}
_DIVERGED = 1e12
_STAND_IN_STDDEV = 0.05


def replace_spoiled_variables(replayer: Replayer) -> tuple[Replayer, list[Finding]]:
    """Weights that are already inf or NaN hide the cause, so replay with stand-ins for them."""
    rng = np.random.default_rng(0)
    starts = {}
    for variable in replayer.step.variables:
        if not (variable.trainable or variable.owner) or not variable.start.dtype.is_floating:
            continue
        array = to_numpy(variable.start)
        may_be_mask = not variable.trainable and variable.owner == "layer"
        spoiled = np.isnan(array) if may_be_mask else ~np.isfinite(array)
        if spoiled.any():
            stand_in = rng.normal(0, _STAND_IN_STDDEV, array.shape) * variable.trainable
            repaired = np.where(spoiled, stand_in, array).astype(array.dtype)
            starts[variable] = tf.cast(repaired, variable.start.dtype)
    if not starts:
        return replayer, []
    first = min(starts, key=lambda variable: not variable.trainable)
    finding = Finding(
        "error",
        "non-finite-variable",
        f"variable {first.name}",
        f"{len(starts)} of the step's variables hold inf or NaN before it starts, so an earlier "
        "step did the damage. The step was replayed with small finite values in their place.",
        "restart from a finite checkpoint, and explain the first step that goes non-finite.",
    )
    return replayer.changed(starts), [finding]


def is_spoiled(step: Step, outcome: Outcome) -> bool:
    return bool(harm.non_finite(harm.measure(step, outcome)))


def explain_gradients(replayer: Replayer, native: Outcome) -> list[Finding]:
    """The loss or a gradient is not finite."""
    step = replayer.step
    measures = harm.measure(step, native)
    # A non-finite loss has its own cause, whatever else may spoil the gradients later.
    is_forward = harm.LOSS in harm.non_finite(measures)
    results = step.losses if is_forward else [v for g in step.gradients for v in g.parts]

    def spoiled(outcome: Outcome) -> list[Any]:
        tensors = (tensor for tensor in map(outcome.get, results) if tensor is not None)
        return [tensor for tensor in tensors if not harm.is_finite(to_numpy(tensor))]

    opening = harm.describe_non_finite(measures)
    return _explain(replayer, spoiled, opening, update=False)


def explain_state(replayer: Replayer, native: Outcome) -> list[Finding]:
    """The gradients are finite, and yet the step leaves a variable that is not."""
    name = harm.newly_non_finite(replayer, native)[0].name

    def spoiled(outcome: Outcome) -> list[Any]:
        return [outcome.state[variable] for variable in harm.newly_non_finite(replayer, outcome)]

    opening = f"The gradients are finite, but the step leaves inf or NaN in {name}."
    return _explain(replayer, spoiled, opening, update=True)


def explain_exception(replayer: Replayer, native: Outcome) -> list[Finding]:
    """An op raises as written and not in float32, as when a rounded index is out of range."""
    step, raised = replayer.step, native.raised
    if raised is None or replayer.run("replaying it in float32").raised:
        return []
    damage = inspect(replayer)

    def causes_harm(nodes: Collection[Node]) -> bool:
        return replayer.run("narrowing down the cause", nodes).raised is not None

    culprits = find_culprits(damage, causes_harm, damage)
    culprits = culprits or find_culprits(step.halves, causes_harm)
    opening = f"The step fails, though not in float32: {raised.reason}."
    return [accuse(step, culprits, damage, opening, broken=raised.node)] if culprits else []


def _explain(
    replayer: Replayer, spoiled: Callable[[Outcome], list[Any]], opening: str, *, update: bool
) -> list[Finding]:
    step = replayer.step

    def follow(nodes: Collection[Node]) -> Taint | None:
        tracker = Tracker()
        outcome = replayer.run("following inf and NaN", nodes, observer=tracker, update=update)
        return next(filter(None, map(tracker.of, spoiled(outcome))), None)

    def causes_harm(nodes: Collection[Node]) -> bool:
        return bool(spoiled(replayer.run("narrowing down the cause", nodes, update=update)))

    if causes_harm(()):
        return [_not_precision(step, follow(()), opening)]
    damage = inspect(replayer, update=update)
    culprits = find_culprits(damage, causes_harm, damage)
    culprits = culprits or find_culprits(step.halves, causes_harm)
    if not culprits:
        return [Finding("error", "non-finite", "", opening, "run the step in float32.")]
    taint = follow(culprits)
    broken = (taint.nan_at if taint.maker in culprits else taint.maker) if taint else None
    return [accuse(step, culprits, damage, opening, broken=broken)]


def _not_precision(step: Step, taint: Taint | None, opening: str) -> Finding:
    if taint and (finding := _rounded_beforehand(step, taint, opening)):
        return finding
    opening += " Precision is not the cause: it is so in float32 too."
    if taint is None:
        return Finding("error", "non-finite", "", opening, "check the batch for inf and NaN.")
    maker = taint.maker
    name, place = op_name(step, maker), where(step, maker)
    if taint.was_given:
        message = f"{opening} {name} is given inf or NaN by the batch or by a variable."
        return Finding("error", "non-finite-input", place, message, "clean the data.")
    message = f"{opening} {name} is the first to give {'NaN' if taint.nan_at is maker else 'inf'}"
    if taint.nan_at and taint.nan_at is not maker:
        message += f", which {op_name(step, taint.nan_at)} turns into NaN"
    message += "."
    fix = _FIXES.get(forward_of(step, maker).type, "keep its inputs inside the op's domain.")
    if taint.largest_input > _DIVERGED:
        message += f" Its inputs reach {taint.largest_input:.2g}: training has diverged."
        fix = "lower the learning rate, or clip the gradients."
    elif taint.nan_at and taint.nan_at.origin.backward and not maker.origin.backward:
        fix += " Discarding the result, as tf.where does, is not enough: its gradient is 0 * inf."
    return Finding("error", "non-finite", place, message, fix)


def _rounded_beforehand(step: Step, taint: Taint, opening: str) -> Finding | None:
    """A replay in float32 cannot undo a cast that was made before the step."""
    feeding = upstream(taint.maker.inputs) if taint.was_given else set()
    for index, (parameter, tensor) in enumerate(step.inputs.items()):
        if parameter in feeding and parameter.dtype == tf.float16 and np.isinf(tensor).any():
            is_batch = index < len(step.trace.arguments)
            source = "the batch" if is_batch else "a tensor that was made before the step"
            message = (
                f"{opening} {op_name(step, taint.maker)} is given inf by {source}. That is "
                "float16, in which anything past 65,504 became inf."
            )
            if is_batch:
                kind, fix = "non-finite-input", "keep the data in float32, and normalise it."
            else:
                kind, fix = (
                    "constant-lost",
                    'give that layer dtype="float32", or use smaller values.',
                )
            return Finding("error", kind, where(step, taint.maker), message, fix)
    return None
