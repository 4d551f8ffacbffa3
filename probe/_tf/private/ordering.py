"""A hidden variable whose updates run in the order in which they were written."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from probe._core.private import imported
from probe._tf.private import graphs

ops = imported("tensorflow.python.framework.ops")
dependencies = imported("tensorflow.python.framework.auto_control_deps_utils")

_CALLS = ("StatefulPartitionedCall", "While", "If", "Case")


def after(*operations: tf.Operation | tf.Tensor | None) -> tf.control_dependencies:
    return tf.control_dependencies([op for op in operations if op is not None])


def only_reads(operation: tf.Operation, count: int) -> None:
    """Say that it does not write the `count` variables that follow its first input."""
    ops.set_int_list_attr(
        operation, dependencies.READ_ONLY_RESOURCE_INPUTS_ATTR, range(1, count + 1)
    )


class OrderedVariable:
    """TensorFlow does not order stateful ops in every graph that it builds for a gradient.

    A method's `handle` is this one's, or a graph's capture of it.
    """

    def __init__(
        self, initial: float, dtype: tf.DType, device: str, *, is_exclusive: bool = False
    ) -> None:
        """`is_exclusive` if two updates may not overlap even where their order is of no account."""
        with tf.init_scope(), tf.device(device):
            self.handle = graphs.hidden_variable(tf.constant(initial, dtype))
        self._dtype, self._is_exclusive = dtype, is_exclusive
        self._last_write: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()

    def value(self) -> np.ndarray:
        with tf.init_scope(), tf.device(self.handle.device):
            return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self._dtype).numpy()

    def read(self, handle: tf.Tensor) -> tf.Tensor:
        with self.after_last_write():
            return tf.raw_ops.ReadVariableOp(resource=handle, dtype=self._dtype)

    def assign(self, handle: tf.Tensor, value: tf.Tensor) -> tf.Operation | None:
        return self.note_write(tf.raw_ops.AssignVariableOp(resource=handle, value=value))

    def after_last_write(self) -> tf.control_dependencies:
        graph = graphs.current_graph()
        return after(None if graph is None else self._latest_writer(graph))

    def note_write(self, done: tf.Operation | None) -> tf.Operation | None:
        if done is not None:
            self._last_write[done.graph] = done.name
            outer = getattr(done.graph, "outer_graph", None)
            while self._is_exclusive and outer is not None and outer.building_function:
                graphs.when_built(outer, _chain_all_calls)
                outer = outer.outer_graph
        return done

    def _latest_writer(self, graph: tf.Graph) -> Any:
        name = self._last_write.get(graph)
        last = graph.get_operation_by_name(name) if name else None
        if any(other is not graph for other in self._last_write):
            return _chain_calls(graph, last, self.handle)
        return last


def _chain_all_calls(graph: tf.Graph) -> None:
    """Of those that use a variable. A gradient's graph cannot tell which variable that is."""
    calls = (op for op in graph.get_operations() if op.type in _CALLS)
    with_state = [op for op in calls if any(tensor.dtype == tf.resource for tensor in op.inputs)]
    for earlier, later in itertools.pairwise(with_state):
        later._add_control_input(earlier)


def _chain_calls(graph: tf.Graph, last: tf.Operation | None, handle: tf.Tensor) -> Any:
    """Make the calls, conds and loops built since `last` run in turn, if they may use `handle`.

    Gives the new last. A gradient gets its variables as outputs of the forward op, and TensorFlow
    does not order it by those.
    """
    here = next((inner for outer, inner in graph.captures if outer is handle), None)

    def may_use(tensor: tf.Tensor) -> bool:
        return tensor is here or (tensor.dtype == tf.resource and tensor.op.type != "Placeholder")

    operations = graph.get_operations()
    for operation in operations[operations.index(last) + 1 if last else 0 :]:
        if operation.type in _CALLS and any(map(may_use, operation.inputs)):
            if last is not None:
                operation._add_control_input(last)
            last = operation
    return last
