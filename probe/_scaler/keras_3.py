"""The loss scaler as a Keras 3 optimizer."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from probe._core.patching import unconverted
from probe._core.warn import warn
from probe._keras import keras_parts
from probe._scaler import files
from probe._scaler.decision import Step
from probe._scaler.options import checked_options
from probe._scaler.rule import Memory

_OLDEST_KERAS = (3, 7)


class _AnyKeras(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        is_ours = cls is LossScaleOptimizer and hasattr(instance, "_probe_scaler")
        return is_ours or super().__instancecheck__(instance)


@keras.saving.register_keras_serializable("probe")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer, metaclass=_AnyKeras):
    """A drop-in for Keras's, which sets the loss scale from the largest gradient of each step.

    Given a `tf_keras` optimizer, it makes a subclass of that package's scaler, and takes that
    class's arguments.

    initial_scale: the scale of the first step, 16 by default.
    dynamic_growth_steps: kept for Keras's scaler, should that resume the run. This one needs none.
    """

    def __new__(cls, inner_optimizer: Any = None, *args: Any, **options: Any) -> Any:
        if "tf_keras" in sys.modules and cls is LossScaleOptimizer:
            from probe._scaler import keras_2

            if keras_2.is_optimizer(inner_optimizer):
                return keras_2.scaler_for(inner_optimizer, *args, **options)
        return super().__new__(cls)

    def __init__(
        self,
        inner_optimizer: Any,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        _require_supported_keras()
        if not options.pop("dynamic", True):
            raise ValueError(
                "In Keras 3 a loss scaler has no fixed scale; for one, give the optimizer "
                "loss_scale_factor"
            )
        if not isinstance(inner_optimizer, keras.optimizers.Optimizer):
            raise TypeError(f"inner_optimizer must be a Keras optimizer, not {inner_optimizer!r}")
        if isinstance(inner_optimizer, keras.optimizers.LossScaleOptimizer):
            raise TypeError("inner_optimizer scales the loss already; wrap its inner_optimizer")
        scale, growth_steps = checked_options(initial_scale, dynamic_growth_steps)
        super().__init__(inner_optimizer, scale, growth_steps, name=name, **options)
        inner_optimizer.loss_scale_factor = None  # which Keras's own does only in later versions
        # Not in `build`: a step that scales its loss before that would keep the first scale.
        self.step_counter = self._add("step_counter", 0, "int")
        self.dynamic_scale = self._add("dynamic_scale", scale, "float32")
        self._keras_count = len(self._variables)
        makers = {"tensorflow": self._on_tensorflow, "jax": self._on_jax, "torch": self._on_torch}
        self._probe_scaler = makers[keras.backend.backend()]()
        self.probe_state = files.saved_apart(keras, [self.scale_memory])

    def _on_tensorflow(self) -> Any:
        from probe._scaler.on_tensorflow import Scaler

        self.scale_memory = self._add("scale_memory", Memory(), "float64")
        state = self.dynamic_scale.value, self.scale_memory.value, self.step_counter.value
        scaler = Scaler(*state, self.dynamic_growth_steps)
        self._passing_state = scaler.passing_state
        return scaler

    def _on_jax(self) -> Any:
        from probe._scaler.on_jax import Scaler

        self.scale_memory = self._add("scale_memory", Memory(), "float32")
        step = self._add("scale_step", Step().flat(), "float32")
        state = self.dynamic_scale, self.scale_memory, self.step_counter
        return Scaler(*state, self.dynamic_growth_steps, step)

    def _on_torch(self) -> Any:
        from probe._scaler.on_torch import Scaler

        self.scale_memory = self._add("scale_memory", Memory(), "float32")
        state = self.dynamic_scale, self.scale_memory, self.step_counter
        return Scaler(*state, self.dynamic_growth_steps)

    def _add(self, name: str, value: Any, dtype: str) -> Any:
        def initial(shape: Any, dtype: str) -> Any:
            return keras.ops.convert_to_tensor(np.array(value, dtype))

        return self.add_variable(np.shape(value), initial, dtype, aggregation="none", name=name)

    @property
    def variables(self) -> list[Any]:
        """Those that Keras's scaler has, in its order, and then the rule's."""
        return [*self._as_keras_has(), *self._variables[self._keras_count :]]

    def _as_keras_has(self) -> list[Any]:
        return [*self._variables[: self._keras_count], *self.inner_optimizer.variables]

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
        self._probe_scaler.apply(self.inner_optimizer, grads, variables)

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> tuple[list[Any], list[Any]]:
        as_any_optimizer = keras.optimizers.Optimizer.stateless_apply  # which calls `apply`
        return as_any_optimizer(self, optimizer_variables, grads, trainable_variables)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        super().finalize_variable_values(var_list)
        if _is_on_jax():
            self._probe_scaler.alarm.finish()

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes the values of `variables`, from this scaler or from Keras's."""
        super().set_weights([])  # raises if it is not built
        self._load(list(weights))

    def save_own_variables(self, store: Any) -> None:
        for index, variable in enumerate(self._as_keras_has() if self.built else self._unbuilt()):
            store[str(index)] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        count, whole = len(store.keys()), len(self._as_keras_has())
        if count in (whole, whole + 1):
            self._load([store[str(index)] for index in range(count)])
        elif count != len(self._unbuilt()):  # of those, the inner optimizer loads its own
            warn(
                f"Skipping variable loading for optimizer '{self.name}': it has {whole} variables, "
                f"and the saved one had {count}. Build it first, around the same kind of optimizer."
            )

    def _unbuilt(self) -> list[Any]:
        """Keras's scaler has no scale and no counter until it is built."""
        return [*self._variables[: self._keras_count - 2], *self.inner_optimizer.variables]

    def _load(self, values: list[Any]) -> None:
        place = self._keras_count
        if values[place:] and np.shape(values[place]) == self.scale_memory.shape:
            values.append(values.pop(place))  # version 0.1 had it before the inner optimizer's
        files.load(self.scale_memory, Memory())
        for variable, value in zip(self.variables, values, strict=False):
            files.load(variable, value)


def _is_on_jax() -> bool:
    return keras.backend.backend() == "jax"


def _require_supported_keras() -> None:
    if (backend := keras.backend.backend()) not in ("tensorflow", "jax", "torch"):
        raise RuntimeError(
            f"probe.LossScaleOptimizer needs Keras's tensorflow, jax or torch backend, not "
            f"{backend}; use keras.optimizers.LossScaleOptimizer"
        )
    if tuple(map(int, re.findall(r"\d+", keras.__version__)[:2])) < _OLDEST_KERAS:
        raise RuntimeError(
            f"probe.LossScaleOptimizer needs Keras {'.'.join(map(str, _OLDEST_KERAS))} or later, "
            f"not {keras.__version__}; pip install --upgrade keras"
        )
