"""Tapping the outputs of Keras layers, and naming them."""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from probe._core.warn import WarnOnce
from probe._core.weak import weakly
from probe._keras import keras_parts
from probe._keras.containers import replaced


@dataclass(eq=False)
class _Label:
    """A layer's name in the run. It is settled once the step has shown which names clash."""

    path: tuple[str, ...]
    is_tapped: bool
    name: str | None = None

    def __str__(self) -> str:
        return self.name or "/".join(self.path)


class _Calls(threading.local):
    def __init__(self) -> None:
        self.layers: list[Any] = []


class LayerTaps:
    def __init__(
        self,
        tap: Callable[[Any, Hashable, str], Any],
        is_tensor: Callable[[Any], bool],
        is_wanted: Callable[[str], bool],
        model: Any,
        warn: WarnOnce,
    ) -> None:
        """With no `model`, any layer that is called may be tapped."""
        self._tap_one, self._is_tensor, self._is_wanted = tap, is_tensor, is_wanted
        self._model, self._warn = None if model is None else weakly(model), warn
        self._labels: weakref.WeakKeyDictionary[Any, _Label | None] = weakref.WeakKeyDictionary()
        self._unsettled: list[_Label] = []
        self._taken: set[str] = set()
        self._calls = _Calls()
        self.paths: tuple[tuple[str, str], ...] = ()
        """Each tapped layer's name, and its whole path."""

    def call(self, method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An interceptor for Layer.__call__."""
        if layer not in self._labels:
            self._labels[layer] = self._new_label(layer)
        self._calls.layers.append(layer)
        try:
            outputs = method(layer, *args, **kwargs)
        finally:
            self._calls.layers.pop()
        label = self._labels[layer]
        return self._tap(outputs, label) if label and label.is_tapped else outputs

    def _new_label(self, layer: Any) -> _Label | None:
        """None for a layer that is not the model's."""
        parents, model = self._calls.layers, self._model and self._model()
        if self._model and not (parents and self._labels[parents[-1]]):
            members = [] if model is None else keras_parts.layers_of(model)
            if members is not None and not any(layer is member for member in members):
                return None
        path = tuple(each.name for each in (*parents, layer))
        is_outermost = layer is model if self._model else not parents
        is_whole_model = is_outermost and hasattr(layer, "train_step")
        # A recurrent cell runs once a time step; its layer's output holds the same values.
        in_cell = any(hasattr(parent, "cell") for parent in parents)
        is_wanted = any(map(self._is_wanted, (layer.name, "/".join(path[1:]))))
        label = _Label(path, is_wanted and not is_whole_model and not in_cell)
        self._unsettled.append(label)
        return label

    def _tap(self, outputs: Any, label: _Label) -> Any:
        suffixes = (f":{index}" if index else "" for index in itertools.count())

        def tap(output: Any) -> Any:
            return self._tap_one(output, label, next(suffixes))

        with self._warn.on_failure("tap a layer"):
            return replaced(outputs, self._is_tensor, tap)
        return outputs

    def settle_names(self) -> None:
        """Give each new layer the shortest end of its path that no other layer has."""
        labels, self._unsettled = self._unsettled, []
        ends = {label: _ends(label.path) for label in labels}
        uses = collections.Counter(itertools.chain.from_iterable(ends.values()))
        for label in labels:
            unique = (end for end in ends[label] if uses[end] == 1)
            numbered = (f"{ends[label][-1]}#{n}" for n in itertools.count(2))
            choices = itertools.chain(unique, ends[label][-1:], numbered)
            label.name = next(name for name in choices if name not in self._taken)
            self._taken.add(label.name)
        self.paths += tuple((str(x), "/".join(x.path)) for x in labels if x.is_tapped)


def _ends(path: tuple[str, ...]) -> list[str]:
    return ["/".join(path[-length:]) for length in range(1, len(path) + 1)]
