"""Making a plan go wherever its model does: into a saved file, and into a clone.

Keras copies a layer through its config, which has no place for casts or for inner layers' dtypes.
So such a layer becomes a carrier: it gets a subclass of the same name, whose config has them.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tensorflow as tf

from probe._core.patching import Patches, argument
from probe._keras import planned
from probe._keras.keras_parts import PACKAGES, layers_of
from probe._keras.planned import Config, own_class
from probe._tf.plan.layout import Setting, give, setting_of
from probe._tf.plan.tree import Tree
from probe._tf.private import compiling, layer_kinds, policies

_patches = Patches()


def carry(tree: Tree) -> None:
    """The plan that the model has now takes the place of any that it carried."""
    drop(tree)
    for number, layer in enumerate(tree.layers):
        if number == 0 or not _is_whole_in_its_config(layer):
            _make_carrier(layer)


def drop(tree: Tree) -> None:
    for layer in tree.layers:
        if waiting := _waiting(layer):
            waiting.undo.close()
        object.__setattr__(layer, "__class__", own_class(type(layer)))


def restore(layer: Any, record: Config) -> None:
    """Give a layer what `_record` found in the one that it is a copy of."""
    if type(layer).__name__ != record["class"][1] and not layer_kinds.is_graph(layer):
        return
    with tf.init_scope():
        give(layer, Setting(*(record[name] for name in Setting._fields)), policies.Undo())
    if record["is_carrier"]:
        _make_carrier(layer)
    if record["loss_scale"]:
        compiling.scale_loss_when_compiled(layer, *record["loss_scale"])
    for part, its_record in zip(layer_kinds.sublayers(layer), record["parts"], strict=False):
        if its_record:
            restore(part, its_record)
    if record["parts"] and not layer.built:
        _restore_once_built(layer, record)


def _record(layer: Any, around: tuple[int, ...] = ()) -> Config | None:
    if id(layer) in around:  # a layer may refer back to one that holds it
        return None
    cls, waiting = own_class(type(layer)), _waiting(layer)
    parts = [_record(part, (*around, id(layer))) for part in layer_kinds.sublayers(layer)]
    registered = layer_kinds.package_of(layer).utils.get_registered_name(cls)
    return {
        "class": [cls.__module__, cls.__name__, registered],
        **setting_of(layer)._asdict(),
        "is_carrier": type(layer) is not cls,
        "loss_scale": compiling.planned_scales(layer),
        "parts": parts + (waiting.record["parts"][len(parts) :] if waiting else []),
    }


def _restore_once_built(layer: Any, record: Config) -> None:
    """Its `build` may make more layers. Keras 2 may run that twice."""
    if waiting := _waiting(layer):
        waiting.undo.close()
    build, undo = layer.build, policies.Undo()

    @functools.wraps(build)
    def build_and_restore(*args: Any, **kwargs: Any) -> None:
        known = layer_kinds.sublayers(layer)
        build(*args, **kwargs)
        for part, its_record in zip(layer_kinds.sublayers(layer), record["parts"], strict=False):
            if its_record and not any(part is each for each in known):
                restore(part, its_record)
        if record["inputs"] and layer_kinds.is_graph(layer):
            policies.widen_inputs(layer, policies.Undo())

    vars(build_and_restore).update(record=record, undo=undo)
    policies.replace(layer, "build", build_and_restore, undo)


def _waiting(layer: Any) -> Any:
    build = vars(layer).get("build")
    return build if hasattr(build, "record") else None


def _is_whole_in_its_config(layer: Any) -> bool:
    if policies.wrapper_of(layer) or layer_kinds.is_graph(layer):
        return False
    parts, name = layer_kinds.sublayers(layer), layer.dtype_policy.name
    if type(layer).__module__.partition(".")[0] not in PACKAGES:
        # It may leave its dtype out of its config, or not hand it on to Keras.
        return not parts and _policies_of_copy(layer, dtype="float64") == {"float64"}
    return not parts or (
        all(part.dtype_policy.name == name and _is_whole_in_its_config(part) for part in parts)
        and _policies_of_copy(layer) == {name}
    )


def _policies_of_copy(layer: Any, **changes: Any) -> set[str]:
    """Empty if its config gives no copy, or lacks what is to be changed."""
    state = random.getstate()  # a new layer may draw a seed
    try:
        config = layer.get_config()
        copy = type(layer).from_config({**config, **changes})
        found = {each.dtype_policy.name for each in layers_of(copy) or ()}
        return found if changes.keys() <= config.keys() else set()
    except Exception:
        return set()
    finally:
        random.setstate(state)


def _make_carrier(layer: Any) -> None:
    package = layer_kinds.package_of(layer)
    object.__setattr__(layer, "__class__", _carrier_class(package, own_class(type(layer))))
    if layer_kinds.is_graph(layer):
        for module, name in compiling.graph_cloners(package):
            _patches.add(module, name, _clone_graph)


@functools.cache
def _carrier_class(package: ModuleType, base: Any) -> type:
    @functools.wraps(base.get_config)  # Keras looks at whether that is its own
    def get_config(self: Any) -> Config:
        record = _record(self) or {}
        is_graph = layer_kinds.is_graph(self)
        return planned.with_record(base.get_config(self), record, is_graph=is_graph)

    def reduce(self: Any) -> Any:
        """Pickle would look for this class by its name, and find `base`."""
        make, *rest = base.__reduce__(self)
        is_method = getattr(make, "__self__", None) is type(self)
        return getattr(base, make.__name__) if is_method else make, *rest

    def compile_from_config(self: Any, config: Config) -> None:
        compiling.compile_as_saved(self, functools.partial(base.compile_from_config, self, config))

    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "_probe_stands_for": base,
        "get_config": get_config,
    }
    if base.__reduce__ is not object.__reduce__:
        members["__reduce__"] = reduce
    if hasattr(base, "compile_from_config"):
        members["compile_from_config"] = compile_from_config
    cls = type(base)(base.__name__, (base,), members)
    # All carriers are saved under one name, which leads back to the loader.
    package.saving.register_keras_serializable(planned.PACKAGE, planned.NAME)(cls)
    planned.register_loader(package)
    planned.teach_from_config(package, base)
    return cls


def _clone_graph(clone: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Keras clones each layer of a Sequential or functional model, but not the model's config."""
    model, copy = argument(args, kwargs, 0, "model"), clone(*args, **kwargs)
    if type(model) is not own_class(type(model)):
        restore(copy, {**(_record(model) or {}), "inputs": None, "parts": []})
    return copy
