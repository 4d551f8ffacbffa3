"""Knowing an object of the user's without keeping it alive."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any


def weakly(value: Any) -> Callable[[], Any]:
    """Gives `value` for as long as it lives, and then None. Numbers and the like are kept."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def live_instances(*roots: type) -> list[Any]:
    """By type(), because isinstance would wake lazy proxies."""
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, roots)}
    return [item for item in everything if type(item) in kinds]


class WeakAttribute:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"weak_{name}"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return getattr(instance, self._name)()

    def __set__(self, instance: Any, value: Any) -> None:
        setattr(instance, self._name, weakly(value))
