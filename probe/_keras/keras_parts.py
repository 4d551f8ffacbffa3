"""Layers and optimizers, of Keras 3 and of Keras 2 (tf_keras) alike."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from probe._core.frameworks import TENSORFLOW, framework_of, refuse_unless_tensorflow
from probe._keras import private

PACKAGES = ("keras", "tf_keras")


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


def variable_path(variable: Any) -> str:
    name = getattr(variable, "path", None) or getattr(variable, "name", None)
    return (name or "tensor").removesuffix(":0")


def state_path(optimizer: Any) -> Callable[[Any], str]:
    """As on TensorFlow, where a fit builds the inner optimizer's slots under the scaler's name."""
    scope = f"{optimizer.name}/" if hasattr(optimizer, "inner_optimizer") else ""

    def path_of(variable: Any) -> str:
        is_slot = variable.name != "learning_rate"
        return scope + variable.path.removeprefix(scope) if is_slot else variable.path

    return path_of


def loss_scale(optimizer: Any, state: Sequence[Any] | None = None) -> Any:
    """Of Keras 3's. `state` has the values of its variables, if they are not in the variables."""
    variable = getattr(optimizer, "dynamic_scale", None)
    if variable is None:
        return getattr(optimizer, "initial_scale", None) or optimizer.loss_scale_factor
    if state is None:
        return variable.value
    return next(x for v, x in zip(optimizer.variables, state, strict=True) if v is variable)


def clips(optimizer: Any) -> bool:
    both = optimizer, getattr(optimizer, "inner_optimizer", None)
    ways = ("clipnorm", "global_clipnorm", "clipvalue")
    return any(getattr(each, way, None) is not None for each in both for way in ways)


@private.KNOWN_VARIABLES.otherwise([])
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


@private.LAYERS.otherwise(None)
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


def backend(package: ModuleType) -> str:
    return TENSORFLOW if is_keras_2(package) else package.backend.backend()


def packages_on(framework: str | None) -> list[ModuleType]:
    return [package for package in loaded_packages() if backend(package) == framework]


def backend_of(value: Any) -> str | None:
    """None unless it is a Keras layer or optimizer."""
    for package in loaded_packages():
        if isinstance(value, package.layers.Layer | package.optimizers.Optimizer):
            return backend(package)
    return None


def require_tensorflow(feature: str, *given: Any) -> None:
    """`given` are a model or a step, and its arguments."""
    found = (backend_of(getattr(x, "__self__", x)) or framework_of(x) for x in given)
    refuse_unless_tensorflow(feature, next(filter(None, found), None))


def optimizer_name(optimizer: Any) -> str:
    if hasattr(optimizer, "inner_optimizer"):
        return "loss_scale_optimizer"
    return str(getattr(optimizer, "name", None) or type(optimizer).__name__).lower()


def is_keras_model(candidate: Any) -> bool:
    return any(isinstance(candidate, keras.Model) for keras in loaded_packages())


def require_keras_layer(model: Any) -> None:
    require_tensorflow("probe.plan", model)
    if not any(isinstance(model, keras.layers.Layer) for keras in loaded_packages()):
        raise TypeError(f"model must be a Keras model, not {type(model).__name__}")


def regularized_variables(model: Any) -> list[Any]:
    """Keras 2 does not say which of a layer's they are, so there its first stands for them."""
    layers = (layer for layer in layers_of(model) or () if getattr(layer, "_callable_losses", ()))
    firsts = [variable for layer in layers for variable in layer.trainable_weights[:1]]
    return firsts + [v for v in model.trainable_weights if getattr(v, "regularizer", None)]
