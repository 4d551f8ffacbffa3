"""The loss scaler as a Keras 3 optimizer."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from probe._scaler.rule import Memory
from probe._scaler.scaler import Scaler, check_options, values_of
from probe._tf.peaks import peaks_of
from probe._tf.private import keras_parts
from probe._tf.private.graphs import unconverted


class _AnyKeras(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        is_ours = cls is LossScaleOptimizer and peaks_of(instance) is not None
        return is_ours or super().__instancecheck__(instance)


@keras.saving.register_keras_serializable("probe")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer, metaclass=_AnyKeras):
    """A drop-in for Keras's, which sets the loss scale from the largest gradient of each step.

    Given a `tf_keras` optimizer, it makes a subclass of that package's scaler.

    initial_scale: the scale of the first step, 16 by default.
    dynamic_growth_steps: accepted, as Keras's takes it, and not used.
    """

    def __new__(cls, inner_optimizer: Any = None, *args: Any, **options: Any) -> Any:
        if "tf_keras" in sys.modules and cls is LossScaleOptimizer:
            from probe._scaler import keras_2

            if kind := keras_2.scaler_for(inner_optimizer):
                return kind(inner_optimizer, *args, **options)
        return super().__new__(cls)

    def __init__(
        self,
        inner_optimizer: Any,
        *,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        dynamic: bool = True,
        **options: Any,
    ) -> None:
        keras_parts.require_tensorflow_backend()
        if not isinstance(inner_optimizer, keras.optimizers.Optimizer):
            raise TypeError(f"inner_optimizer must be a Keras optimizer, not {inner_optimizer!r}")
        if isinstance(inner_optimizer, keras.optimizers.LossScaleOptimizer):
            raise TypeError("inner_optimizer scales the loss already; wrap its inner_optimizer")
        scale = check_options(initial_scale, dynamic)
        super().__init__(inner_optimizer, scale, dynamic_growth_steps, **options)
        # Not in `build`: a step that scales its loss before that would keep the first scale.
        self.step_counter = self.add_variable((), "zeros", "int", "none", name="step_counter")
        self.dynamic_scale = self.add_variable(
            (), keras.initializers.Constant(scale), "float32", "none", name="dynamic_scale"
        )
        self.scale_memory = self.add_variable(
            (len(Memory()),),
            lambda shape, dtype: tf.constant(Memory(), dtype),
            "float64",
            "none",
            name="scale_memory",
        )
        self._probe_scaler = Scaler(
            self.dynamic_scale.value, self.scale_memory.value, self.step_counter.value
        )

    def build(self, var_list: Sequence[Any]) -> None:
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(var_list)
        keras.optimizers.Optimizer.build(self, list(var_list))

    @unconverted
    def scale_loss(self, loss: Any) -> Any:
        self._probe_scaler.note_loss(loss)
        return keras.ops.multiply(loss, self.dynamic_scale)

    @unconverted
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        grads, given = list(grads), trainable_variables
        variables = keras_parts.known_variables(self) if given is None else list(given)
        if not grads:
            return
        if len(grads) != len(variables):
            raise ValueError(
                f"apply was given {len(grads)} gradients for {len(variables)} variables; pass "
                "the variables too, in the same order"
            )
        if not self.built:
            with keras.name_scope(self.name, caller=self):
                self.build(variables)
        # A float8 layer passes its own scales as gradients, which the loss scale never touched.
        is_scaled = [not getattr(v, "overwrite_with_gradient", False) for v in variables]
        pairs = list(zip(grads, is_scaled, strict=True))

        def unscaled(inverse: Any) -> list[Any]:
            return [keras.ops.multiply(g, inverse) if s and g is not None else g for g, s in pairs]

        self._probe_scaler.step(
            values_of(g for g, scaled in pairs if scaled),
            [] if all(is_scaled) else values_of(unscaled(1 / self.dynamic_scale.value)),
            lambda inverse: self.inner_optimizer.apply(unscaled(inverse), variables),
        )
