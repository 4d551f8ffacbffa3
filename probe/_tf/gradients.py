"""Checking and naming what is given to `record`."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from probe._core.formats import checked_scale
from probe._core.roles import Role
from probe._scan.tensors import dense_values, is_tensorflow_value
from probe._tf.private.variables import variable_path


class VariableNames:
    """A variable keeps its name in a run, though another of the same name joins the list later."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._owners: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def of(self, variables: Sequence[Any]) -> list[str]:
        names = [self._names.get(id(variable), "") for variable in variables]
        new = [i for i, name in enumerate(names) if self._owners.get(name) is not variables[i]]
        paths = [variable_path(variables[i]) for i in new]
        for i, name in zip(new, _distinct(paths, self._owners), strict=True):
            names[i] = name
            if hasattr(variables[i], "assign"):  # a watched tensor is a new object at each step
                self._names[id(variables[i])], self._owners[name] = name, variables[i]
        return names


def name_gradients(
    gradients: Any, variables: Sequence[Any] | None, known: VariableNames, owner: str
) -> dict[str, tf.Tensor | None]:
    """`owner` says in errors where the variables came from."""
    if isinstance(gradients, Mapping):
        pairs = list(_flatten_dict(gradients, ""))
    else:
        pairs = _pair_with_variables(_as_list(gradients), variables, known, owner)
    names = _distinct([Role.GRADIENT.named(name) for name, _ in pairs])
    return {
        name: None if gradient is None else dense_values(gradient, name)
        for name, (_, gradient) in zip(names, pairs, strict=True)
    }


def _flatten_dict(value: Any, prefix: str) -> Iterable[tuple[str, Any]]:
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if isinstance(item, Mapping | list | tuple):
            yield from _flatten_dict(item, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", item


def _as_list(gradients: Any) -> list[Any]:
    if is_tensorflow_value(gradients) or hasattr(gradients, "dtype"):
        return [gradients]
    if isinstance(gradients, str) or not isinstance(gradients, Iterable):
        raise TypeError(f"record takes a list or a dict of gradients, not {gradients!r}")
    return list(gradients)


def _pair_with_variables(
    gradients: list[Any], variables: Sequence[Any] | None, known: VariableNames, owner: str
) -> list[tuple[str, Any]]:
    if variables is None:
        return [(str(index), gradient) for index, gradient in enumerate(gradients)]
    names = known.of(variables)
    advice = "pass variables=, or a dict of name to gradient"
    if len(gradients) != len(names):
        extra = f" (none for {names[len(gradients)]})" if len(names) > len(gradients) else ""
        raise ValueError(
            f"record was given {len(gradients)} gradients{extra}, but {owner} has "
            f"{len(names)} trainable variables; {advice}"
        )
    for name, gradient, variable in zip(names, gradients, variables, strict=True):
        is_dense = isinstance(gradient, tf.Tensor) and hasattr(variable, "shape")
        if is_dense and not gradient.shape.is_compatible_with(variable.shape):
            raise ValueError(
                f"the gradient for {name} has shape {gradient.shape}, but that variable has shape "
                f"{variable.shape}, so the list does not match {owner}; {advice}"
            )
    return list(zip(names, gradients, strict=True))


def _distinct(names: list[str], in_use: Container[str] = ()) -> list[str]:
    """Repeats, and names that are in use, get "#2", "#3" and so on."""
    given, seen = set(names), collections.Counter[str]()
    distinct = []
    for name in names:
        seen[name] += 1 + (not seen[name] and name in in_use)
        while seen[name] > 1 and any(f"{name}#{seen[name]}" in taken for taken in (given, in_use)):
            seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return distinct


def check_loss(loss: Any) -> Any:
    if isinstance(loss, int | float):
        return loss
    return dense_values(loss, "loss")


def check_loss_scale(scale: Any) -> Any:
    """A tensor's value is not checked: that would wait for the device."""
    if not is_tensorflow_value(scale):
        return checked_scale(scale, "loss_scale")
    tensor = tf.convert_to_tensor(scale)
    if tensor.shape.num_elements() not in (1, None):
        raise ValueError(f"loss_scale must be a scalar, not of shape {tensor.shape}")
    return tensor
