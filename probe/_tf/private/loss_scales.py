"""The ways in which a loss is scaled, behind one protocol."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import tensorflow as tf

from probe._core.private import imported
from probe._tf.private import names

Trackable: Any = imported("tensorflow.__internal__.tracking.Trackable")


class LossScale(Protocol):
    @property
    def optimizer(self) -> Any: ...

    @property
    def initial(self) -> float: ...

    @property
    def variable(self) -> Any:
        """That holds the scale; None while it is fixed."""

    @property
    def skips(self) -> bool:
        """Whether a step with a non-finite gradient is left out."""

    @property
    def unscales_itself(self) -> bool:
        """False if the optimizer is handed gradients that its user has unscaled."""

    @property
    def is_measured(self) -> bool:
        """Whether it is probe's own scaler, which sets the scale from the gradients."""

    def now(self) -> Any:
        """What the gradients now in hand are multiplied by: a number or a tensor."""


@dataclass(frozen=True)
class FixedScale:
    """A number that the user chose, as an optimizer's `loss_scale_factor`."""

    optimizer: Any
    initial: float
    variable = None
    skips = is_measured = False
    unscales_itself = True

    def now(self) -> Any:
        return self.initial


@dataclass(frozen=True)
class _Wrapper:
    """A `LossScaleOptimizer`: Keras's, or probe's in its place."""

    optimizer: Any

    @property
    def initial(self) -> float:
        return float(self.optimizer.initial_scale)

    @property
    def is_measured(self) -> bool:
        return hasattr(self.optimizer, "_probe_scaler")


class Keras3Scale(_Wrapper):
    skips = True
    unscales_itself = True

    @property
    def variable(self) -> Any:
        return getattr(self.optimizer, "dynamic_scale", None)  # once it is built

    def now(self) -> Any:
        return self.initial if self.variable is None else _now(self.optimizer, self.variable.value)


class Keras2Scale(_Wrapper):
    unscales_itself = False

    @property
    def variable(self) -> Any:
        return getattr(self.optimizer._loss_scale, "current_loss_scale", None)

    @property
    def skips(self) -> bool:
        return self.optimizer.dynamic

    def now(self) -> Any:
        return self.initial if self.variable is None else _now(self.optimizer, self.variable)


def _now(optimizer: Any, variable: tf.Variable) -> tf.Tensor:
    scaler = getattr(optimizer, "_probe_scaler", None)
    return scaler.scale_in_use() if scaler else tf.convert_to_tensor(variable)


def loss_scale_of(optimizer: Any) -> LossScale | None:
    if hasattr(optimizer, "get_scaled_loss"):
        return Keras2Scale(optimizer) if names.SCALE_2.works() else None
    if hasattr(optimizer, "initial_scale"):
        return Keras3Scale(optimizer)
    factor = getattr(optimizer, "loss_scale_factor", None)
    return None if factor is None else FixedScale(optimizer, float(factor))


def restart_at(optimizer: Any, scale: float) -> None:
    """Make one of Keras's dynamic scalers as if this had been its `initial_scale`."""
    if hasattr(optimizer, "get_scaled_loss"):
        optimizer._loss_scale._initial_loss_scale = scale
        Keras2Scale(optimizer).variable.assign(scale)
    else:
        optimizer.initial_scale = scale
        if optimizer.built:
            optimizer.dynamic_scale.assign(scale)


def scale_variables(optimizer: Any) -> list[Any]:
    """Keras 2 leaves its scale and its counter out of the optimizer's variables."""
    return list(getattr(getattr(optimizer, "_loss_scale", None), "_weights", {}).values())


def add_scale_variable(optimizer: Any, name: str, initial: tf.Tensor) -> tf.Variable:
    """For Keras 2, where checkpoints will find it."""
    return optimizer._loss_scale._add_weight(name, initial, initial.dtype)


def keep_with_scale(optimizer: Any, name: str, trackable: Any) -> None:
    """For Keras 2, where a SavedModel will find it."""
    optimizer._loss_scale._track_trackable(trackable, name)


class NotCheckpointed(Trackable):
    """Holds a variable that a SavedModel's functions need, and that no checkpoint should have."""

    def __init__(self, variable: tf.Variable) -> None:
        self._variable = variable

    def _trackable_children(self, save_type: Any = "checkpoint", **_: Any) -> dict[str, Any]:
        return {"variable": self._variable} if save_type == "savedmodel" else {}


def custom_aggregation(optimizer: Any) -> Callable[[Any], Any] | None:
    """How a Keras 2 optimizer joins its replicas' gradients, unless that is Keras's own sum."""
    if hasattr(optimizer, "gradient_aggregator"):  # the legacy kind
        steps = [optimizer._transform_unaggregated_gradients, optimizer._aggregate_gradients]
        parts = [*steps, optimizer.gradient_aggregator]
    else:
        steps = parts = [optimizer.aggregate_gradients]
    if all(getattr(part, "__module__", "").startswith("tf_keras.") for part in parts):
        return None
    return lambda pairs: functools.reduce(lambda done, step: step(done), steps, pairs)


def note_unscaling(optimizer: Any) -> None:
    optimizer._gradients_have_been_unscaled = True


def warn_if_misused(optimizer: Any) -> None:
    """As Keras 2 does, if the loss was never scaled or the gradients never unscaled."""
    imported(names.SCALERS_2)._maybe_warn_about_scaling(
        optimizer._loss_has_been_scaled, optimizer._gradients_have_been_unscaled
    )


def keras_2_scalers() -> tuple[type, type]:
    """The classes that its public name chooses from: for current optimizers, and for legacy."""
    module = names.SCALERS_2
    return imported(f"{module}.LossScaleOptimizerV3"), imported(f"{module}.LossScaleOptimizer")
