"""Graphs, tapes, replicas and XLA."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.core.function import trace_type
from tensorflow.python.eager import context, record
from tensorflow.python.ops import control_flow_util, resource_variable_ops

NAME_SCOPE = "numerics_probe"
"""Holds every op that recording adds."""

F = TypeVar("F", bound=Callable[..., Any])
_CALLS = ("StatefulPartitionedCall", "While", "If", "Case")


def unconverted(function: F) -> F:
    """Keep AutoGraph out of `function`, without turning it off for what `function` calls."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def function_graph() -> tf.Graph | None:
    """The graph of the tf.function being traced, looking past conds and loops."""
    graph = current_graph()
    while graph is not None and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph if graph is not None and graph.building_function else None


def is_tf1() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def in_xla() -> bool:
    graph = current_graph()
    return graph is not None and control_flow_util.GraphOrParentsInXlaContext(graph)


def in_vectorized_map() -> bool:
    """Whether a body of tf.vectorized_map or tape.jacobian is being traced."""
    frame = inspect.currentframe() if current_graph() is not None else None
    while frame is not None and frame.f_code.co_name != "_pfor_impl":
        frame = frame.f_back
    return frame is not None


def tape_is_recording() -> bool:
    return record.could_possibly_record()


def hidden_variable(initial: tf.Tensor) -> tf.Tensor:
    """The handle of a variable that no strategy, tape or checkpoint knows about."""
    return resource_variable_ops.ResourceVariable(initial, trainable=False).handle


def captured(handle: tf.Tensor) -> tf.Tensor:
    graph = current_graph()
    return handle if graph is None else graph.capture(handle)


def chain_calls(graph: tf.Graph, last: tf.Operation | None, handle: tf.Tensor) -> Any:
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


def before_each_call(graph: Any, action: Callable[[], None]) -> None:
    """Run `action` in the caller's thread whenever `graph`, or one that calls it, is launched."""

    def no_inputs() -> list[tf.Tensor]:
        # Not capture_call_time_value, which would hand this on to a loop body that cannot take it.
        if (caller := function_graph()) is not None:
            before_each_call(caller, action)
        elif tf.executing_eagerly():
            action()
        return []

    _capture_by_reference(graph, id(action), no_inputs, [])


def asked_at_each_call(graph: tf.Graph, question: Callable[[], bool], name: str) -> tf.Tensor:
    """A scalar int64 in `graph` that holds the answer at the time `graph` is called or inlined."""
    with graph.as_default(), tf.control_dependencies(None):
        answer = tf.compat.v1.placeholder(tf.int64, [], name)
    with tf.init_scope():
        made = [tf.constant(value, tf.int64) for value in (0, 1)]  # slow to make at every call

    def ask() -> tf.Tensor:
        value = int(question())
        return made[value] if tf.executing_eagerly() else tf.constant(value, tf.int64)

    _capture_by_reference(graph, object(), ask, answer)
    return answer


def _capture_by_reference(graph: Any, key: Any, value: Callable[[], Any], inner: Any) -> None:
    spec = trace_type.from_value(tf.nest.map_structure(tf.TensorSpec.from_tensor, inner))
    value.output_spec = spec  # type: ignore[attr-defined]
    graph._function_captures.add_or_replace(
        key=key, external=value, internal=inner, tracetype=spec, is_by_ref=True
    )


def replica_id() -> int:
    """This replica's number among those of all workers."""
    replica = tf.distribute.get_replica_context()
    if replica is None:
        raise RuntimeError("call it inside strategy.run, where each replica has its own tensors")
    return int(replica._replica_id_in_sync_group)


def xla_call_module(module: str, inputs: Sequence[tf.Tensor], shape: list[int]) -> tf.Tensor:
    """Run StableHLO text that gives one int64 tensor."""
    (result,) = gen_xla_ops.xla_call_module(
        inputs,
        version=9,
        module=module,
        Sout=[shape],
        Tout=[tf.int64],
        platforms=["CPU"],
        disabled_checks=["platform"],
    )
    return result


def xla_padded(vector: tf.Tensor) -> tf.Tensor:
    """Under XLA, the whole buffer of a vector whose length depends on data."""
    return gen_xla_ops.xla_remove_dynamic_dimension_size(vector, 0)


def untaped() -> AbstractContextManager[None]:
    return record.stop_recording()


def ambient_device() -> str | None:
    """Where an op made here would be placed, if a device scope says."""
    device = (
        tf.constant(0.0).device if current_graph() is not None else context.context().device_name
    )
    return device or None


def is_within(graph: tf.Graph | None) -> bool:
    """Whether a tensor made in `graph` (None: eagerly) belongs to the pass now being built."""
    current = current_graph()
    while current is not graph and getattr(current, "is_control_flow_graph", False):
        current = current.outer_graph  # type: ignore[union-attr]
    return current is graph


def untraced_copy(function: Any) -> Any:
    """A tf.function like this one, which has yet to be traced."""
    return function._clone(function.python_function)
