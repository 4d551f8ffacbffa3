"""The casts around one layer that a dtype policy cannot express."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from probe._core.patching import unconverted
from probe._tf.private.keras_state import carry_over

_FORMATS = (tf.float16, tf.bfloat16, tf.float32)


@dataclass(frozen=True)
class Casts:
    """The dtypes for a layer's arguments and for its results. None leaves them as they are."""

    inputs: str | None
    outputs: str | None

    @unconverted
    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _cast_all((args, kwargs), self.inputs)
        return _cast_all(call(*args, **kwargs), self.outputs)


def is_float_tensor(item: Any) -> bool:
    is_tensor = isinstance(item, tf.Tensor | tf.RaggedTensor | tf.SparseTensor)
    return is_tensor and item.dtype in _FORMATS


def _cast_all(structure: Any, dtype: str | None) -> Any:
    def differs(item: Any) -> bool:
        return is_float_tensor(item) and item.dtype != dtype

    def cast(item: Any) -> Any:
        if not differs(item):
            return item
        copy = tf.cast(item, dtype)
        if isinstance(item, tf.Tensor):
            carry_over(item, copy)
        return copy

    if dtype is None or not any(map(differs, tf.nest.flatten(structure))):
        return structure
    return tf.nest.map_structure(cast, structure)
