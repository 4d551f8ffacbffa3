"""Changing the dtype policy of a layer that is already built. Each change can be undone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from probe._core.patching import unconverted
from probe._tf.private import functions
from probe._tf.private.layer_kinds import (
    declared_inputs,
    in_keras_2,
    makes_its_parts,
    own_variables,
    package_of,
    sublayers,
)

HALF_NAMES = ("float16", "bfloat16")
Undo = contextlib.ExitStack
_ABSENT = object()


def replace(owner: Any, name: str, value: Any, undo: Undo) -> None:
    """Set an instance's attribute behind the back of Keras's tracking."""
    undo.callback(_put, owner, name, vars(owner).get(name, _ABSENT))
    _put(owner, name, value)


def _put(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value


def set_policy(layer: Any, name: str, undo: Undo) -> None:
    """Make the layer as it would be had it been built under this policy."""
    if layer.dtype_policy.name == name:
        return
    keras = package_of(layer)
    policy = keras.mixed_precision.Policy(name)
    is_other_format = layer.variable_dtype != "float32"
    if not in_keras_2(layer) and layer.autocast and layer.compute_dtype in HALF_NAMES:
        _widen_casts_before(layer, undo)
    replace(layer, "_dtype_policy", policy, undo)
    if in_keras_2(layer):
        replace(layer, "_compute_dtype_object", tf.as_dtype(policy.compute_dtype), undo)
    for variable in own_variables(layer):
        if not tf.as_dtype(variable.dtype).is_floating:
            continue
        if is_other_format and variable.dtype != "float32":
            _store_in_float32(variable, undo)
        if in_keras_2(layer) and name != "float32" and _wants_cast_variables(layer):
            _make_autocast(variable, keras, undo)
    if isinstance(layer, keras.layers.Normalization) and layer.built:
        _recast_statistics(layer, undo)


def as_if_made_in_float32(layer: Any, callers: list[Any], undo: Undo) -> None:
    """Keras's layers hand their dtype on to their parts, and a Sequential's first to its input.

    `callers` are the layers around it, from the inside out.
    """
    for part in layer._flatten_layers() if makes_its_parts(layer) else [layer]:
        set_policy(part, "float32", undo)
    for caller in callers:
        if isinstance(caller, package_of(caller).Sequential) and sublayers(caller)[0] is layer:
            widen_inputs(caller, undo)
            layer = caller


def _widen_casts_before(layer: Any, undo: Undo) -> None:
    """Before 3.10, Keras put a layer's cast of its inputs into the model's graph, and its file."""
    for tensor in (tensor for node in layer._inbound_nodes for tensor in node.input_tensors):
        op: Any = getattr(tensor, "_keras_history", [None])[0]
        is_cast = type(op).__name__ == "Cast" and type(op).__module__.startswith("keras.")
        if is_cast and op.dtype == layer.compute_dtype and len(op._outbound_nodes) == 1:
            replace(op, "dtype", "float32", undo)
            config = op._auto_config.config
            replace(op._auto_config, "config", {**config, "dtype": "float32"}, undo)


def _store_in_float32(variable: Any, undo: Undo) -> None:
    if not isinstance(variable, tf.Variable):  # Keras 3
        replace(variable, "_value", _float32_copy(variable._value), undo)
        replace(variable, "_dtype", "float32", undo)
    else:
        copy = _float32_copy(variable)
        _become(variable, type(copy), vars(copy), undo)


def _float32_copy(variable: Any) -> Any:
    name = variable.name.removesuffix(":0")
    return tf.Variable(tf.cast(variable, tf.float32), trainable=variable.trainable, name=name)


def _wants_cast_variables(layer: Any) -> bool:
    """Keras 2 forgets `add_weight(autocast=False)` under float32. These are the layers that ask."""
    layers = package_of(layer).layers
    batch_normalization = layers.BatchNormalization.__base__
    return not isinstance(layer, batch_normalization | layers.LayerNormalization | layers.Embedding)


def _make_autocast(variable: Any, keras: Any, undo: Undo) -> None:
    """Keras 2 casts only the variables that were made under a mixed policy."""
    module = keras.src.mixed_precision.autocast_variable
    if isinstance(variable, module.AutoCastVariable):
        return
    inner = object.__new__(type(variable))
    vars(inner).update(vars(variable))
    wrapped = module.create_autocast_variable(inner)
    _become(variable, type(wrapped), vars(wrapped), undo)


def _become(variable: Any, cls: type, state: dict[str, Any], undo: Undo) -> None:
    """The object itself changes, since lists, regularizers and tied layers all refer to it."""

    def assume(cls: type, state: dict[str, Any]) -> None:
        variable.__class__, variable.__dict__ = cls, state

    undo.callback(assume, type(variable), vars(variable))
    assume(cls, dict(state))


def _recast_statistics(layer: Any, undo: Undo) -> None:
    """Normalization holds its mean and variance as constants in its compute dtype."""
    for name in ("mean", "variance"):
        given, held = getattr(layer, f"input_{name}"), getattr(layer, name)
        exact = np.asarray(getattr(layer, f"adapt_{name}") if given is None else given, np.float32)
        is_whole = exact.size == held.shape.num_elements()
        exact = exact.reshape(held.shape) if is_whole else np.broadcast_to(exact, held.shape)
        replace(layer, name, tf.cast(exact, layer.compute_dtype), undo)


def narrows_inputs(graph: Any) -> bool:
    """A Sequential with no `Input` takes its batch in the dtype of its first layer."""
    return any(tensor.dtype in HALF_NAMES for tensor in declared_inputs(graph))


def widen_inputs(graph: Any, undo: Undo) -> None:
    for tensor in declared_inputs(graph):
        if tensor.dtype not in HALF_NAMES:
            continue
        input_layer = tensor._keras_history[0]
        if in_keras_2(graph):
            replace(tensor, "_type_spec", tf.TensorSpec(tensor.shape, tf.float32), undo)
            set_policy(input_layer, "float32", undo)
        else:
            replace(tensor, "_dtype", "float32", undo)
            replace(input_layer, "_dtype", "float32", undo)


def wrap_call(layer: Any, around: Callable[..., Any], undo: Undo) -> None:
    """Route one layer's `call` through `around(call, ...)`, in place of any earlier wrapper."""
    unwrap_call(layer, undo)
    call, is_converted = layer.call, in_keras_2(layer) and layer._should_use_autograph()

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        inner = call
        if is_converted and not tf.executing_eagerly():
            autograph = tf.__internal__.autograph
            inner = autograph.tf_convert(call, autograph.control_status_ctx())
        return around(inner, *args, **kwargs)

    # Keras reads the signature, to know whether to pass `training` and `mask`.
    wrapped = unconverted(tf.__internal__.decorator.make_decorator(call, wrapper))
    wrapped.probe_wrapping = (around, vars(layer).get("call", _ABSENT))
    replace(layer, "call", wrapped, undo)


def wrapper_of(layer: Any) -> Any:
    """The `around` that `wrap_call` was given, or None."""
    return getattr(vars(layer).get("call"), "probe_wrapping", (None,))[0]


def unwrap_call(layer: Any, undo: Undo) -> None:
    if wrapper_of(layer):
        replace(layer, "call", layer.call.probe_wrapping[1], undo)


def forget_traces(layer: Any, undo: Undo) -> None:
    """Graphs that were traced before a change would go on running in the old dtypes."""
    for name in ("train_function", "test_function", "predict_function"):
        if vars(layer).get(name) is not None:
            replace(layer, name, None, undo)
    if functions.is_tf_function(call := layer.call):
        replace(layer, "call", call._clone(call.python_function), undo)
