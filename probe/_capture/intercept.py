"""Standing in front of a class's method, and leaving no trace afterwards."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from probe._internals.graphs import unconverted

Interceptor = Callable[..., Any]
"""Called with the method it stands in front of, and then that method's own arguments."""


class _Patch:
    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self.interceptors: tuple[Interceptor, ...] = ()

        @unconverted
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            call = original
            for interceptor in self.interceptors:
                call = functools.partial(interceptor, call)
            return call(*args, **kwargs)

        self.method = method


_patches: dict[tuple[type, str], _Patch] = {}


class Interceptions:
    """A set of interceptions. Several sets can share a method and be removed in any order."""

    def __init__(self) -> None:
        self._added: dict[tuple[type, str], Interceptor] = {}

    def add(self, cls: type, name: str, interceptor: Interceptor) -> None:
        key = (cls, name)
        if key in self._added:
            return
        if key not in _patches:
            _patches[key] = _Patch(vars(cls)[name])
            setattr(cls, name, _patches[key].method)
        _patches[key].interceptors += (interceptor,)
        self._added[key] = interceptor

    def remove_all(self) -> None:
        while self._added:
            (cls, name), interceptor = self._added.popitem()
            patch = _patches[cls, name]
            patch.interceptors = tuple(i for i in patch.interceptors if i is not interceptor)
            # If someone else has wrapped the method since, ours stays, and passes calls on.
            if not patch.interceptors and vars(cls)[name] is patch.method:
                setattr(cls, name, patch.original)
                del _patches[cls, name]
