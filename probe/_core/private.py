"""Leaning on a framework's private names, any of which its next version may lack.

Each framework has one table of `Feature`s, listed in `TABLES`. Its code takes private modules
through `imported`, and asks a feature whether it `works` before it relies on that feature's names.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any, NoReturn, TypeVar, cast

from probe._core.warn import Unsupported, warn_of

F = TypeVar("F", bound=Callable[..., Any])

TABLES = {
    "tensorflow": "probe._tf.private.names",
    "keras": "probe._keras.private",
    "jax": "probe._jax.private",
    "torch": "probe._torch.private",
}
"""For each framework, the module that declares its features."""


class Feature:
    """`action` completes "probe cannot ...". `names` lists, for each owner, what is used of it.

    An owner is a module or a class. Followed by "()", it stands for the objects that a class or a
    function makes, and the names are attributes that it sets on them.
    """

    def __init__(self, action: str, names: Mapping[str, str]) -> None:
        self.action = action
        self.names = [f"{owner}.{name}" for owner, some in names.items() for name in some.split()]
        self.packages = sorted(set(map(_package, self.names)))
        self._missing: dict[str, list[str]] = {}

    def missing(self) -> list[str]:
        """Only of the packages that have been imported."""
        for package in self.packages:
            if package not in self._missing and sys.modules.get(package):
                own = (name for name in self.names if _package(name) == package)
                self._missing[package] = [name for name in own if not _exists(name)]
        return [name for names in self._missing.values() for name in names]

    def complaint(self) -> str:
        first, *more = self.missing()
        package = sys.modules[_package(first)]
        version = f"{package.__name__} {getattr(package, '__version__', '')}".strip()
        rest = f", and {len(more)} more that probe doctor lists" if more else ""
        return f"cannot {self.action}: {version} lacks {first}{rest}"

    def works(self) -> bool:
        """Warns once if it does not."""
        if missing := self.missing():
            warn_of(Unsupported(self.complaint()))
        return not missing

    def require(self) -> None:
        """For a call that has nothing else to do. `on_failure` makes one warning of the error."""
        if self.missing():
            raise Unsupported(self.complaint())

    def otherwise(self, answer: Any) -> Callable[[F], F]:
        """Decorates a function, which gives `answer` if this feature does not work."""

        def decorate(function: F) -> F:
            @functools.wraps(function)
            def guarded(*args: Any, **kwargs: Any) -> Any:
                return function(*args, **kwargs) if self.works() else answer

            return cast(F, guarded)

        return decorate


def imported(path: str) -> Any:
    """A module, or something in one. If it is gone, only using it is an error."""
    parent, _, name = path.rpartition(".")
    # An import comes last, since it would replace a public namespace with a folder of its name.
    with contextlib.suppress(AttributeError):
        if parent and not isinstance(owner := imported(parent), _Gone):
            return getattr(owner, name)
    try:
        return importlib.import_module(path)
    except ImportError:
        return _Gone(path)


def features_of(framework: str) -> list[Feature]:
    """Imports it, and the other packages that they name, if those are installed."""
    importlib.import_module(framework)
    table = vars(importlib.import_module(TABLES[framework])).values()
    features = [each for each in table if isinstance(each, Feature)]
    for package in {package for feature in features for package in feature.packages}:
        imported(package)
    return features


class _Gone:
    def __init__(self, path: str) -> None:
        self.__path = path

    def __getattr__(self, name: str) -> _Gone:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Gone(f"{self.__path}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(f"{self.__path} is missing; run probe doctor")

    def __instancecheck__(self, instance: Any) -> bool:
        return False

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return ()


def _package(name: str) -> str:
    return name.partition(".")[0]


def _exists(name: str) -> bool:
    path, is_of_instances, attribute = name.partition("().")
    found = imported(path)
    if isinstance(found, _Gone):
        return False
    # Its code is read, since making an object would use up a name or a seed.
    return not is_of_instances or hasattr(found, attribute) or attribute in _mentions(found)


@functools.cache
def _mentions(maker: Any) -> frozenset[Any]:
    classes = getattr(maker, "__mro__", ())
    members = [member for cls in classes for member in vars(cls).values()] or [maker]
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    codes = (function.__code__ for function in functions if inspect.isfunction(function))
    return frozenset(word for code in codes for word in _words(code))


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant
