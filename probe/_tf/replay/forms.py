"""The other forms that a remedy gives a value, written as a user would write them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from probe._explain.program.changes import Change, Form, variance_of
from probe._explain.program.graph import Node, Value, constant_in, source
from probe._explain.program.traits import Does

Seen = Mapping[Value, Any]


def changed(change: Change, x: Any, seen: Seen) -> Any:
    node, numbers = change.value.node, change.numbers
    match change.form:
        case Form.CLAMPED:
            ends = (
                numbers
                if x.dtype.is_floating
                else (max(numbers[0], x.dtype.min), min(numbers[1], x.dtype.max))
            )
            return tf.clip_by_value(x, *ends)
        case Form.SHIFTED:
            return x + numbers[0]
        case Form.JITTERED:
            return x + numbers[0] * tf.eye(x.shape[-1], dtype=x.dtype)
        case Form.POSITIVE:
            return tf.nn.softplus(x) + numbers[0]
        case Form.BOUNDED:
            return tf.tanh(x)
        case Form.FILLED:
            return tf.where(tf.math.is_finite(x), x, 0)
        case Form.NORMALISED:
            wide = tf.cast(x, tf.float64)
            mean, variance = tf.nn.moments(wide, axes=list(range(x.shape.rank)))
            return tf.cast((wide - mean) * tf.math.rsqrt(variance + 1e-12), x.dtype)
        case Form.LEAKY:
            return tf.nn.leaky_relu(_like(seen[node.operand], x))
        case Form.STRAIGHT:
            given = _like(seen[next(v for v in node.inputs if constant_in(v) is None)], x)
            return given + tf.stop_gradient(x - given)
        case Form.CENTRED:
            mean = variance_of(node)
            assert mean
            values, axes = _like(seen[mean.operand], x), seen[mean.inputs[1]]
            return tf.reshape(tf.math.reduce_variance(values, axes), x.shape)
    log_of = functools.partial(_log_of, seen=seen, like=x)
    if node.does(Does.DIVIDES):
        return tf.exp(log_of(node.inputs[0]) - log_of(node.inputs[1]))
    return (
        tf.nn.softplus(log_of(node.operand)) if node.does(Does.ADDS_ONE) else log_of(node.operand)
    )


def _like(tensor: Any, other: Any) -> Any:
    return tf.cast(tensor, other.dtype)


def _log_of(value: Value, seen: Seen, like: Any) -> Any:
    """Without taking the logarithm of anything that may have underflowed or overflowed."""
    node: Node = source(value).node
    log_of = functools.partial(_log_of, seen=seen, like=like)

    def given(of: Node = node) -> Any:
        return _like(seen[of.operand], like)

    if node.name in ("Exp", "Sigmoid", "Softmax"):
        return {"Exp": tf.identity, "Sigmoid": tf.math.log_sigmoid, "Softmax": tf.nn.log_softmax}[
            node.name
        ](given())
    if node.does(Does.MULTIPLIES | Does.DIVIDES):
        first, second = map(log_of, node.inputs)
        return first + second if node.does(Does.MULTIPLIES) else first - second
    if node.does(Does.ADDS):
        shape = seen[source(value)].shape
        return tf.reduce_logsumexp(
            [tf.broadcast_to(log_of(each), shape) for each in node.inputs], 0
        )
    is_from_one = node.name == "Sub" and np.all(constant_in(node.inputs[0]) == 1)
    if is_from_one and (other := source(node.inputs[1]).node).name == "Sigmoid":
        return tf.math.log_sigmoid(-given(other))
    if node.name in ("Sum", "Mean", "Prod"):
        logs, shape = log_of(node.operand), seen[source(value)].shape
        reduce = tf.reduce_sum if node.name == "Prod" else tf.reduce_logsumexp
        total = tf.reshape(reduce(logs, seen[node.inputs[1]]), shape)
        count = logs.shape.num_elements() / shape.num_elements() if node.name == "Mean" else 1.0
        return total - tf.math.log(_like(count, like))
    if node.name == "MatrixDeterminant":
        return tf.linalg.slogdet(given())[1]
    if node.name in ("Reshape", "Squeeze", "ExpandDims", "Abs"):
        return tf.reshape(log_of(node.operand), seen[source(value)].shape)
    return tf.math.log(_like(seen[value], like))
