"""The loss scaler as a tf_keras optimizer, of the current kind or the legacy one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras

from probe._scaler.rule import Memory
from probe._scaler.scaler import Scaler, check_options, values_of
from probe._tf.peaks import are_same
from probe._tf.private import graphs, keras_parts, loss_scales
from probe._tf.private.graphs import unconverted

_CURRENT, _LEGACY = loss_scales.keras_2_scalers()


class _Unscaling(NamedTuple):
    graph: tf.Graph | None
    scaled: list[Any]
    unscaled: list[Any]


class _Unscalings:
    """Each replica's last. Not a dict on the optimizer, which a checkpoint would try to save."""

    def __init__(self) -> None:
        self._last: dict[int, _Unscaling] = {}

    def note(self, scaled: list[Any], unscaled: list[Any]) -> None:
        if not tf.distribute.in_cross_replica_context():
            self._last[graphs.replica_id()] = _Unscaling(graphs.current_graph(), scaled, unscaled)

    def split(self, applied: list[Any]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The gradients as the tape gave them, and `applied` if the step has changed them since."""
        last = self._last.pop(graphs.replica_id(), None)
        if not (last and graphs.is_within(last.graph)):
            return [], values_of(applied)
        changed = [] if are_same([None, *last.unscaled], [None, *applied]) else applied
        return values_of(last.scaled), values_of(changed)


class _Measured:
    """For both kinds. Keras 2 keeps its scale and its methods, and the decision is probe's."""

    def __init__(
        self: Any,
        inner_optimizer: Any,
        *,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        dynamic: bool = True,
    ) -> None:
        scale = check_options(initial_scale, dynamic)
        super().__init__(inner_optimizer, True, scale, dynamic_growth_steps)  # type: ignore[call-arg]
        memory = loss_scales.add_scale_variable(self, "memory", tf.constant(Memory(), tf.float64))
        self._probe_scaler = Scaler(
            loss_scales.Keras2Scale(self).variable, memory, self.dynamic_counter
        )
        self._probe_unscalings = _Unscalings()

    @unconverted
    def get_scaled_loss(self: Any, loss: Any) -> Any:
        if callable(loss):
            return lambda: self.get_scaled_loss(loss())
        self._probe_scaler.note_loss(loss)
        return super().get_scaled_loss(loss)  # type: ignore[misc]

    @unconverted
    def get_unscaled_gradients(self: Any, grads: Iterable[Any]) -> list[Any]:
        scaled = list(grads)
        unscaled = super().get_unscaled_gradients(scaled)  # type: ignore[misc]
        self._probe_unscalings.note(scaled, list(unscaled))
        return unscaled

    @unconverted
    def apply_gradients(
        self: Any, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any
    ) -> None:
        pairs, inner = list(grads_and_vars), self.inner_optimizer
        if tf.distribute.in_cross_replica_context():
            raise ValueError("apply_gradients() must be called in a replica context.")
        loss_scales.warn_if_misused(self)
        with tf.init_scope():
            keras_parts.build_optimizer(self, [variable for _, variable in pairs])
        self._probe_scaler.step(
            *self._probe_unscalings.split([gradient for gradient, _ in pairs]),
            lambda _: inner.apply_gradients(pairs, *args, **kwargs),
            lambda: inner.iterations.assign_add(1),  # as Keras 2's does
        )

    # Keras 2's own leaves its scale out of a .keras file.
    def save_own_variables(self: Any, store: Any) -> None:
        for index, variable in enumerate(loss_scales.scale_variables(self)):
            store[f"scale_{index}"] = variable.numpy()

    def load_own_variables(self: Any, store: Any) -> None:
        for index, variable in enumerate(loss_scales.scale_variables(self)):
            if f"scale_{index}" in store:
                variable.assign(store[f"scale_{index}"])


# Not named LossScaleOptimizer, which tf_keras would load as its own.
@tf_keras.saving.register_keras_serializable("probe")
class Keras2Scaler(_Measured, _CURRENT):  # type: ignore[misc,valid-type]
    pass


@tf_keras.saving.register_keras_serializable("probe")
class LegacyScaler(_Measured, _LEGACY):  # type: ignore[misc,valid-type]
    pass


def scaler_for(optimizer: Any) -> type | None:
    if isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer):
        return LegacyScaler
    return Keras2Scaler if isinstance(optimizer, tf_keras.optimizers.Optimizer) else None
