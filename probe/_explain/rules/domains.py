"""Word an inf or NaN that float32 gives too, from the values that the op was given."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from probe._analysis.thresholds import FLOAT32_NOISE
from probe._explain.replay.replayer import Event
from probe._explain.rules.springs import Story
from probe._explain.search.taint import Taint
from probe._explain.trace.location import forward_of, made_by, op_name
from probe._explain.trace.program import REARRANGING, Value, downstream, source
from probe._explain.trace.step import Step
from probe._tf.replay.kernels import to_numpy

# The argument that has a domain, and its ends. At an end the result or its gradient is infinite.
_DOMAINS = {
    **dict.fromkeys(["Sqrt", "Rsqrt", "Log", "Pow", "Lgamma"], (0, 0.0, np.inf)),
    **dict.fromkeys(["Acos", "Asin", "Atanh"], (0, -1.0, 1.0)),
    "Log1p": (0, -1.0, np.inf),
    "Acosh": (0, 1.0, np.inf),
}
_DIVISORS = {"RealDiv": 1, "Div": 1, "Reciprocal": 0}
_SATURATING = {"Softmax": "tf.nn.log_softmax", "Sigmoid": "tf.math.log_sigmoid"}
_OVER_ROWS = {
    "Softmax",
    "LogSoftmax",
    "Sub",
    "SoftmaxCrossEntropyWithLogits",
    "SparseSoftmaxCrossEntropyWithLogits",
}


def outside_domain(step: Step, event: Event) -> Story | None:
    """None if the op is defined at its inputs, so that its result is only too large."""
    node, forward = event.node, forward_of(step, event.node)
    if node.type == "Mean" and not event.inputs[0].shape.num_elements():
        return Story("It averages an empty tensor.", "sum, and divide with tf.math.divide_no_nan")
    if forward is not node and forward.type in (*_DOMAINS, "EuclideanNorm"):
        _, low, high = _DOMAINS.get(forward.type, _DOMAINS["Sqrt"])
        is_at_an_end = any(x.dtype.is_floating and (to_numpy(x) == 0).any() for x in event.inputs)
        return (
            _at_an_end(step, forward.type, forward.inputs[0], low, high) if is_at_an_end else None
        )
    if node.type in _DIVISORS and (to_numpy(event.inputs[_DIVISORS[node.type]]) == 0).any():
        divisor = made_by(step, node.inputs[_DIVISORS[node.type]])
        advice = "add a small constant to the divisor, or use tf.math.divide_no_nan"
        advice = "raise the optimizer's epsilon" if node.origin.optimizer else advice
        return Story(f"It divides by a 0 that comes from {divisor}.", advice)
    if node.type not in _DOMAINS:
        return None
    index, low, high = _DOMAINS[node.type]
    values, argument = to_numpy(event.inputs[index]), node.inputs[index]
    is_outside = (values < low) | (values > high)
    if is_outside.any() and np.isnan(to_numpy(event.results[0])).any():
        return _outside(step, argument, values, is_outside, low, high)
    return (
        _at_an_end(step, node.type, argument, low, high)
        if np.isin(values, (low, high)).any()
        else None
    )


def _outside(
    step: Step, argument: Value, values: np.ndarray, is_outside: np.ndarray, low: float, high: float
) -> Story:
    distance = np.maximum(low - values, values - high)
    state = "negative" if low == 0 else f"under {low:g}" if high == np.inf else "outside -1 to 1"
    account = (
        f"Its argument is {state} in {np.count_nonzero(is_outside):,} of {values.size:,} values, "
        f"as far as {values.flat[distance.argmax()]:.{9 if high == 1 else 3}g}, and "
        f"comes from {made_by(step, argument)}."
    )
    clamp = (
        "clip it to just inside -1 and 1"
        if high == 1
        else f"keep it just above {low:g} with tf.maximum"
    )
    if distance.max() <= FLOAT32_NOISE * np.abs(values).max() or high == 1:
        return Story(account, clamp)
    if argument not in step.learned:
        return Story(account, "shift or clean those values of the data")
    if source(argument, REARRANGING).node.type == "Sub":
        return Story(account, clamp)
    return Story(account, "make it positive with tf.nn.softplus, and add a small constant")


def _at_an_end(step: Step, op: str, argument: Value, low: float, high: float) -> Story:
    if high == 1:
        return Story(
            f"{op} is infinitely steep at -1 and 1.", "clip its argument to just inside them"
        )
    maker = source(argument, REARRANGING).node.type
    account = (
        f"The argument of {op} is exactly {low:g} in places, and comes from "
        f"{made_by(step, argument)}."
    )
    if op == "Log" and maker in _SATURATING:
        return Story(
            account, f"use {_SATURATING[maker]} on the logits, or a loss with from_logits=True"
        )
    return Story(
        account, f"add a small constant to the argument of {op}, or clamp it away from {low:g}"
    )


def masked_row(taint: Taint) -> str:
    """A softmax has nothing to share its total among, where a whole row is -inf."""
    if taint.nan is None or taint.nan.node.type not in _OVER_ROWS:
        return ""
    scores = to_numpy(taint.nan.inputs[0])
    rows = np.argwhere(np.isneginf(np.atleast_2d(scores)).all(axis=-1))
    if not len(rows):
        return ""
    return (
        f"A whole row is masked, first in sample {rows[0][0]:,}, and a softmax over nothing but "
        "-inf is NaN."
    )


def given_by_batch(step: Step, taint: Taint, parameter: Value, is_loss_finite: bool) -> Story:
    name, values = step.batch[parameter], np.atleast_1d(to_numpy(step.inputs[parameter]))
    places = np.argwhere(~np.isfinite(values))
    what = "NaN" if np.isnan(values).any() else "inf"
    account = (
        f"The batch's input {name} holds {what} in {len(places):,} of {values.size:,} values, "
        f"first in sample {places[0][0]:,}."
    )
    if what == "inf" and parameter.dtype == tf.float16:
        account += " It is float16, in which anything past 65,504 became inf."
        return Story(account, "keep the data in float32, and normalise it", name)
    copies = downstream([parameter], lambda value: value not in step.learned)
    is_meant = any(
        value.node.type in ("IsNan", "IsFinite", "IsInf") for value in copies & step.behind_loss
    )
    if is_meant or (
        is_loss_finite and any(v.node.type.startswith("Select") for v in step.behind_loss)
    ):
        account += (
            f" The step masks those out only after {op_name(step, taint.made.node)} has used them, "
            f"and 0 * {what} is NaN."
        )
        advice = (
            f"mask before the op, not only after: take known = tf.math.is_finite({name}), and give "
            f"it tf.where(known, {name}, 0.0)"
        )
        return Story(account, advice, name)
    return Story(account, "clean the data: drop those samples, or fill the values in", name)
