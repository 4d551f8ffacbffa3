"""Finding and replacing the tensors in whatever a layer returns."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


def replaced(value: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """A container is copied without its constructor, which may take anything.

    One that cannot be copied is given back as it is, once its leaves have been seen.
    """
    if is_leaf(value):
        return change(value)
    old = _items(value)
    new = {key: replaced(item, is_leaf, change) for key, item in old.items()}
    if changed := {key: item for key, item in new.items() if item is not old[key]}:
        with contextlib.suppress(Exception):
            return _copy_with(value, changed)
    return value


def leaves(value: Any, path: str = "") -> list[tuple[str, Any]]:
    """What nested lists and dicts hold, each with its path."""
    if not isinstance(value, (Mapping, list, tuple)):  # torch.compile reads no union here
        return [(path[:-1] or "0", value)]
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return [leaf for key, item in items for leaf in leaves(item, f"{path}{key}/")]


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        keys = list(value)
        with contextlib.suppress(TypeError):  # keys of several types
            keys = sorted(keys)
        return {key: value[key] for key in keys}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    is_record = dataclasses.is_dataclass(type(value))
    fields = dataclasses.fields(value) if is_record else getattr(type(value), "__attrs_attrs__", ())
    return {field.name: getattr(value, field.name, None) for field in fields}


def _copy_with(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        result = tuple.__new__(type(value), (changed.get(i, x) for i, x in enumerate(value)))
        getattr(result, "__dict__", {}).update(getattr(value, "__dict__", {}))
        return result
    other = copy.copy(value)
    for key, item in changed.items():
        if isinstance(other, Mapping | list):
            assert isinstance(other, MutableMapping | list)
            other[key] = item
        else:
            object.__setattr__(other, key, item)
    return other
