"""Naming what is recorded."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from probe._core.roles import Role
from probe._keras.keras_parts import variable_path


class TapName(NamedTuple):
    """It is read through str() only when it is written, by when a layer's label is settled."""

    role: Role
    label: Hashable
    suffix: str

    def __str__(self) -> str:
        return self.role.named(f"{self.label}{self.suffix}")


class VariableNames:
    """A variable keeps its name in a run, though another of the same name joins the list later."""

    def __init__(self, path_of: Callable[[Any], str] = variable_path) -> None:
        self._path_of = path_of
        self._names: dict[int, str] = {}
        self._owners: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def of(self, variables: Sequence[Any]) -> list[str]:
        names = [self._names.get(id(variable), "") for variable in variables]
        new = [i for i, name in enumerate(names) if self._owners.get(name) is not variables[i]]
        paths = [self._path_of(variables[i]) for i in new]
        for i, name in zip(new, _distinct(paths, self._owners), strict=True):
            names[i] = name
            if hasattr(variables[i], "assign"):  # a watched tensor is a new object at each step
                self._names[id(variables[i])], self._owners[name] = name, variables[i]
        return names


def name_gradients(
    gradients: Any, variables: Sequence[Any] | None, known: VariableNames, owner: str
) -> dict[str, Any]:
    """`owner` says in errors where the variables came from."""
    if isinstance(gradients, Mapping):
        pairs = list(_flatten_dict(gradients, ""))
    else:
        pairs = _pair_with_variables(_as_list(gradients), variables, known, owner)
    state = set(known.of(list(filter(is_state, variables or ()))))
    return named(Role.GRADIENT, [pair for pair in pairs if pair[0] not in state])


def is_state(variable: Any) -> bool:
    """Keras's float8 layers pass new scales through the optimizer, as if they were gradients."""
    return getattr(variable, "overwrite_with_gradient", False)


def named(role: Role, pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Each pair is a path and a tensor."""
    names = _distinct([role.named(path) for path, _ in pairs])
    return {name: tensor for name, (_, tensor) in zip(names, pairs, strict=True)}


def _flatten_dict(value: Any, prefix: str) -> Iterable[tuple[str, Any]]:
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if isinstance(item, Mapping | list | tuple):
            yield from _flatten_dict(item, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", item


def _as_list(gradients: Any) -> list[Any]:
    if hasattr(gradients, "dtype"):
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
        if not _may_be_equal(getattr(gradient, "shape", None), getattr(variable, "shape", None)):
            raise ValueError(
                f"the gradient for {name} has shape {gradient.shape}, but that variable has shape "
                f"{variable.shape}, so the list does not match {owner}; {advice}"
            )
    return list(zip(names, gradients, strict=True))


def _may_be_equal(*shapes: Any) -> bool:
    """A framework may not know a length, or even the rank."""
    if any(shape is None or getattr(shape, "rank", 0) is None for shape in shapes):
        return True
    pairs = zip(*shapes, strict=False)
    return len(shapes[0]) == len(shapes[1]) and all(None in (a, b) or a == b for a, b in pairs)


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
