"""The models and the optimizer that own a step's variables, and those variables as NumPy data."""

from __future__ import annotations

import gc
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from probe._storage.failure import Variables
from probe._tf.private import accesses, keras_parts
from probe._tf.private.loss_scales import scale_variables
from probe._tf.private.variables import handles_of, optimizer_variables, variable_path


def models_with(handle_keys: Collection[int]) -> list[Any]:
    """The outermost live models and modules that have a trainable variable among these."""
    roots = (tf.Module, *(package.layers.Layer for package in keras_parts.loaded_packages()))
    everything = gc.get_objects()
    # By type(), because isinstance would wake lazy proxies.
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, roots)}
    found = []
    for candidate in (item for item in everything if type(item) in kinds):
        try:
            trained, own = _ids(candidate.trainable_variables), _ids(candidate.variables)
        except (AttributeError, TypeError, ValueError):  # not yet built
            continue
        if not trained.isdisjoint(handle_keys):
            found.append((own, candidate))
    found.sort(key=lambda pair: (-len(pair[0]), not keras_parts.is_keras_model(pair[1])))
    return [m for i, (own, m) in enumerate(found) if not any(own <= o for o, _ in found[:i])]


def models_of(variables: Sequence[Any]) -> list[Any]:
    return models_with(_ids(variables))


def handle_ids(models: Sequence[Any], optimizer: Any) -> set[int]:
    return _ids([v for model in models for v in model.variables] + _state_of(optimizer))


def values_of(models: Sequence[Any], optimizer: Any) -> tuple[list[Variables], Variables]:
    return [_values(model.variables) for model in models], _values(_state_of(optimizer))


def restore(models: list[Variables], saved_state: Variables, model: Any, optimizer: Any) -> None:
    """Changes nothing unless everything fits."""
    if not hasattr(model, "variables"):
        raise TypeError(f"model must be a Keras model or a tf.Module, not {model!r}")
    variables = list(model.variables)
    paths = list(map(variable_path, variables))
    # Of several models, the one of the same shapes; of several such, the one of the same names.
    best = min(
        models,
        key=lambda saved: (bool(_mismatch(variables, saved)), [p for p, _ in saved] != paths),
        default=[],
    )
    pairs = _paired(variables, best, "the model")
    if optimizer is not None:
        if _mismatch(_state_of(optimizer), saved_state):
            keras_parts.build_optimizer(optimizer, model.trainable_variables)
        pairs += _paired(_state_of(optimizer), saved_state, "the optimizer")
    for variable, value in pairs:
        variable.assign(value)


def _paired(variables: list[Any], saved: Variables, owner: str) -> list[tuple[Any, np.ndarray]]:
    by_path, paths = dict(saved), list(map(variable_path, variables))
    if len(by_path) == len(saved) and sorted(by_path) == sorted(paths):
        saved = [(path, by_path[path]) for path in paths]  # freezing a layer can change the order
    if mismatch := _mismatch(variables, saved):
        raise ValueError(f"{owner} is not like the one that failed: {mismatch}")
    return [(variable, value) for variable, (_, value) in zip(variables, saved, strict=True)]


def _mismatch(variables: list[Any], saved: Variables) -> str:
    if len(variables) != len(saved):
        advice = "" if variables else "; build it first"
        return f"it has {len(variables)} variables, and that had {len(saved)}{advice}"
    for variable, (path, value) in zip(variables, saved, strict=True):
        if tuple(variable.shape) != value.shape:
            name, shape = variable_path(variable), tuple(variable.shape)
            return f"{name} has shape {shape}, and {path} had {value.shape}"
    return ""


def as_data(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A sparse or ragged tensor becomes the list of its parts, and what is not data, None."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, tf.SparseTensor | tf.RaggedTensor):
            return [convert(part) for part in tf.nest.flatten(leaf, expand_composites=True)]
        if leaf is None or type(leaf) in (bool, int, float, str):
            return leaf
        if getattr(leaf, "dtype", None) == tf.string:
            return np.array(leaf.numpy(), object)
        array = np.asarray(leaf) if hasattr(leaf, "__array__") else None
        return None if array is None or array.dtype == object else array

    return tf.nest.map_structure(convert, arguments)


def _state_of(optimizer: Any) -> list[Any]:
    if optimizer is None:
        return []
    state = [*optimizer_variables(optimizer), *scale_variables(optimizer)]
    return list({id(variable): variable for variable in state}.values())


def _ids(variables: Sequence[Any]) -> set[int]:
    return {id(handle) for variable in variables for handle in handles_of(variable)}


def _values(variables: Sequence[Any]) -> Variables:
    # By the handle, because Keras 2 may hand out a cast copy.
    return [(variable_path(v), np.asarray(accesses.read(handles_of(v)[0]))) for v in variables]
