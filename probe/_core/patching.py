"""Standing in front of a method, a property or a module's function, and leaving no trace."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
Interceptor = Callable[..., Any]
"""Called with the function it stands in front of, and then that function's own arguments."""


def unconverted(function: F) -> F:
    """Keep AutoGraph out of `function`, without turning it off for what `function` calls."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


class _Patch:
    def __init__(self, owner: Any, name: str) -> None:
        self.interceptors: tuple[Interceptor, ...] = ()
        self._owner, self._name = owner, name
        self._own = vars(owner).get(name)  # None if it is inherited
        found = getattr(owner, name)
        original: Any = found.fget if isinstance(found, property) else found

        @unconverted
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            call = original
            for interceptor in self.interceptors:
                call = functools.partial(interceptor, call)
            return call(*args, **kwargs)

        self._patched = found.getter(patched) if isinstance(found, property) else patched
        setattr(owner, name, self._patched)

    def undo_if_unused(self) -> bool:
        # If someone else has wrapped it since, ours stays, and passes calls on.
        if self.interceptors or vars(self._owner).get(self._name) is not self._patched:
            return False
        if self._own is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)
        return True


_patches: dict[tuple[Any, str], _Patch] = {}
_lock = threading.RLock()  # a finalizer or a signal handler may run on the thread that holds it


class Patches:
    """A set of interceptors. Several sets can share a function and be removed in any order."""

    def __init__(self) -> None:
        self._added: dict[tuple[Any, str], Interceptor] = {}
        self._hooks: dict[Callable[..., Any], Any] = {}

    def add(self, owner: Any, name: str, interceptor: Interceptor) -> None:
        """`owner` is a class or a module. A second interceptor for the same name is ignored."""
        key = (owner, name)
        with _lock:
            if key not in self._added:
                patch = _patches[key] = _patches.get(key) or _Patch(owner, name)
                self._added[key] = interceptor
                patch.interceptors += (interceptor,)

    def add_hook(self, register: Callable[..., Any], hook: Callable[..., Any]) -> None:
        """`register` gives a handle with a `remove`. A second hook for it is ignored."""
        with _lock:
            if register not in self._hooks:
                self._hooks[register] = register(hook)

    def remove_all(self) -> None:
        with _lock:
            while self._hooks:
                self._hooks.popitem()[1].remove()
            while self._added:
                key, interceptor = self._added.popitem()
                patch = _patches[key]
                patch.interceptors = tuple(i for i in patch.interceptors if i is not interceptor)
                if patch.undo_if_unused():
                    del _patches[key]

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove_all()


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    """One argument of an intercepted call, however it was passed; None if it was not."""
    return kwargs.get(name, args[position] if position < len(args) else None)
