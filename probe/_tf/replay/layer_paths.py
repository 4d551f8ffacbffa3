"""The layers that a step calls, by path, as those to which a user can give a dtype."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Set
from typing import Any

from probe._explain.program.graph import HALVES, Node, Value
from probe._explain.program.step import Step
from probe._explain.program.traits import Does
from probe._tf.private import layer_kinds, policies
from probe._tf.private.tracing import frames_of
from probe._tf.replay.capture import Trace

_NUMBERING = re.compile(r"_?\d+")


class LayerPaths:
    def __init__(self, trace: Trace) -> None:
        self._layers = {"/".join(call.path): call.layer for call in trace.notes.layer_calls}

    def __contains__(self, path: str) -> bool:
        return path in self._layers

    def with_twins(self, paths: Iterable[str]) -> list[str]:
        """Each layer, and the same layer of the user's own in every repeated block."""
        wholes = dict.fromkeys(map(self._whole, paths))
        twins = (twin for path in wholes for twin in self._twins(path))
        return list(dict.fromkeys([*wholes, *twins]))

    def in_float32(self, paths: Iterable[str]) -> policies.Undo:
        """Change the layers. Closing the result changes them back."""
        with policies.Undo() as undo:
            for path in paths:
                callers = [self._layers[outer] for outer in self._down_to(path)[-2::-1]]
                policies.as_if_made_in_float32(self._layers[path], callers, undo)
            return undo.pop_all()

    def ops_in_float32(self, step: Step, paths: Set[str]) -> set[Node] | None:
        """A layer's float32 result stays so, until it is cast, as a 16-bit layer casts its input.

        None if it would meet a 16-bit tensor on the way, which TensorFlow refuses.
        """
        wide: set[Node] = set()
        narrowing = {
            tuple(path.split("/")) for path, layer in self._layers.items() if _narrows(layer)
        }

        def reaches(producer: Node, layers: tuple[str, ...]) -> bool:
            outers = (layers[: i + 1] for i in range(len(layers)))
            entered = (path for path in outers if producer.origin.layers[: len(path)] != path)
            return producer in wide and narrowing.isdisjoint(entered)

        for node in step.nodes:
            if node not in step.halves or node.origin.backward or node.origin.optimizer:
                continue
            layers = node.origin.layers
            if any("/".join(layers[: i + 1]) in paths for i in range(len(layers))):
                wide.add(node)
                continue
            operands = [_producer(value) for value in node.inputs if value.dtype in HALVES]
            is_narrowed = node.does(Does.CASTS) and node.outputs[0].dtype in HALVES
            if not is_narrowed and any(reaches(operand, layers) for operand in operands):
                constants = {n for n in operands if n.constant}
                if not _promotes(node) and not (wide | constants).issuperset(operands):
                    return None
                wide |= {node, *constants}
        # A model narrows its input on behalf of the layer that takes it.
        casts = (n for n in step.halves if n.does(Does.CASTS) and not n.origin.backward)
        wide |= {n for n in casts if (users := _users(n.outputs[0])) and users <= wide}
        return wide | {node for node in step.halves if node.forward in wide}

    def _down_to(self, path: str) -> list[str]:
        outers = itertools.accumulate(path.split("/"), lambda outer, name: f"{outer}/{name}")
        return [outer for outer in outers if outer in self]

    def _whole(self, path: str) -> str:
        """A part of one of Keras's layers, such as an LSTM's cell, takes its dtype from that."""
        for outer in self._down_to(path):
            if layer_kinds.makes_its_parts(self._layers[outer]):
                return outer
        return path

    def _twins(self, path: str) -> list[str]:
        if path not in self or layer_kinds.is_stock(self._layers[path]):
            return []
        role = type(self._layers[path]), _NUMBERING.sub("", path)
        return [
            other
            for other, layer in self._layers.items()
            if (type(layer), _NUMBERING.sub("", other)) == role
        ]


def _narrows(layer: Any) -> bool:
    casts = getattr(layer, "autocast", getattr(layer, "_autocast", True))
    return casts and layer.compute_dtype in HALVES


def _producer(value: Value) -> Node:
    while value.node.name in ("Placeholder", "IdentityN") and value.parents:
        value = value.parents[0]
    return value.node


def _users(value: Value) -> set[Node]:
    return {child.node for child in value.children if not child.node.origin.backward}


def _promotes(node: Node) -> bool:
    """Keras 3's own ops take the wider of two dtypes."""
    files = (frame.filename.replace("\\", "/") for frame in frames_of(node.op))
    return any(file.endswith("keras/src/backend/tensorflow/numpy.py") for file in files)
