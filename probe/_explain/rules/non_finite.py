"""Explain a loss, gradient or update that is inf or NaN."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from probe._analysis.thresholds import DIVERGED
from probe._explain.examination import Examination
from probe._explain.replay import measures
from probe._explain.replay.kernels import to_numpy
from probe._explain.replay.replayer import Replayer, Result
from probe._explain.rules.accusation import accuse
from probe._explain.rules.compiled import soften_if_xla_hides
from probe._explain.search.blame import blame
from probe._explain.search.suspects import inspect
from probe._explain.search.taint import Taint, Tracker
from probe._explain.trace.location import forward_of, locate, op_name
from probe._explain.trace.program import Node, upstream
from probe._explain.trace.step import Step
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Cause, Harm, Symptom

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


def spoiled_variables(exam: Examination) -> Iterator[Finding]:
    if exam.stand_ins:
        first = min(exam.stand_ins, key=lambda variable: not variable.trainable)
        yield diagnosis(
            "error",
            "non-finite-variable",
            Cause(variables=(first.name,)),
            f"{len(exam.stand_ins)} of the step's variables hold inf or NaN before it starts, "
            "so an earlier step did the damage. The step was replayed with small finite values in "
            "their place.",
            "restart from a finite checkpoint, and explain the first step that goes non-finite.",
        )


def non_finite_gradients(exam: Examination) -> list[Finding]:
    """The loss or a gradient is not finite."""
    if not exam.spoiled:
        return []
    step = exam.step
    # A non-finite loss has its own cause, whatever else may spoil the gradients later.
    is_forward = measures.LOSS in exam.spoiled
    results = step.losses if is_forward else [v for g in step.gradients for v in g.parts]

    def spoiled(outcome: Result) -> list[Any]:
        tensors = (tensor for tensor in map(outcome.get, results) if tensor is not None)
        return [tensor for tensor in tensors if not measures.is_finite(to_numpy(tensor))]

    symptom = measures.describe_non_finite(measures.measure(step, exam.native))
    finding = _explain(exam.replayer, spoiled, symptom, update=False)
    if not exam.is_broken:
        return [dataclasses.replace(finding, severity="warning")]
    return soften_if_xla_hides(exam, [finding])


def non_finite_state(exam: Examination) -> Iterator[Finding]:
    """The gradients are finite, and yet the step leaves a variable that is not."""
    replayer = exam.replayer

    def spoiled(outcome: Result) -> list[Any]:
        return [outcome.state[v] for v in measures.newly_non_finite(replayer, outcome)]

    if exam.ruined and not exam.spoiled:
        seen = f"The gradients are finite, but the step leaves inf or NaN in {exam.ruined[0].name}."
        yield _explain(replayer, spoiled, Symptom(Harm.NON_FINITE, seen), update=True)


def rounding_raises(exam: Examination) -> Iterator[Finding]:
    """An op raises as written and not in float32, as when a rounded index is out of range."""
    step, replayer, raised = exam.step, exam.restarted, exam.as_written.raised
    if raised is None or replayer.run("replaying it in float32").raised:
        return
    damage = inspect(replayer)

    def causes_harm(nodes: Collection[Node]) -> bool:
        return replayer.run("narrowing down the cause", nodes).raised is not None

    if culprits := blame(step, damage, causes_harm):
        seen = f"The step fails, though not in float32: {raised.reason}."
        yield accuse(step, culprits, damage, Symptom(Harm.NON_FINITE), seen, broken=raised.node)


def _explain(
    replayer: Replayer, spoiled: Callable[[Result], list[Any]], symptom: Symptom, *, update: bool
) -> Finding:
    step = replayer.step

    def follow(nodes: Collection[Node]) -> Taint | None:
        tracker = Tracker()
        outcome = replayer.run("following inf and NaN", nodes, observer=tracker, update=update)
        return next(filter(None, map(tracker.of, spoiled(outcome))), None)

    def causes_harm(nodes: Collection[Node]) -> bool:
        return bool(spoiled(replayer.run("narrowing down the cause", nodes, update=update)))

    if causes_harm(()):
        return _not_precision(step, follow(()), symptom)
    damage = inspect(replayer, update=update)
    culprits = blame(step, damage, causes_harm)
    if not culprits:
        return diagnosis(
            "error", "non-finite", Cause(), "", "run the step in float32.", symptom=symptom
        )
    taint = follow(culprits)
    broken = (taint.nan_at if taint.maker in culprits else taint.maker) if taint else None
    return accuse(step, culprits, damage, symptom, broken=broken)


def _not_precision(step: Step, taint: Taint | None, symptom: Symptom) -> Finding:
    if taint and (finding := _rounded_beforehand(step, taint, symptom)):
        return finding
    opening = "Precision is not the cause: it is so in float32 too."
    if taint is None:
        return diagnosis(
            "error",
            "non-finite",
            Cause(),
            opening,
            "check the batch for inf and NaN.",
            symptom=symptom,
        )
    maker = taint.maker
    name, place = op_name(step, maker), locate(step, maker)
    if taint.was_given:
        message = f"{opening} {name} is given inf or NaN by the batch or by a variable."
        return diagnosis(
            "error", "non-finite-input", place, message, "clean the data.", symptom=symptom
        )
    message = f"{opening} {name} is the first to give {'NaN' if taint.nan_at is maker else 'inf'}"
    if taint.nan_at and taint.nan_at is not maker:
        message += f", which {op_name(step, taint.nan_at)} turns into NaN"
    message += "."
    fix = _FIXES.get(forward_of(step, maker).type, "keep its inputs inside the op's domain.")
    if taint.largest_input > DIVERGED:
        message += f" Its inputs reach {taint.largest_input:.2g}: training has diverged."
        fix = "lower the learning rate, or clip the gradients."
    elif taint.nan_at and taint.nan_at.origin.backward and not maker.origin.backward:
        fix += " Discarding the result, as tf.where does, is not enough: its gradient is 0 * inf."
    return diagnosis("error", "non-finite", place, message, fix, symptom=symptom)


def _rounded_beforehand(step: Step, taint: Taint, symptom: Symptom) -> Finding | None:
    """A replay in float32 cannot undo a cast that was made before the step."""
    feeding = upstream(taint.maker.inputs) if taint.was_given else set()
    for index, (parameter, tensor) in enumerate(step.inputs.items()):
        if parameter in feeding and parameter.dtype == tf.float16 and np.isinf(tensor).any():
            is_batch = index < len(step.trace.arguments)
            source = "the batch" if is_batch else "a tensor that was made before the step"
            message = (
                f"{op_name(step, taint.maker)} is given inf by {source}. That is "
                "float16, in which anything past 65,504 became inf."
            )
            if is_batch:
                kind, fix = "non-finite-input", "keep the data in float32, and normalise it."
            else:
                kind, fix = (
                    "constant-lost",
                    'give that layer dtype="float32", or use smaller values.',
                )
            return diagnosis(
                "error", kind, locate(step, taint.maker), message, fix, symptom=symptom
            )
    return None
