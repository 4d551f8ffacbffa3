"""Read a traced graph as nodes and values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from probe._explain.program.graph import FORMATS, HALVES, Body, Node, Origin, Value, link
from probe._explain.program.traits import Does
from probe._tf.private import functions, graphs
from probe._tf.replay.capture import Trace
from probe._tf.replay.traits import traits_of

_NAMES = {"resource": "handle", "variant": "container"}


class Program:
    def __init__(self, trace: Trace) -> None:
        self.nodes: list[Node] = []
        self._notes = trace.notes
        self._graphs = {op.graph.name: op.graph for op in trace.notes.origins}
        self._nodes: dict[Any, Node] = {}
        self.main = self._read(trace.function.graph, Origin(compiled=trace.compiled))
        for node in self.nodes:
            node.differentiates = self._nodes.get(node.origin.forward)

    def value(self, tensor: Any) -> Value | None:
        node = self._nodes.get(tensor.op) if tf.is_symbolic_tensor(tensor) else None
        return node.outputs[tensor.value_index] if node else None

    def values(self, tensors: Iterable[Any]) -> list[Value]:
        return [value for value in map(self.value, tensors) if value]

    def _read(self, graph: Any, inherited: Origin) -> Body:
        nodes = [self._read_op(op, inherited) for op in functions.running_order(graph)]
        parameters = self.values(graph.inputs)
        given = {value.node for value in parameters}
        return Body(parameters, [n for n in nodes if n not in given], self.values(graph.outputs))

    def _read_op(self, op: Any, inherited: Origin) -> Node:
        origin, name = self._notes.origins.get(op, inherited), op.type
        if op not in self._notes.origins and not inherited.layers and not inherited.backward:
            # A loaded graph remembers its layers only as name scopes.
            origin = dataclasses.replace(origin, layers=tuple(op.name.split("/")[:-1]))
        node = Node(op, name, traits_of(name), origin, len(self.nodes), self.values(op.inputs))
        self.nodes.append(node)
        self._nodes[op] = node
        node.is_recording = graphs.NAME_SCOPE in op.name
        node.outputs = [
            Value(node, _name(tensor.dtype), _shape(tensor.shape)) for tensor in op.outputs
        ]
        if node.does(Does.HOLDS):
            node.constant = functools.partial(_constant, op, self._notes.literals.get(op))
        for body in [] if node.is_recording else _body_names(node):
            graph = self._graphs.get(body) or functions.rebuilt_body(op.graph, body)
            node.bodies.append(self._read(graph, origin))
        node.ends_at = len(self.nodes) - 1
        if not (node.bodies or node.is_recording or name == "Placeholder"):
            node.narrowest = _narrowest(node)
        link(node)
        return node


def _name(dtype: Any) -> str:
    return _NAMES.get(dtype.name, dtype.name)


def _shape(shape: Any) -> tuple[int | None, ...] | None:
    return None if shape.rank is None else tuple(shape)


def _constant(op: Any, literal: np.ndarray | None) -> np.ndarray:
    held = tf.make_ndarray(op.get_attr("value")) if literal is None else literal
    return held.astype(np.float32) if held.dtype.name in HALVES else held


def _narrowest(node: Node) -> str:
    dtypes = [value.dtype for value in (*node.outputs, *node.inputs)]
    if "handle" in dtypes or "container" in dtypes:
        dtypes += [node.op.get_attr(a.name).name for a in node.op.op_def.attr if a.type == "type"]
    floats = (dtype for dtype in dtypes if dtype in FORMATS)
    return min(floats, key=lambda dtype: (dtype not in HALVES, dtype == "float64"), default="")


def _body_names(node: Node) -> list[str]:
    if not node.does(Does.CALLS | Does.BRANCHES | Does.LOOPS):
        return []
    if "Case" in node.name:
        return [branch.name for branch in node.op.get_attr("branches")]
    attrs = ("cond", "body") if node.does(Does.LOOPS) else ("f",)
    attrs = ("then_branch", "else_branch") if node.does(Does.BRANCHES) else attrs
    return [node.op.get_attr(attr).name for attr in attrs]
