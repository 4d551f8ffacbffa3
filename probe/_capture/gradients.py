"""Checking and naming what is given to `record`."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from probe._core.formats import checked_scale
from probe._scan.tensors import dense_values, is_tensorflow_value
from probe._tf.private.variables import variable_path


def name_gradients(
    gradients: Any, variables: Sequence[Any] | None, owner: str
) -> dict[str, tf.Tensor | None]:
    """`owner` says in errors where the variables came from."""
    if isinstance(gradients, Mapping):
        pairs = list(_flatten_dict(gradients, ""))
    else:
        pairs = _pair_with_variables(_as_list(gradients), variables, owner)
    names = _distinct([f"grad/{name}" for name, _ in pairs])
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
    gradients: list[Any], variables: Sequence[Any] | None, owner: str
) -> list[tuple[str, Any]]:
    if variables is None:
        return [(str(index), gradient) for index, gradient in enumerate(gradients)]
    names = [variable_path(variable) for variable in variables]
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


def _distinct(names: list[str]) -> list[str]:
    """Repeats get "#2", "#3" and so on."""
    taken, seen = set(names), collections.Counter[str]()
    distinct = []
    for name in names:
        seen[name] += 1
        while seen[name] > 1 and f"{name}#{seen[name]}" in taken:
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
