"""Seeing each variable just before it is used, eagerly or by a tf.function."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import auto_control_deps_utils, op_def_registry
from tensorflow.python.ops import resource_variable_ops

from probe._tf.private import graphs
from probe._tf.private.functions import run_op
from probe._tf.private.variables import variable_dtype

_READERS = ("read_and_set_handle", "sparse_read", "gather_nd", "is_initialized")
# Stateful only in that they use variables, call other ops, or are probe's own.
_REPEATABLE = ("Resource", "Variable", "VarIs", "Assert", "CheckNumerics", "Probe", "Xla")
_CONTROL_FLOW = ("StatefulPartitionedCall", "While", "If", "Case")


class Access(NamedTuple):
    """Variables are given as their handles."""

    used: Sequence[tf.Tensor]
    written: Sequence[tf.Tensor]
    other_state: frozenset[str] | None
    """The types of a function's ops that have state besides variables. None for an eager op."""


class _Function(NamedTuple):
    used: list[int]
    written: list[int]
    other_state: frozenset[str]


def interceptors(notify: Callable[[Access], None]) -> list[tuple[Any, str, Callable[..., Any]]]:
    described: weakref.WeakKeyDictionary[Any, _Function] = weakref.WeakKeyDictionary()

    def get_handle(getter: Callable[[Any], tf.Tensor], variable: Any) -> tf.Tensor:
        handle = getter(variable)
        if tf.executing_eagerly() and _is_variable(handle):
            notify(Access([handle], [] if _caller() in _READERS else [handle], None))
        return handle

    def call(method: Any, function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        if tf.executing_eagerly():
            inputs = [*tensor_inputs, *captured_inputs]
            if function not in described:
                described[function] = _describe(function.graph, inputs)
            used, written, other_state = described[function]
            notify(Access([inputs[i] for i in used], [inputs[i] for i in written], other_state))
        return method(function, tensor_inputs, captured_inputs)

    return [
        (resource_variable_ops.BaseResourceVariable, "handle", get_handle),
        (concrete_function.ConcreteFunction, "_call_flat", call),
    ]


def _caller() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith("probe._tf."):
        frame = frame.f_back
    return frame.f_code.co_name


def _is_variable(tensor: Any) -> bool:
    is_resource = getattr(tensor, "dtype", None) == tf.resource
    return is_resource and variable_dtype(tensor) is not None and not graphs.is_hidden(tensor)


def _describe(graph: Any, inputs: list[Any]) -> _Function:
    used = [i for i, tensor in enumerate(inputs) if _is_variable(tensor)]
    only_read = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))
    stateful = (
        t for t in _op_types(graph) if getattr(op_def_registry.get(t), "is_stateful", False)
    )
    others = (
        t for t in stateful if t not in _CONTROL_FLOW and not any(w in t for w in _REPEATABLE)
    )
    return _Function(used, [i for i in used if i not in only_read], frozenset(others))


def _op_types(graph: Any) -> set[str]:
    types = {op.type for op in graph.get_operations()}
    for function in graph._functions.values():
        types.update(node.op for node in function.cached_definition.node_def)
    return types


def read(handle: tf.Tensor) -> tf.Tensor:
    """It shares the variable's buffer, which TensorFlow copies before it next writes there."""
    with tf.device(handle.device):
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable_dtype(handle))


def read_all(handles: Mapping[int, tf.Tensor]) -> dict[int, tf.Tensor]:
    """With one op for each device."""
    values: dict[int, tf.Tensor] = {}
    for device in {handle.device for handle in handles.values()}:
        here = {key: handle for key, handle in handles.items() if handle.device == device}
        dtypes = [handle._handle_data.shape_and_type[0].dtype for handle in here.values()]
        attrs = ("N", len(here), "dtypes", dtypes)
        with tf.device(device):
            values |= zip(
                here, run_op("_ReadVariablesOp", len(here), list(here.values()), attrs), strict=True
            )
    return values


def write(handle: tf.Tensor, value: Any) -> None:
    with tf.device(handle.device):
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def is_initialised(handle: tf.Tensor) -> bool:
    with tf.device(handle.device):
        return bool(tf.raw_ops.VarIsInitializedOp(resource=handle))
