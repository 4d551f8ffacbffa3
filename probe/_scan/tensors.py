"""The values that a TensorFlow container stores. Imports no TensorFlow of its own."""

from __future__ import annotations

import sys
from typing import Any

from probe._core.formats import dtype_code


def is_tensorflow_value(x: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and (tf.is_tensor(x) or hasattr(x, "__tf_tensor__"))


def dense_values(x: Any, label: str) -> Any:
    """`x` as one floating-point tensor. Sparse containers give what they store, never densified."""
    tf = sys.modules["tensorflow"]
    while isinstance(x, tf.IndexedSlices | tf.SparseTensor | tf.RaggedTensor):
        x = x.values
    if not isinstance(x, tf.Tensor):
        try:
            x = tf.convert_to_tensor(x)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{label} is a {type(x).__name__}, not a tensor") from error
    dtype_code(x.dtype.name, label)
    return x
