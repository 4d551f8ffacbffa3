"""Noting which layer calls which, and with what, while a model is traced."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from probe._core.patching import Patches
from probe._tf.plan.casts import is_float_tensor
from probe._tf.plan.tree import OUTSIDE, Tree
from probe._tf.private.layer_kinds import package_of


@dataclass
class Call:
    """`inputs` and `outputs` are the floating-point tensors."""

    layer: int
    caller: int
    inputs: list[Any]
    float_arguments: int
    outputs: list[Any] = field(default_factory=list)


class Calls:
    def __init__(self, tree: Tree) -> None:
        self.made: list[Call] = []
        self.by_path: dict[tuple[str, ...], int] = {}
        self.raised_in = OUTSIDE
        self._tree = tree
        self._open: list[tuple[int, tuple[str, ...]]] = [(OUTSIDE, ())]
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        self.made.clear()  # A function that makes variables is traced twice.
        with Patches() as patches:
            patches.add(package_of(self._tree.layers[0]).layers.Layer, "__call__", self._call)
            yield

    def owner(self, path: tuple[str, ...]) -> int:
        """The innermost of the model's layers on a path of layer names."""
        while path and path not in self.by_path:
            path = path[:-1]
        return self.by_path.get(path, OUTSIDE)

    def _call(self, call: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return call(layer, *args, **kwargs)
        caller, path = self._open[-1]
        number, path = self._tree.number_of(layer), (*path, layer.name)
        arguments = [found for found in map(_floats, [*args, *kwargs.values()]) if found]
        noted = Call(OUTSIDE, caller, tf.nest.flatten(arguments), len(arguments))
        if number is not None:
            noted.layer = self.by_path[path] = number
            self.made.append(noted)
        self._open.append((caller if number is None else number, path))
        try:
            outputs = call(layer, *args, **kwargs)
        except Exception:
            if self.raised_in == OUTSIDE:
                self.raised_in = noted.layer
            raise
        finally:
            self._open.pop()
        noted.outputs = _floats(outputs)
        return outputs


def _floats(structure: Any) -> list[Any]:
    return list(filter(is_float_tensor, tf.nest.flatten(structure)))
