"""The ways in which a loss is scaled, behind one protocol."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import tensorflow as tf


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

    def now(self) -> Any:
        """What a loss would be multiplied by: a number or a tensor."""


@dataclass(frozen=True)
class FixedScale:
    """A number that the user chose, as an optimizer's `loss_scale_factor`."""

    optimizer: Any
    initial: float
    variable = None
    skips = False
    unscales_itself = True

    def now(self) -> Any:
        return self.initial


@dataclass(frozen=True)
class Keras3Scale:
    optimizer: Any
    skips = True
    unscales_itself = True

    @property
    def initial(self) -> float:
        return float(self.optimizer.initial_scale)

    @property
    def variable(self) -> Any:
        return getattr(self.optimizer, "dynamic_scale", None)  # once it is built

    def now(self) -> Any:
        return self.initial if self.variable is None else tf.convert_to_tensor(self.variable.value)


@dataclass(frozen=True)
class Keras2Scale:
    optimizer: Any
    unscales_itself = False

    @property
    def initial(self) -> float:
        return float(self.optimizer.initial_scale)

    @property
    def variable(self) -> Any:
        return getattr(self.optimizer._loss_scale, "current_loss_scale", None)

    @property
    def skips(self) -> bool:
        return self.optimizer.dynamic

    def now(self) -> Any:
        return self.initial if self.variable is None else tf.convert_to_tensor(self.variable)


def loss_scale_of(optimizer: Any) -> LossScale | None:
    if hasattr(optimizer, "get_scaled_loss"):
        return Keras2Scale(optimizer)
    if hasattr(optimizer, "initial_scale"):
        return Keras3Scale(optimizer)
    factor = getattr(optimizer, "loss_scale_factor", None)
    return None if factor is None else FixedScale(optimizer, float(factor))


def scale_variables(optimizer: Any) -> list[Any]:
    """Keras 2 leaves its scale and its counter out of the optimizer's variables."""
    return list(getattr(getattr(optimizer, "_loss_scale", None), "_weights", {}).values())


def add_scale_variable(optimizer: Any, name: str, initial: tf.Tensor) -> tf.Variable:
    """For Keras 2, where checkpoints will find it."""
    return optimizer._loss_scale._add_weight(name, initial, initial.dtype)


def warn_if_misused(optimizer: Any) -> None:
    """As Keras 2 does, if the loss was never scaled or the gradients never unscaled."""
    from tf_keras.src.mixed_precision.loss_scale_optimizer import _maybe_warn_about_scaling

    _maybe_warn_about_scaling(
        optimizer._loss_has_been_scaled, optimizer._gradients_have_been_unscaled
    )


def keras_2_scalers() -> tuple[type, type]:
    """The classes that its public name chooses from: for current optimizers, and for legacy."""
    from tf_keras.src.mixed_precision import loss_scale_optimizer

    return loss_scale_optimizer.LossScaleOptimizerV3, loss_scale_optimizer.LossScaleOptimizer
