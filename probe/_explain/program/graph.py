"""Ops in running order, with edges that cross branches, loops and calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probe._core.formats import SOURCES
from probe._explain.program.traits import Does, Traits

FORMATS = {form.name: form for form in SOURCES}
FLOAT16, FLOAT32 = FORMATS["float16"], FORMATS["float32"]
HALVES = ("float16", "bfloat16")
Tensor = Any
"""A framework's own. Only its `shape` is read here."""


@dataclass(frozen=True)
class Origin:
    """What was running when an op was made."""

    layers: tuple[str, ...] = ()
    optimizer: str = ""
    scales_loss: bool = False
    unscales: bool = False  # outside the optimizer
    compiled: bool = False
    backward: bool = False
    forward: Any = None  # the framework's op that this one differentiates


@dataclass(eq=False)
class Value:
    """`dtype` is NumPy's name, or "handle" for a variable or a table, or "container"."""

    node: Node
    dtype: str
    shape: tuple[int | None, ...] | None
    parents: list[Value] = field(default_factory=list, repr=False)
    children: list[Value] = field(default_factory=list, repr=False)

    @property
    def is_floating(self) -> bool:
        return self.dtype in FORMATS

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith(("int", "uint"))

    @property
    def size(self) -> int | None:
        return None if self.shape is None or None in self.shape else math.prod(self.shape)  # type: ignore[arg-type]


@dataclass(eq=False, repr=False)
class Node:
    """One op. `op` is the framework's own, and `name` is only for showing."""

    op: Any
    name: str
    traits: Traits
    origin: Origin
    order: int
    inputs: list[Value]
    ends_at: int = 0  # the order of the last op in its bodies, or its own
    is_recording: bool = False  # one of probe's own ops
    narrowest: str = ""  # of the floating-point formats that it reads or writes
    constant: Callable[[], np.ndarray] | None = None  # as written, before any rounding
    differentiates: Node | None = None
    outputs: list[Value] = field(default_factory=list)
    bodies: list[Body] = field(default_factory=list)
    last_use_of: list[Value] = field(default_factory=list)

    def does(self, any_of: Does) -> bool:
        return bool(int.__and__(self.traits.does, any_of))  # `&` on flags is slow

    @property
    def is_half(self) -> bool:
        return self.narrowest in HALVES

    @property
    def operand(self) -> Value:
        return self.inputs[self.traits.operand]

    @property
    def forward(self) -> Node:
        """The op that a backward op differentiates; any other op is its own."""
        if self.origin.backward and self.origin.forward is None and self.does(Does.ADDS):
            return self.inputs[0].node.forward  # the tape's own sum of gradients
        return self.differentiates or self

    @property
    def is_seed(self) -> bool:
        """Whether it is the gradient of 1 that a backward pass starts from."""
        is_ones = self.does(Does.HOLDS | Does.FILLS) and self.outputs[0].is_floating
        return is_ones and self.origin.backward and self.origin.forward is None


@dataclass(eq=False)
class Body:
    parameters: list[Value]
    nodes: list[Node]
    results: list[Value]

    def __post_init__(self) -> None:
        last_user = {value: node for node in self.nodes for value in (*node.outputs, *node.inputs)}
        for value in last_user.keys() - self.results:
            last_user[value].last_use_of.append(value)


def link(node: Node) -> None:
    """Give its outputs, and its bodies' parameters, their parents."""
    edges = []
    for i, value in enumerate(node.outputs if not node.bodies else ()):
        if not node.does(Does.READS_SHAPE):
            parents = node.inputs[i : i + 1] if node.does(Does.COPIES) else node.inputs
            edges += [(parent, value) for parent in parents]
    for body in node.bodies:
        edges += zip(node.inputs[node.does(Does.BRANCHES) :], body.parameters, strict=True)
    for body in node.bodies[node.does(Does.LOOPS) :]:
        edges += zip(body.results, node.outputs, strict=False)
        if node.does(Does.LOOPS):
            edges += zip(body.results, body.parameters, strict=True)
    for parent, child in edges:
        child.parents.append(parent)
        parent.children.append(child)


Through = Callable[[Value], bool] | None


def upstream(start: Iterable[Value], through: Through = None) -> set[Value]:
    """`start` and all that it is computed from, going on only past values that `through` allows."""
    return _reach(start, lambda value: value.parents, through)


def downstream(start: Iterable[Value], through: Through = None) -> set[Value]:
    return _reach(start, lambda value: value.children, through)


def _reach(
    start: Iterable[Value], neighbours: Callable[[Value], list[Value]], through: Through
) -> set[Value]:
    pending = list(start)
    seen = set(pending)
    while pending:
        value = pending.pop()
        if through is None or through(value):
            fresh = set(neighbours(value)) - seen
            seen |= fresh
            pending += fresh
    return seen


def source(value: Value, skipping: Does = Does.COPIES) -> Value:
    """The value that this one is a copy or a cast of."""
    transparent = Does.COPIES | Does.CASTS | skipping
    while value.node.does(transparent) and value.parents:
        value = value.parents[value.node.traits.operand]
    return value


def constant_in(value: Value) -> np.ndarray | None:
    node = source(value).node
    return node.constant() if node.constant else None


def before_constants(value: Value, skipping: Does = Does.COPIES) -> Value:
    """What it was before constants scaled or shifted it."""
    while (value := source(value, skipping)).node.does(Does.COMBINES):
        varying = [each for each in value.node.inputs if not source(each).node.constant]
        is_divisor = value.node.does(Does.DIVIDES) and varying == [value.node.operand]
        if len(varying) != 1 or is_divisor:
            break
        (value,) = varying
    return value


def in_order(values: Iterable[Value]) -> list[Node]:
    return sorted({value.node for value in values}, key=lambda node: node.order)


def adds_a_variable(node: Node) -> bool:
    is_read = (source(value, Does.REARRANGES).node.does(Does.READS) for value in node.inputs)
    return node.does(Does.ADDS) and any(is_read)
