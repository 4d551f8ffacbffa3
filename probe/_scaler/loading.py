"""Letting Keras load a model with the scaler or a plan, after a bare `import probe`."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

import wrapt

from probe._keras import planned

_CLASSES = {
    "keras": ("keras_3", ["LossScaleOptimizer"]),
    "tf_keras": ("keras_2", ["Keras2Scaler", "LegacyScaler"]),
}


def register_with_keras() -> None:
    """Now for a Keras that is imported already, and for the others when they are."""
    for package in _CLASSES:
        wrapt.register_post_import_hook(_register, package)


def import_scalers(package: ModuleType) -> ModuleType:
    return importlib.import_module(f"probe._scaler.{_CLASSES[package.__name__][0]}")


def _register(package: ModuleType) -> None:
    # A package that is part-way through its own import has no `utils` yet.
    if utils := getattr(package, "utils", None):
        for name in _CLASSES[package.__name__][1]:
            utils.get_custom_objects().setdefault(f"probe>{name}", _loader(package, name))
        planned.register_loader(package)


def _loader(package: ModuleType, name: str) -> type:
    """Stands in for the class, whose module is slow to import, until that registers itself."""

    class Loader:
        @staticmethod
        def from_config(config: dict[str, Any], custom_objects: Any = None) -> Any:
            return getattr(import_scalers(package), name).from_config(config, custom_objects)

    return Loader
