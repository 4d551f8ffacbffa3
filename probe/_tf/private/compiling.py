"""Giving a planned model's optimizer a loss scaler, now and whenever it is compiled again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

from probe._core.patching import unconverted
from probe._core.private import imported
from probe._core.warn import WarnOnce
from probe._keras.keras_parts import known_variables
from probe._tf.private.layer_kinds import in_keras_2, package_of
from probe._tf.private.loss_scales import loss_scale_of, restart_at
from probe._tf.private.names import CLONING
from probe._tf.private.policies import Undo, replace

KERAS_SCALE = 2.0**15
"""Where Keras's loss scaler starts."""


def scale_loss_when_compiled(model: Any, scale: float, learnt: float | None = None) -> None:
    """Keras adds a scaler only if the model itself is float16, and starts it at its own scale.

    `learnt` is the scale that a saved model had reached.
    """

    @functools.wraps(type(model).compile.__get__(model))
    def compile_with_scaler(*args: Any, **kwargs: Any) -> None:
        before = getattr(model, "optimizer", None)
        with _adding_no_scaler(model):
            type(model).compile(model, *args, **kwargs)
        optimizer = getattr(model, "optimizer", None)
        if kwargs.get("auto_scale_loss", True) and optimizer is not None:
            # Keras 2 would refuse to wrap the same optimizer again.
            if optimizer is getattr(before, "inner_optimizer", None):
                model.optimizer = before
            add_loss_scaler(model, scale)
        if kwargs.get("from_serialized"):  # Keras 2 is loading an .h5 file or a SavedModel
            _resume(model)

    vars(compile_with_scaler).update(scale=scale, learnt=learnt)
    vars(model)["compile"] = compile_with_scaler


def planned_scales(model: Any) -> list[float | None] | None:
    """The arguments for `scale_loss_when_compiled`, in a copy of the model."""
    if (scale := getattr(vars(model).get("compile"), "scale", None)) is None:
        return None
    # Keras 2 leaves its scaler's state out of a .keras file.
    variable = _scale_variable(model) if in_keras_2(model) else None
    with tf.init_scope():
        is_unknown = variable is None or not tf.executing_eagerly()
        return [scale, None if is_unknown else float(tf.convert_to_tensor(variable))]


def compile_as_saved(model: Any, compile_from_config: Callable[[], None]) -> None:
    """The config has the scaler, if the saved model had one."""
    with _adding_no_scaler(model), Undo() as undo:
        replace(model, "compile", type(model).compile.__get__(model), undo)
        compile_from_config()
    _resume(model)


def _resume(model: Any) -> None:
    planned = vars(model).get("compile")
    if hasattr(planned, "scale") and hasattr(getattr(model, "optimizer", None), "inner_optimizer"):
        _mend(model.optimizer)
        if (learnt := vars(planned)["learnt"]) and (variable := _scale_variable(model)) is not None:
            variable.assign(learnt)


def add_loss_scaler(model: Any, scale: float, replacing: float | None = None) -> None:
    """A scaler that is there keeps its scale, unless that is Keras's default or `replacing`."""

    def scaled(optimizer: Any) -> Any:
        if not hasattr(optimizer, "inner_optimizer"):
            return _wrapped(model, optimizer, scale)
        is_open = optimizer.initial_scale in {KERAS_SCALE, replacing} - {scale}
        is_dynamic = getattr(optimizer, "dynamic", True)
        if is_open and is_dynamic and not hasattr(optimizer, "_probe_scaler"):
            restart_at(optimizer, scale)
        return optimizer

    _change_optimizer(model, scaled)


def remove_loss_scaler(model: Any) -> None:
    def bare(optimizer: Any) -> Any:
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        vars(inner).pop("_is_wrapped_by_loss_scale_optimizer", None)  # Keras 2's
        return inner

    stop_scaling_when_compiled(model)
    _change_optimizer(model, bare)


def stop_scaling_when_compiled(model: Any) -> float | None:
    """Gives the scale that it would have used."""
    scale = getattr(vars(model).get("compile"), "scale", None)
    if scale is not None:
        del vars(model)["compile"]
    return scale


@CLONING.otherwise([])
def graph_cloners(package: ModuleType) -> list[tuple[ModuleType, str]]:
    """What `clone_model` calls, under whichever name it was imported."""
    module = imported(f"{package.__name__}.src.models.cloning")
    return [(module, "_clone_sequential_model"), (module, "_clone_functional_model")]


def _scale_variable(model: Any) -> Any:
    scale = loss_scale_of(getattr(model, "optimizer", None))
    return scale and scale.variable


def _change_optimizer(model: Any, change: Callable[[Any], Any]) -> None:
    if getattr(model, "optimizer", None) is None:
        return
    in_scope = tf.distribute.has_strategy()
    with contextlib.nullcontext() if in_scope else model.distribute_strategy.scope():
        model.optimizer = tf.nest.map_structure(change, model.optimizer)  # Keras 2 takes several
    if hasattr(model, "_compile_config"):  # which is what a file and a clone get
        model._compile_config.config["optimizer"] = model.optimizer


@contextlib.contextmanager
def _adding_no_scaler(model: Any) -> Iterator[None]:
    with Undo() as undo:
        replace(model, "_dtype_policy", package_of(model).mixed_precision.Policy("float32"), undo)
        yield


def _wrapped(model: Any, optimizer: Any, scale: float) -> Any:
    scaler = package_of(model).mixed_precision.LossScaleOptimizer(optimizer, initial_scale=scale)
    _mend(scaler)
    if not in_keras_2(model) and optimizer.built:
        with Undo() as undo:  # to build it again could lose its state
            replace(optimizer, "build", lambda variables: None, undo)
            scaler.build(known_variables(optimizer))
    return scaler


def _mend(scaler: Any) -> None:
    """What worked with the bare optimizer must work with the scaler that a plan adds."""
    inner = scaler.inner_optimizer
    if hasattr(scaler, "_probe_scaler"):
        return
    if hasattr(scaler, "scale_loss"):
        _guard_unscaled_gradients(scaler)
    elif hasattr(inner, "load_own_variables"):
        # Keras 2's own raises on a file from before the first step, and loads no state from .h5.
        vars(scaler).update(
            load_own_variables=inner.load_own_variables, set_weights=inner.set_weights
        )


def _guard_unscaled_gradients(scaler: Any) -> None:
    """Keras 3's scaler divides the gradients by its scale, even if the loss was never scaled."""
    has_scaled, warn = False, WarnOnce()

    @unconverted
    def scale_loss(loss: Any) -> Any:
        nonlocal has_scaled
        has_scaled = True
        return type(scaler).scale_loss(scaler, loss)

    @unconverted
    def apply(grads: Any, trainable_variables: Any = None) -> None:
        if has_scaled:
            return type(scaler).apply(scaler, grads, trainable_variables)
        warn(
            "unscaled",
            "this step never calls optimizer.scale_loss, so it trains with no loss scale, and "
            "small float16 gradients are lost. Differentiate optimizer.scale_loss(loss).",
        )
        if not scaler.built:
            scaler.build(list(trainable_variables))
        return scaler.inner_optimizer.apply(grads, trainable_variables)

    vars(scaler).update(scale_loss=scale_loss, apply=apply)
