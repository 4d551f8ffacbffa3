"""The layers that a step calls, by path, as those to which a user can give a dtype."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from probe._explain.trace.step import Step
from probe._tf.private import layer_kinds, policies

_NUMBERING = re.compile(r"_?\d+")


class LayerPaths:
    def __init__(self, step: Step) -> None:
        self._layers = {"/".join(call.path): call.layer for call in step.trace.notes.layer_calls}

    def __contains__(self, path: str) -> bool:
        return path in self._layers

    def with_twins(self, paths: Iterable[str]) -> list[str]:
        """Each layer, and the same layer of the user's own in every repeated block."""
        wholes = dict.fromkeys(map(self._whole, paths))
        return [*wholes, *(twin for path in wholes for twin in self._twins(path))]

    def in_float32(self, paths: Iterable[str]) -> policies.Undo:
        """Change the layers. Closing the result changes them back."""
        with policies.Undo() as undo:
            for path in paths:
                callers = [self._layers[outer] for outer in self._down_to(path)[-2::-1]]
                policies.as_if_made_in_float32(self._layers[path], callers, undo)
            return undo.pop_all()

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
