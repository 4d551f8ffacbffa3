"""Checking what is given to `record`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from probe._core.formats import checked_scale
from probe._scan.tensors import dense_values, is_tensorflow_value
from probe._tf.private import graphs


def gradient_values(gradient: Any, name: str) -> tf.Tensor:
    """A row that IndexedSlices repeats is added up, as it is when it is applied."""
    values = dense_values(gradient, name)
    if not isinstance(gradient, tf.IndexedSlices):
        return values
    with tf.name_scope(graphs.NAME_SCOPE), graphs.untaped():
        indices = tf.reshape(gradient.indices, [-1])
        wide = tf.cast(values, tf.float32) if values.dtype.size < 4 else values
        return tf.cast((_sum_in_xla if graphs.in_xla() else _sum)(wide, indices), values.dtype)


def _sum(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    distinct, places = tf.unique(indices)
    return tf.math.unsorted_segment_sum(rows, places, tf.size(distinct))


def _sum_in_xla(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """By sorting, since XLA makes tf.unique a loop with a turn for each index."""
    order = tf.argsort(indices)
    ascending = tf.gather(indices, order)
    places = tf.cumsum(tf.cast(ascending != tf.roll(ascending, 1, 0), tf.int32))
    places -= tf.reduce_min(places)
    sums = tf.math.unsorted_segment_sum(tf.gather(rows, order), places, tf.size(indices))
    used = sums[: tf.maximum(tf.reduce_max(places) + 1, 0)]
    # Tracing may work out a length that XLA takes to be unknown.
    return tf.compat.v1.placeholder_with_default(used, None)


def dense_gradients(named: Mapping[str, Any]) -> dict[str, tf.Tensor | None]:
    return {name: None if g is None else gradient_values(g, name) for name, g in named.items()}


def check_loss(loss: Any) -> Any:
    if isinstance(loss, int | float):
        return loss
    return dense_values(loss, "loss")


def check_loss_scale(scale: Any) -> Any:
    """A tensor's value is not checked: that would wait for the device."""
    if not is_tensorflow_value(scale):
        return checked_scale(scale, "loss_scale")
    tensor = tf.convert_to_tensor(scale)
    if tensor.shape.num_elements() not in (1, None):
        raise ValueError(f"loss_scale must be a scalar, not of shape {tensor.shape}")
    return tensor
