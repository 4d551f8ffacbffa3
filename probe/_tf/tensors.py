"""The values that a TensorFlow container stores."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from probe._core.formats import dtype_code


def is_tensorflow_value(x: Any) -> bool:
    return tf.is_tensor(x) or hasattr(x, "__tf_tensor__")


def dense_values(x: Any, label: str) -> tf.Tensor:
    """`x` as one floating-point tensor. Sparse containers give what they store, never densified."""
    while isinstance(x, tf.IndexedSlices | tf.SparseTensor | tf.RaggedTensor):
        x = x.values
    if not isinstance(x, tf.Tensor):
        try:
            x = tf.convert_to_tensor(x)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{label} is a {type(x).__name__}, not a tensor") from error
    dtype_code(x.dtype.name, label)
    return x
