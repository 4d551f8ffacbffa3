"""Keeping a scalar for the end of a step, which may never come, while the user's objects go."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from probe._tf.private import graphs

Recall = Callable[[], Any]
"""Gives the tensor; None if it is out of reach of the pass that is now being built."""


def kept(value: Any) -> Recall:
    """A traced tensor lives as long as its graph. An eager one shares its buffer with a copy."""
    if tf.is_symbolic_tensor(value):
        graph, name = weakref.ref(value.graph), value.name
        return lambda: (
            alive.get_tensor_by_name(name)
            if (alive := graph()) is not None and graphs.is_within(alive)
            else None
        )
    if not (tf.is_tensor(value) and tf.executing_eagerly()):
        return lambda: value
    with tf.device(value.device), graphs.untaped():
        copy = tf.identity(value)
    return lambda: copy if tf.executing_eagerly() else None


def kept_loss(loss: Any) -> Recall:
    """What is differentiated may be large, and only its mean is recorded."""
    if callable(loss):
        return lambda: None
    is_eager = isinstance(loss, tf.Tensor) and tf.executing_eagerly()
    if is_eager and loss.shape.rank and loss.dtype.is_floating:
        with graphs.untaped():
            loss = tf.reduce_mean(tf.cast(loss, tf.float64))
    return kept(loss)
