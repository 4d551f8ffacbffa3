"""A traced step as nodes in running order, with edges that cross branches, loops and calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from probe._tf.private import functions, graphs, tracing
from probe._tf.replay.capture import Trace

HALVES = (tf.float16, tf.bfloat16)
CONDS = {"If", "StatelessIf"}
CASES = {"Case", "StatelessCase"}
LOOPS = {"While", "StatelessWhile"}
CALLS = functions.CALLS
LINEAR = {"BiasAdd", "MatMul", "BatchMatMulV2", "Einsum", "Conv2D"}
RESHAPES = {"Squeeze", "Transpose", "ExpandDims", "StridedSlice", "Reshape"}
REARRANGING = {*RESHAPES, "Split", "SplitV", "Unpack", "Slice"}
# Ops that read only the shape of their input, so carry no dependence on its values.
SHAPE_READERS = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape"}


@dataclass(eq=False)
class Value:
    node: Node
    dtype: Any
    shape: Any
    parents: list[Value] = field(default_factory=list)
    children: list[Value] = field(default_factory=list)


@dataclass(eq=False)
class Node:
    """One op. `half` is the 16-bit format that it reads or writes, if any."""

    op: Any
    type: str
    origin: tracing.Origin
    order: int
    inputs: list[Value]
    ends_at: int = 0  # the order of the last op in its bodies, or its own
    is_recording: bool = False  # one of probe's own ops
    half: Any = None
    literal: np.ndarray | None = None
    outputs: list[Value] = field(default_factory=list)
    bodies: list[Body] = field(default_factory=list)
    last_use_of: list[Value] = field(default_factory=list)


@dataclass(eq=False)
class Body:
    parameters: list[Value]
    nodes: list[Node]
    results: list[Value]


class Program:
    def __init__(self, trace: Trace) -> None:
        self.nodes: list[Node] = []
        self._notes = trace.notes
        self._graphs = {op.graph.name: op.graph for op in trace.notes.origins}
        self._nodes: dict[Any, Node] = {}
        self.main = self._read(trace.function.graph, tracing.Origin(compiled=trace.compiled))
        for node in self.nodes:
            for value in node.outputs:
                for parent in value.parents:
                    parent.children.append(value)

    def node(self, op: Any) -> Node | None:
        return self._nodes.get(op)

    def value(self, tensor: Any) -> Value | None:
        node = self.node(tensor.op) if tf.is_symbolic_tensor(tensor) else None
        return node.outputs[tensor.value_index] if node else None

    def values(self, tensors: Iterable[Any]) -> list[Value]:
        return [value for value in map(self.value, tensors) if value]

    def _read(self, graph: Any, inherited: tracing.Origin) -> Body:
        nodes = [self._read_op(op, inherited) for op in functions.running_order(graph)]
        parameters, results = self.values(graph.inputs), self.values(graph.outputs)
        last_user = {value: node for node in nodes for value in (*node.outputs, *node.inputs)}
        kept = set(results)
        for value, node in last_user.items():
            if value not in kept:
                node.last_use_of.append(value)
        given = {value.node for value in parameters}
        return Body(parameters, [node for node in nodes if node not in given], results)

    def _read_op(self, op: Any, inherited: tracing.Origin) -> Node:
        origin = self._notes.origins.get(op, inherited)
        if op not in self._notes.origins and not inherited.layers and not inherited.backward:
            # A loaded graph remembers its layers only as name scopes.
            origin = dataclasses.replace(origin, layers=tuple(op.name.split("/")[:-1]))
        node = Node(op, op.type, origin, len(self.nodes), self.values(op.inputs))
        self.nodes.append(node)
        self._nodes[op] = node
        scopes = op.name.split("/")
        node.is_recording = any(graphs.NAME_SCOPE in scope for scope in scopes)
        node.literal = self._notes.literals.get(op)
        node.outputs = [
            Value(node, tf.as_dtype(tensor.dtype.as_datatype_enum), tensor.shape)
            for tensor in op.outputs
        ]
        names = [] if node.is_recording else _body_names(op)
        for name in names:
            graph = self._graphs.get(name) or functions.rebuilt_body(op.graph, name)
            node.bodies.append(self._read(graph, origin))
        node.ends_at = len(self.nodes) - 1
        if node.bodies:
            _link_bodies(node)
            return node
        if not node.is_recording and node.type != "Placeholder":
            node.half = _half_of(node)
        for i, value in enumerate(node.outputs):
            if node.type not in SHAPE_READERS:
                value.parents = [node.inputs[i]] if node.type == "IdentityN" else list(node.inputs)
        return node


def is_half(dtype: Any) -> bool:
    """There is one object for each dtype, and `==` on them is slow."""
    return dtype is tf.float16 or dtype is tf.bfloat16


def _half_of(node: Node) -> Any:
    dtypes = [value.dtype for value in (*node.outputs, *node.inputs)]
    if tf.resource in dtypes or tf.variant in dtypes:
        dtypes += [node.op.get_attr(a.name) for a in node.op.op_def.attr if a.type == "type"]
    return next((dtype for dtype in dtypes if dtype in HALVES), None)


def _body_names(op: Any) -> list[str]:
    if op.type in CASES:
        return [branch.name for branch in op.get_attr("branches")]
    for types, attrs in (
        (CONDS, ("then_branch", "else_branch")),
        (LOOPS, ("cond", "body")),
        (CALLS, ("f",)),
    ):
        if op.type in types:
            return [op.get_attr(attr).name for attr in attrs]
    return []


def _link_bodies(node: Node) -> None:
    arguments = node.inputs[1:] if node.type in CONDS | CASES else node.inputs
    for body in node.bodies:
        for parameter, argument in zip(body.parameters, arguments, strict=True):
            parameter.parents.append(argument)
    for body in node.bodies[1:] if node.type in LOOPS else node.bodies:
        for i, result in enumerate(body.results):
            node.outputs[i].parents.append(result)
            if node.type in LOOPS:
                body.parameters[i].parents.append(result)


def upstream(start: Iterable[Value], through: Callable[[Value], bool] | None = None) -> set[Value]:
    """`start` and all that it is computed from, going on only past values that `through` allows."""
    return _reach(start, lambda value: value.parents, through)


def downstream(
    start: Iterable[Value], through: Callable[[Value], bool] | None = None
) -> set[Value]:
    return _reach(start, lambda value: value.children, through)


def _reach(
    start: Iterable[Value],
    neighbours: Callable[[Value], list[Value]],
    through: Callable[[Value], bool] | None,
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


def source(value: Value, skipping: Iterable[str] = ()) -> Value:
    """The value that this one is a copy or a cast of."""
    transparent = {"Identity", "IdentityN", "Placeholder", "Cast", *skipping}
    while value.node.type in transparent and value.parents:
        value = value.parents[value.node.type == "Split"]  # whose first input is the axis
    return value


def is_seed(node: Node) -> bool:
    """Whether it is the gradient of 1 that a backward pass starts from."""
    is_ones = node.type in ("Const", "Fill", "OnesLike") and node.outputs[0].dtype.is_floating
    return is_ones and node.origin.backward and node.origin.forward is None


def constant_of(node: Node) -> np.ndarray:
    """What a Const holds, as it was written before any rounding to 16 bits."""
    if node.literal is not None:
        return node.literal
    return tf.make_ndarray(node.op.get_attr("value")).astype(np.float32)
