"""The loss scaler as a tf_keras optimizer, of the current kind or the legacy one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras

from probe._core.patching import unconverted
from probe._keras import keras_parts
from probe._scaler import files
from probe._scaler.on_tensorflow import Scaler, values_of
from probe._scaler.options import checked_options
from probe._scaler.rule import Memory
from probe._tf.private import graphs, loss_scales, names

_CURRENT, _LEGACY = loss_scales.keras_2_scalers()


class _Unscaling(NamedTuple):
    graph: tf.Graph | None
    scaled: Any
    unscaled: Any


class _Unscalings:
    """Those that await an apply. Not a dict on the optimizer, which a checkpoint would save."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[_Unscaling]] = {}

    def forget(self) -> None:
        if not tf.distribute.in_cross_replica_context():
            self._waiting.pop(graphs.replica_id(), None)

    def note(self, scaled: list[Any], unscaled: list[Any]) -> None:
        if not tf.distribute.in_cross_replica_context():
            pairs = [pair for pair in zip(scaled, unscaled, strict=True) if pair[0] is not None]
            waiting = self._waiting.setdefault(graphs.replica_id(), [])
            waiting += [_Unscaling(graphs.current_graph(), *pair) for pair in pairs]

    def split(self, applied: list[Any]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The gradients as the tape gave them, and `applied` if the step has changed them since."""
        noted = self._waiting.pop(graphs.replica_id(), [])
        waiting = {id(each.unscaled): each for each in noted if graphs.is_within(each.graph)}
        keys = dict.fromkeys(id(gradient) for gradient in applied if gradient is not None)
        if not keys.keys() <= waiting.keys():
            return values_of(each.scaled for each in waiting.values()), values_of(applied)
        scaled = [waiting.pop(key).scaled for key in keys]
        self._waiting[graphs.replica_id()] = list(waiting.values())
        return values_of(scaled), []


class _Measured:
    """For both kinds. Keras 2 keeps its scale and its methods, and the decision is probe's."""

    def __init__(
        self: Any,
        inner_optimizer: Any,
        dynamic: bool = True,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
    ) -> None:
        names.SCALER_2.require()
        scale, growth_steps = checked_options(initial_scale, dynamic_growth_steps)
        super().__init__(inner_optimizer, dynamic, scale, growth_steps)  # type: ignore[call-arg]
        memory = loss_scales.add_scale_variable(self, "memory", tf.constant(Memory(), tf.float64))
        self._probe_scaler = Scaler(
            loss_scales.Keras2Scale(self).variable, memory, self.dynamic_counter, growth_steps
        )
        loss_scales.keep_with_scale(self, "passing_state", self._probe_scaler.passing_state)
        self._probe_unscalings = _Unscalings()
        # Keras 2's own leaves its scale out of a .keras file.
        self.probe_state = files.saved_apart(tf_keras, loss_scales.scale_variables(self))

    @unconverted
    def get_scaled_loss(self: Any, loss: Any) -> Any:
        if callable(loss):
            return lambda: self.get_scaled_loss(loss())
        self._probe_scaler.note_loss(loss)
        self._probe_unscalings.forget()
        return super().get_scaled_loss(loss)  # type: ignore[misc]

    @unconverted
    def get_unscaled_gradients(self: Any, grads: Iterable[Any]) -> list[Any]:
        loss_scales.note_unscaling(self)
        scaled, inverse = list(grads), 1 / self._probe_scaler.scale_in_use()
        unscaled = [None if g is None else _times(g, inverse) for g in scaled]
        self._probe_unscalings.note(scaled, unscaled)
        return unscaled

    @unconverted
    def _apply(
        self: Any, pairs: list[Any], aggregates: bool, apply: Callable[[list[Any], bool], object]
    ) -> None:
        inner = self.inner_optimizer
        if tf.distribute.in_cross_replica_context():
            raise ValueError("apply_gradients() must be called in a replica context.")
        loss_scales.warn_if_misused(self)
        with tf.init_scope():
            keras_parts.build_optimizer(self, [variable for _, variable in pairs])
        # What the user's own aggregation gives is what counts, and it runs in skipped steps too.
        if aggregates and (aggregate := loss_scales.custom_aggregation(inner)):
            pairs, aggregates = list(aggregate([p for p in pairs if p[0] is not None])), False
        self._probe_scaler.step(
            *self._probe_unscalings.split([gradient for gradient, _ in pairs]),
            lambda _: apply(pairs, aggregates),
            lambda: inner.iterations.assign_add(1),  # as Keras 2's does
        )


def _times(gradient: Any, factor: tf.Tensor) -> Any:
    return tf.math.scalar_mul(tf.cast(factor, gradient.dtype), gradient)


# Not named LossScaleOptimizer, which tf_keras would load as its own.
@tf_keras.saving.register_keras_serializable("probe")
class Keras2Scaler(_Measured, _CURRENT):  # type: ignore[misc,valid-type]
    @unconverted
    def apply_gradients(
        self, grads_and_vars: Iterable[Any], skip_gradients_aggregation: bool = False, **kwargs: Any
    ) -> None:
        def apply(pairs: list[Any], aggregates: bool) -> None:
            self.inner_optimizer.apply_gradients(pairs, skip_gradients_aggregation=not aggregates)

        aggregates = kwargs.get("experimental_aggregate_gradients", True)
        self._apply(list(grads_and_vars), aggregates and not skip_gradients_aggregation, apply)

    def set_weights(self, weights: Iterable[Any]) -> None:
        self.inner_optimizer.set_weights(weights)

    def load_own_variables(self, store: Any) -> None:
        variables = loss_scales.scale_variables(self)
        if "scale_0" not in store:
            return self.inner_optimizer.load_own_variables(store)
        for index, variable in enumerate(variables):  # as version 0.1 saved them
            files.load(variable, store[f"scale_{index}"])


@tf_keras.saving.register_keras_serializable("probe")
class LegacyScaler(_Measured, _LEGACY):  # type: ignore[misc,valid-type]
    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[Any],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> None:
        def apply(pairs: list[Any], aggregates: bool) -> None:
            self.inner_optimizer.apply_gradients(
                pairs, name=name, experimental_aggregate_gradients=aggregates
            )

        self._apply(list(grads_and_vars), experimental_aggregate_gradients, apply)


def is_optimizer(candidate: Any) -> bool:
    optimizers = tf_keras.optimizers
    return isinstance(candidate, optimizers.Optimizer | optimizers.legacy.Optimizer)


def scaler_for(inner_optimizer: Any, dynamic: bool = True, *args: Any, **options: Any) -> Any:
    """A fixed scale needs no measuring, so that is Keras's own scaler."""
    is_legacy = isinstance(inner_optimizer, tf_keras.optimizers.legacy.Optimizer)
    measured = LegacyScaler if is_legacy else Keras2Scaler
    kind = measured if dynamic else tf_keras.mixed_precision.LossScaleOptimizer
    return kind(inner_optimizer, dynamic, *args, **options)
