"""The JAX side of recording, for Probe, Callback and `probe run`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np

from probe._core.formats import checked_scale
from probe._core.frameworks import JAX
from probe._core.roles import Role
from probe._jax import private, programs, trees  # noqa: F401 (programs lowers the primitives)
from probe._jax.keras_steps import KerasSteps
from probe._jax.primitives import Write, catch_gradient_p, emit
from probe._recording.instrument import Instrument, Interception
from probe._recording.names import TapName, named
from probe._recording.options import Options
from probe._storage import chunks

Tensors = Mapping[str, Any]


class JaxInstrument(Instrument):
    framework = JAX

    def __init__(self, model: Any, options: Options, **settings: Any) -> None:
        super().__init__(model, options, **settings)
        self._keras = KerasSteps(self)

    def serves(self, options: Options) -> bool:
        return super().serves(options) and options.stop_on_error == self.options.stop_on_error

    def interceptors(self, packages: list[ModuleType]) -> list[Interception]:
        return [found for package in packages for found in self._keras.interceptors(package)]

    def is_tracing(self) -> bool:
        return private.is_tracing()

    def check_tensor(self, value: Any, label: str) -> None:
        trees.checked(value, label)

    def is_float_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array) and trees.is_float_array(value)

    def models_of(self, optimizer: Any) -> list[Any]:
        return self._keras.models_of(optimizer)

    def tap(self, value: Any, label: Hashable, suffix: str = "") -> Any:
        run = self.recorder.tap_run
        forward, backward = (
            (TapName(role, label, suffix),) for role in (Role.ACTIVATION, Role.ACTIVATION_GRADIENT)
        )
        self.write(run, forward, [value], is_training=private.is_deriving())
        if not isinstance(value, jax.core.Tracer):
            return value
        return catch_gradient_p.bind(value, write=Write(self.recorder, run, backward))

    def tap_output(self, value: Any, label: Hashable, suffix: str) -> Any:
        return private.carry_keras_mask(value, self.tap(value, label, suffix))

    def record(
        self, gradients: Any, variables: Sequence[Any] | None, loss: Any, loss_scale: Any
    ) -> Callable[[], None]:
        run, (listed, owner) = self.recorder.tap_run, self.listed_variables(variables)
        if listed is None or isinstance(gradients, Mapping):
            tensors: Tensors = named(Role.GRADIENT, trees.gradients_in(gradients))
        else:
            tensors = self._keras.gradients(run, gradients, listed, owner)
        for name, tensor in tensors.items():
            if tensor is not None:
                trees.checked(tensor, name)
        loss, loss_scale = check_loss(loss, loss_scale)
        return functools.partial(self._keras.end_users_step, tensors, loss, loss_scale)

    def end_step(
        self, run: int, gradients: Tensors, state: Tensors, loss: Any, scale: Any, skips: bool
    ) -> None:
        """`state` is whatever else is recorded with the gradients."""
        is_keras = self.model is not None or self.optimizer_of(run) is not None
        self.recorder.describe(run, framework="keras-jax" if is_keras else JAX)
        for name in (name for name, gradient in gradients.items() if gradient is None):
            self.recorder.note_no_gradient(run, name)
        present = {name: gradient for name, gradient in gradients.items() if gradient is not None}
        tensors = {**present, **state}
        extras = map(_as_floats, (np.nan if loss is None else loss, 1 if scale is None else scale))
        flags = skips * chunks.OPTIMIZER_SKIPS | (loss is not None) * chunks.HAS_LOSS
        operands = [*tensors.values(), *extras]
        self.write(run, tuple(tensors), operands, gradients=len(present), end_flags=flags)
        self.has_recorded_weights |= bool(state)
        self.recorder.count({run: 1})

    def write(
        self, run: int, names: tuple[Hashable, ...], operands: Sequence[Any], **kind: Any
    ) -> None:
        if not self.is_in_forked_child():
            may_raise = self.options.stop_on_error
            emit(Write(self.recorder, run, names, may_raise=may_raise, **kind), operands)


def check_loss(loss: Any, scale: Any) -> tuple[Any, Any]:
    """An array's value is not checked: that would wait for the device."""
    if not isinstance(loss, int | None):
        trees.checked(loss, "loss")
    if not isinstance(scale, jax.Array):
        scale = None if scale is None else checked_scale(scale, "loss_scale")
    elif scale.size != 1:
        raise ValueError(f"loss_scale must be a scalar, not of shape {scale.shape}")
    return loss, scale


def _as_floats(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value if trees.is_float_array(value) else value.astype(np.float32)
    return np.asarray(value, jax.dtypes.canonicalize_dtype(np.float64))
