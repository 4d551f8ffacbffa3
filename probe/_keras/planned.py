"""How a precision plan is written into a layer's config, and the class that Keras loads it with."""

from __future__ import annotations

import importlib
import inspect
import weakref
from types import ModuleType
from typing import Any

import wrapt

from probe._keras import keras_parts

Config = dict[str, Any]
PACKAGE, NAME = "probe", "PlannedLayer"
_KEY = "import_probe_to_load_this_plan"
"""Keras quotes it in its error, if probe is not imported."""
_taught: weakref.WeakSet[type] = weakref.WeakSet()


def own_class(cls: type) -> type:
    """The class of the user's or of Keras's for which a planned layer's stands."""
    return vars(cls).get("_probe_stands_for", cls)


def lists_its_layers(config: Config) -> bool:
    """As a Sequential or functional model's does. Each layer there keeps its own part of a plan."""
    layers = config.get("layers")
    first = layers[0] if isinstance(layers, list) and layers else None
    return isinstance(first, dict) and {"class_name", "config"} <= first.keys()


def with_record(config: Config, record: Config, *, is_graph: bool) -> Config:
    """A graph's record goes where Keras ignores it, so that a plain one loads without probe."""
    if not (is_graph and lists_its_layers(config)):
        return {**config, _KEY: record}
    first, *others = config["layers"]
    return {**config, "layers": [{**first, _KEY: {**record, "parts": []}}, *others]}


def _without_record(config: Any) -> tuple[Any, Config | None]:
    if not isinstance(config, dict):
        return config, None
    if _KEY in config:
        return {name: value for name, value in config.items() if name != _KEY}, config[_KEY]
    if not lists_its_layers(config):
        return config, None
    first, record = _without_record(config["layers"][0])
    return {**config, "layers": [first, *config["layers"][1:]]} if record else config, record


def _with_plan(package: ModuleType, layer: Any, config: Config, record: Config | None) -> Any:
    if record and keras_parts.backend(package) == "tensorflow":
        importlib.import_module("probe._tf.plan.carrying").restore(layer, record)
    elif record and (record["parts"] or record["outputs"] or not lists_its_layers(config)):
        raise RuntimeError(
            f"{layer.name} has a precision plan, which needs Keras's tensorflow backend; save the "
            "model there after probe.Plan.remove(model)"
        )
    return layer


def teach_from_config(package: ModuleType, cls: type) -> None:
    """Make `cls.from_config` restore the plan in a config. It gets any other config untouched."""
    owner = next(each for each in cls.__mro__ if "from_config" in vars(each))
    if owner in _taught:
        return

    def from_config(make: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        config, record = _without_record(args[0] if args else kwargs.pop("config", None))
        return _with_plan(package, make(config, *args[1:], **kwargs), config, record)

    _taught.add(owner)
    wrapt.wrap_function_wrapper(owner, "from_config", from_config)


def register_loader(package: ModuleType) -> None:
    """For a process in which no plan has yet been applied."""

    # A layer, since Keras then builds from the outside in, which gives variables their paths.
    class Loader(package.layers.Layer):  # type: ignore[name-defined]
        @staticmethod
        def from_config(config: Config, custom_objects: Any = None) -> Any:
            config, record = _without_record(config)
            layer = _of_own_class(package, config, record or {}, custom_objects)
            return _with_plan(package, layer, config, record)

    package.utils.get_custom_objects()[f"{PACKAGE}>{NAME}"] = Loader
    for graph in (package.Model, package.Sequential):  # an .h5 file knows these by their own names
        teach_from_config(package, graph)


def _of_own_class(package: ModuleType, config: Config, record: Config, custom_objects: Any) -> Any:
    module, name, registered = record["class"]
    cls = package.utils.get_registered_object(registered, custom_objects)
    if (cls := cls or _stock(package, module, name)) is None:
        # Keras may know another way to it, and else says how to register it.
        header = {"module": module, "class_name": name, "registered_name": registered}
        return package.saving.deserialize_keras_object({**header, "config": config}, custom_objects)
    make = own_class(cls).from_config  # type: ignore[attr-defined]
    if not custom_objects:
        return make(config)
    if "custom_objects" in inspect.signature(make).parameters:
        return make(config, custom_objects=custom_objects)
    with package.utils.custom_object_scope(custom_objects):
        return make(config)


def _stock(package: ModuleType, module: str, name: str) -> type | None:
    if not module.startswith(f"{package.__name__}.src."):
        return None
    found = getattr(importlib.import_module(module), name, None)
    return found if isinstance(found, type) and issubclass(found, package.layers.Layer) else None
