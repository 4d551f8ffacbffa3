"""A model's layers as a numbered tree, and which of them repeat one another."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from probe._keras.planned import own_class
from probe._tf.private import layer_kinds

OUTSIDE = -1
"""Numbers the code that calls the model, such as its loss."""


class Description(NamedTuple):
    """What a saved plan knows of a layer. The path may differ between two builds of a model."""

    path: str
    kind: str
    shapes: tuple[tuple[int, ...], ...]


class Tree:
    """Layers are numbered parents first. One that is shared belongs to its first parent."""

    def __init__(self, model: Any) -> None:
        self.layers: list[Any] = []
        self.parents: list[int] = []
        self.children: list[list[int]] = []
        self.descriptions: list[Description] = []
        self._numbers: dict[int, int] = {}
        self._add(model, OUTSIDE, model.name)

    def _add(self, layer: Any, parent: int, path: str) -> None:
        number = self._numbers[id(layer)] = len(self.layers)
        self.layers.append(layer)
        self.parents.append(parent)
        self.children.append([])
        # Sorted, since freezing a variable moves it to another list.
        shapes = sorted(tuple(v.shape) for v in layer_kinds.own_variables(layer))
        kind = "Functional" if layer_kinds.is_graph(layer) else type(layer).__name__
        self.descriptions.append(Description(path, kind, tuple(shapes)))
        for child in layer_kinds.sublayers(layer):
            if id(child) not in self._numbers:
                self.children[number].append(len(self.layers))
                self._add(child, number, f"{path}/{child.name}" if number else child.name)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.layers)))

    def number_of(self, layer: Any) -> int | None:
        return self._numbers.get(id(layer))

    def is_graph(self, number: int) -> bool:
        return number != OUTSIDE and layer_kinds.is_graph(self.layers[number])

    def within(self, number: int) -> list[int]:
        """The layer, and all inside it."""
        return [number, *(n for child in self.children[number] for n in self.within(child))]

    def leaders(self, called: set[int]) -> dict[int, int]:
        """For each layer, the first of those that must have the same dtype as it."""
        roles: dict[Hashable, int] = {}
        leaders = {OUTSIDE: OUTSIDE, 0: 0}
        whole = set()
        for number in list(self)[1:]:
            parent = self.parents[number]
            if parent in whole or layer_kinds.is_indivisible(self.layers[parent]):
                whole.add(number)
            if number in whole or number not in called:
                leaders[number] = leaders[parent]
            else:
                leaders[number] = roles.setdefault(self._role(number), number)
        return leaders

    def _role(self, number: int) -> Hashable:
        """Equal for sibling blocks of one build, and for the same part of each."""
        parent = self.parents[number]
        if parent == OUTSIDE:
            return ()
        matrices = sum(len(shape) > 1 for shape in self.descriptions[number].shapes)
        # Two Dense layers of one size, such as a query and a key, are not a repeated block.
        is_plain = layer_kinds.is_stock(self.layers[number]) or matrices == 1
        is_block = self.children[number] or not is_plain
        place = self._build(number) if is_block else self.children[parent].index(number)
        return self._role(parent), place

    def _build(self, number: int) -> tuple[Any, ...]:
        # A block's own variables are left out: often the first alone holds a table for them all.
        parts = tuple(map(self._build, self.children[number]))
        return own_class(type(self.layers[number])), parts or self.descriptions[number].shapes
