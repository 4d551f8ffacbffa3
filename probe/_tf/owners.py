"""The models and the optimizer that own a step's variables, and those variables as NumPy data."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from probe._core.weak import live_instances
from probe._keras import keras_parts
from probe._keras.keras_parts import variable_path
from probe._storage.failure import SavedStep, Variables
from probe._tf.private import accesses
from probe._tf.private.functions import read_only_array
from probe._tf.private.loss_scales import scale_variables
from probe._tf.private.variables import handles_of, optimizer_variables

# An optimizer's variables are named by where it happened to be built.
_SCOPES = ("cond", "while", "loss_scale_optimizer")


def models_with(handle_keys: Collection[int]) -> list[Any]:
    """The outermost live models and modules that have a trainable variable among these."""
    roots = (tf.Module, *(package.layers.Layer for package in keras_parts.loaded_packages()))
    found = []
    for candidate in live_instances(*roots):
        try:
            trained, own = _ids(candidate.trainable_variables), _ids(candidate.variables)
        except (AttributeError, TypeError, ValueError):  # not yet built
            continue
        if not trained.isdisjoint(handle_keys):
            found.append((own, candidate))
    found.sort(key=lambda pair: (-len(pair[0]), *_obscurity(pair[1])))
    return [m for i, (own, m) in enumerate(found) if not any(own <= o for o, _ in found[:i])]


def _obscurity(model: Any) -> tuple[bool, bool]:
    """A Sequential holds a Functional of the same variables, which its user has never seen."""
    return not keras_parts.is_keras_model(model), type(model).__name__ == "Functional"


def models_of(variables: Sequence[Any]) -> list[Any]:
    return models_with(_ids(variables))


def handle_ids(models: Sequence[Any], optimizer: Any) -> set[int]:
    return _ids([v for model in models for v in model.variables] + _state_of(optimizer))


def values_of(models: Sequence[Any], optimizer: Any) -> tuple[list[Variables], Variables]:
    return [_values(model.variables) for model in models], _values(_state_of(optimizer))


def kind_of(optimizer: Any) -> str:
    """A loss scaler is of the kind of the optimizer that it wraps."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return "" if inner is None else type(inner).__name__


def restore(failed: SavedStep, model: Any, optimizer: Any) -> None:
    """Changes nothing unless everything fits."""
    if not hasattr(model, "variables"):
        raise TypeError(f"model must be a Keras model or a tf.Module, not {model!r}")
    variables = list(model.variables)
    paths = list(map(variable_path, variables))
    # Of several models, the one of the same shapes; of several such, the one of the same names.
    best = min(
        failed.models,
        key=lambda saved: (bool(_mismatch(variables, saved)), [p for p, _ in saved] != paths),
        default=[],
    )
    pairs = _paired(variables, best, "the model")
    if optimizer is not None:
        if failed.optimizer_kind not in ("", kind := kind_of(optimizer)):
            raise _unlike("the optimizer", f"it is {kind}, and that was {failed.optimizer_kind}")
        saved = sorted(failed.optimizer, key=lambda pair: _is_scale_memory(pair[0]))
        if _mismatch(_state_of(optimizer), saved):
            keras_parts.build_optimizer(optimizer, model.trainable_variables)
        slots = _paired(_state_of(optimizer), saved, "the optimizer")
        _check_roles(optimizer, failed, paths)
        pairs += slots
    for variable, value in pairs:
        variable.assign(value)


def _check_roles(optimizer: Any, failed: SavedStep, model_paths: list[str]) -> None:
    """Slots of one shape may mean other things, as with `amsgrad` and `use_ema`. Their names tell.

    Where the kind was not saved, the optimizer's own name in them has to tell that too.
    """
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    names = [keras_parts.optimizer_name(each) for each in (optimizer, inner)]
    known = _words([*model_paths, *(path for path, _ in failed.optimizer), *_SCOPES])
    known |= _words(names if failed.optimizer_kind else [])
    for path in map(variable_path, _state_of(inner)):
        if not _words([path]) <= known:
            raise _unlike("the optimizer", f"that had nothing like {path}")


def _words(paths: Sequence[str]) -> set[str]:
    return {word for path in paths for word in re.findall("[a-z]+", path.lower())}


def _unlike(owner: str, how: str) -> ValueError:
    return ValueError(f"{owner} is not like the one that failed: {how}")


def _paired(variables: list[Any], saved: Variables, owner: str) -> list[tuple[Any, np.ndarray]]:
    by_path, paths = dict(saved), list(map(variable_path, variables))
    if len(by_path) == len(saved) and sorted(by_path) == sorted(paths):
        saved = [(path, by_path[path]) for path in paths]  # freezing a layer can change the order
    if mismatch := _mismatch(variables, saved):
        raise _unlike(owner, mismatch)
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


def _state_of(optimizer: Any) -> list[Any]:
    if optimizer is None:
        return []
    state = [*optimizer_variables(optimizer), *scale_variables(optimizer)]
    unique = {id(variable): variable for variable in state}.values()
    return sorted(unique, key=lambda variable: _is_scale_memory(variable_path(variable)))


def _is_scale_memory(path: str) -> bool:
    """It goes last. Version 0.1 saved it ahead of the inner optimizer's variables."""
    return "scale_memory" in path


def _ids(variables: Sequence[Any]) -> set[int]:
    return {id(handle) for variable in variables for handle in handles_of(variable)}


def _values(variables: Sequence[Any]) -> Variables:
    # By the handle, because Keras 2 may hand out a cast copy.
    return [(variable_path(v), _array(accesses.read(handles_of(v)[0]))) for v in variables]


def _array(tensor: tf.Tensor) -> np.ndarray:
    return np.asarray(read_only_array(tensor), object if tensor.dtype == tf.string else None)
