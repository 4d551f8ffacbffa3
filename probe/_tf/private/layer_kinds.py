"""How a model's layers nest, and which casts Keras makes for each by itself."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from probe._keras.keras_parts import PACKAGES, is_keras_2, loaded_packages


def package_of(layer: Any) -> ModuleType:
    return next(keras for keras in loaded_packages() if isinstance(layer, keras.layers.Layer))


def in_keras_2(layer: Any) -> bool:
    return is_keras_2(package_of(layer))


def sublayers(layer: Any) -> list[Any]:
    """Those directly inside it. A Sequential gains an input layer late, so none is listed."""
    keras = package_of(layer)
    if isinstance(layer, keras.Sequential):
        found = layer.layers
    else:
        found = layer._flatten_layers(include_self=False, recursive=False)
    return [each for each in found if not isinstance(each, keras.layers.InputLayer)]


def own_variables(layer: Any) -> list[Any]:
    if in_keras_2(layer):
        return [*layer._trainable_weights, *layer._non_trainable_weights]
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def is_stock(layer: Any) -> bool:
    """Whether its `call` is Keras's own."""
    return type(layer).call.__module__.partition(".")[0] in PACKAGES


def is_graph(layer: Any) -> bool:
    """A Sequential or functional model: it only hands tensors from layer to layer."""
    return is_stock(layer) and isinstance(layer, package_of(layer).Model)


def makes_its_parts(layer: Any) -> bool:
    """One of Keras's own, unless it only wraps the layer or the cell that it was given."""
    layers = package_of(layer).layers
    wraps = isinstance(layer, layers.Wrapper | layers.Bidirectional) or type(layer) is layers.RNN
    return is_stock(layer) and not (is_graph(layer) or wraps)


def is_indivisible(layer: Any) -> bool:
    """Recurrent layers and wrappers carry state between, or bypass, their sublayers' casts."""
    layers = package_of(layer).layers
    return isinstance(layer, layers.RNN | layers.Wrapper | layers.Bidirectional)


def is_op_layer(layer: Any) -> bool:
    """What Keras 2 makes of `x + y` in a functional model."""
    return type(layer).__module__.endswith("core.tf_op_layer")


def autocasts(layer: Any) -> bool:
    """Whether Keras casts its inputs: all of them in Keras 3, the first argument in Keras 2."""
    return bool(layer._autocast if in_keras_2(layer) else layer.autocast)


def feeding_bare_ops(graph: Any) -> list[Any]:
    """The layers of a Keras 3 functional model whose outputs go to a `keras.ops` function."""
    if in_keras_2(graph):
        return []
    layer_class = sys.modules["keras"].layers.Layer
    nodes = [node for level in getattr(graph, "_nodes_by_depth", {}).values() for node in level]
    bare = [node for node in nodes if not isinstance(node.operation, layer_class)]
    feeders = [tensor._keras_history[0] for node in bare for tensor in node.input_tensors]
    return [each for each in feeders if isinstance(each, layer_class)]


def declared_inputs(graph: Any) -> list[Any]:
    """The symbolic inputs, to whose dtypes a Sequential or functional model casts its batch."""
    functional = getattr(graph, "_functional", graph)
    return list(getattr(functional, "inputs", None) or ())
