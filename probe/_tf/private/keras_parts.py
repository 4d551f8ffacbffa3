"""Layers and optimizers, of Keras 3 and of Keras 2 (tf_keras) alike."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

PACKAGES = ("keras", "tf_keras")
_CARRIED = ("_keras_mask", "_keras_logits")


def loaded_packages() -> list[ModuleType]:
    """Those that have finished importing."""
    found = (sys.modules.get(name) for name in PACKAGES)
    return [package for package in found if package and hasattr(package, "__version__")]


def optimizer_methods(package: ModuleType, *names: str) -> list[tuple[type, str]]:
    """Every optimizer class that defines one of these methods itself, with the method's name."""
    roots = [package.optimizers.Optimizer, package.mixed_precision.LossScaleOptimizer]
    if is_keras_2(package):
        roots.append(package.optimizers.legacy.Optimizer)
    family = {kin for root in roots for cls in (root, *_descendants(root)) for kin in cls.__mro__}
    return [(kin, name) for kin in family for name in names if name in vars(kin)]


def is_keras_2(package: ModuleType) -> bool:
    return package.__name__ == "tf_keras"


def _descendants(cls: type) -> Iterator[type]:
    children: list[type] = cls.__subclasses__()
    for child in children:
        yield child
        yield from _descendants(child)


def known_variables(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "_trainable_variables", ()))


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    """Make its variables, unless it has them."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(inner, "_create_all_weights"):  # Keras 2's legacy optimizers
        inner._create_all_weights(variables)
    elif not hasattr(inner, "built"):
        inner.build(variables)
    elif not optimizer.built:
        optimizer.build(variables)


@contextlib.contextmanager
def one_step_a_call(model: Any) -> Iterator[None]:
    """Keras 3 stops where its batches end. Keras 2 would begin another step, and fail in it."""
    count = getattr(model, "_steps_per_execution", None)
    if not isinstance(count, tf.Variable):
        yield
        return
    usual = count.read_value()
    try:
        count.assign(1)
        yield
    finally:
        count.assign(usual)


def layers_of(model: Any) -> list[Any] | None:
    """The model and all layers within it; None if it is not made of Keras layers."""
    return list(model._flatten_layers()) if hasattr(model, "_flatten_layers") else None


def compute_dtype(model: Any) -> str | None:
    """The narrowest dtype that the model computes in, as far as Keras knows."""
    if layers := layers_of(model):
        dtypes = {layer.compute_dtype for layer in layers}
        return next((d for d in ("float16", "bfloat16", "float32") if d in dtypes), None)
    dtypes = {p.mixed_precision.global_policy().compute_dtype for p in loaded_packages()}
    return next((d for d in ("float16", "bfloat16") if d in dtypes), None)


def carry_over(source: tf.Tensor, copy: tf.Tensor) -> None:
    """Give `copy` what Keras's masking and losses would have read from `source`."""
    if not tf.executing_eagerly() and source.op.type in ("Softmax", "Sigmoid"):
        copy._keras_logits = source.op.inputs[0]
    for attribute in _CARRIED:
        if hasattr(source, attribute):
            setattr(copy, attribute, getattr(source, attribute))


class Keras2Callback:
    """What Keras 2 asks of a callback, so that one class serves both versions."""

    _supports_tf_logs = True
    _chief_worker_only = False

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False


def is_symbolic(value: Any) -> bool:
    """Whether it stands for a tensor while a functional model is put together."""
    return type(value).__name__.endswith("KerasTensor")


def has_stock_train_step(model: Any) -> bool:
    return getattr(model.train_step, "__module__", "").partition(".")[0] in PACKAGES


def require_tensorflow_backend(model: Any = None) -> None:
    """For a Keras 3 model; with no `model`, for any that this process could be given."""
    keras = sys.modules.get("keras")
    if keras is None or not hasattr(keras, "backend") or keras.backend.backend() == "tensorflow":
        return
    if isinstance(model, keras.Layer) or (model is None and "tf_keras" not in sys.modules):
        raise RuntimeError(
            f"probe needs Keras's TensorFlow backend, and Keras is on {keras.backend.backend()}; "
            "set KERAS_BACKEND=tensorflow before importing keras"
        )


def optimizer_name(optimizer: Any) -> str:
    if hasattr(optimizer, "inner_optimizer"):
        return "loss_scale_optimizer"
    return str(getattr(optimizer, "name", None) or type(optimizer).__name__).lower()


def is_keras_model(candidate: Any) -> bool:
    return any(isinstance(candidate, keras.Model) for keras in loaded_packages())


def require_keras_layer(model: Any) -> None:
    require_tensorflow_backend(model)
    if not any(isinstance(model, keras.layers.Layer) for keras in loaded_packages()):
        raise TypeError(f"model must be a Keras model, not {type(model).__name__}")


def forget_symbolic_losses(layer: Any) -> None:
    """Drop what `add_loss` kept during the trace, which would break `layer.losses` afterwards."""
    if hasattr(layer, "_loss_ids"):
        layer._losses[:] = [loss for loss in layer._losses if not tf.is_symbolic_tensor(loss)]
    elif hasattr(layer, "_thread_local"):
        layer._thread_local.eager_losses = []
