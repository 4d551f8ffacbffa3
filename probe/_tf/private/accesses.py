"""Seeing each variable just before it is used, eagerly or by a tf.function."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from probe._core.private import imported
from probe._tf.private import graphs
from probe._tf.private.functions import PYTHON_CALLS, called_nodes, run_op
from probe._tf.private.variables import variable_dtype

concrete_function = imported("tensorflow.python.eager.polymorphic_function.concrete_function")
auto_control_deps_utils = imported("tensorflow.python.framework.auto_control_deps_utils")
op_def_registry = imported("tensorflow.python.framework.op_def_registry")
resource_variable_ops = imported("tensorflow.python.ops.resource_variable_ops")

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


def interceptors(
    notify: Callable[[Access], None], is_wanted: Callable[[], bool]
) -> list[tuple[Any, str, Callable[..., Any]]]:
    described: weakref.WeakKeyDictionary[Any, _Function] = weakref.WeakKeyDictionary()

    def get_handle(getter: Callable[[Any], tf.Tensor], variable: Any) -> tf.Tensor:
        handle = getter(variable)
        if tf.executing_eagerly() and is_wanted() and is_variable(handle):
            notify(Access([handle], [] if _caller() in _READERS else [handle], None))
        return handle

    def call(method: Any, function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        if tf.executing_eagerly() and is_wanted():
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
    while frame.f_globals.get("__name__", "").startswith(("probe._tf.", "probe._core.")):
        frame = frame.f_back
    return frame.f_code.co_name


def is_variable(tensor: Any) -> bool:
    is_resource = getattr(tensor, "dtype", None) == tf.resource
    return is_resource and variable_dtype(tensor) is not None and not graphs.is_hidden(tensor)


def _describe(graph: Any, inputs: list[Any]) -> _Function:
    used = [i for i, tensor in enumerate(inputs) if is_variable(tensor)]
    only_read = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))
    types = {op.type for op in graph.get_operations()} | {n.op for n in called_nodes(graph)}
    others = frozenset(filter(has_other_state, types))
    return _Function(used, [i for i in used if i not in only_read], others)


@functools.cache
def has_other_state(op_type: str) -> bool:
    """Python has, whatever `stateful` says."""
    is_stateful = getattr(op_def_registry.get(op_type), "is_stateful", False)
    is_repeatable = op_type in _CONTROL_FLOW or any(word in op_type for word in _REPEATABLE)
    return op_type in PYTHON_CALLS or (is_stateful and not is_repeatable)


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
