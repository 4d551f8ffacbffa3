"""Graphs, tapes and replicas."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api
from tensorflow.python.eager import context, record
from tensorflow.python.ops import control_flow_util, resource_variable_ops
from tensorflow.python.saved_model import save_context

NAME_SCOPE = "numerics_probe"
"""Holds every op that recording adds."""

F = TypeVar("F", bound=Callable[..., Any])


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
    handle = resource_variable_ops.ResourceVariable(initial, trainable=False)._handle
    handle._is_probes = True
    return handle


def is_hidden(handle: tf.Tensor) -> bool:
    return hasattr(handle, "_is_probes")


def captured(handle: tf.Tensor) -> tf.Tensor:
    graph = current_graph()
    return handle if graph is None else graph.capture(handle)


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


def asked_at_each_call(graph: tf.Graph, question: Callable[[], bool], device: str) -> tf.Tensor:
    """A float64 1 or 0 in `graph`: the answer at the time that `graph` is called or inlined."""
    with graph.as_default(), tf.control_dependencies(None):
        answer = tf.compat.v1.placeholder(tf.float64, [], NAME_SCOPE)

    def ask() -> tf.Tensor:
        return number_on(device, float(question()))

    _capture_by_reference(graph, object(), ask, answer)
    return answer


def number_on(device: str, value: float) -> tf.Tensor:
    """A float64 that costs no copy to the device when it is used again."""
    return _placed(device, value) if tf.executing_eagerly() else tf.constant(value, tf.float64)


@functools.lru_cache(maxsize=64)
def _placed(device: str, value: float) -> tf.Tensor:
    with tf.device(device):
        return tf.identity(tf.constant(value, tf.float64))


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


def cluster() -> str | None:
    """Describes the workers of the strategy in force, if it has several."""
    with contextlib.suppress(AttributeError):
        jobs = tf.distribute.get_strategy().cluster_resolver.cluster_spec().as_dict()
        if sum(map(len, jobs.values())) > 1:
            return repr(sorted(jobs.items()))
    return None


def is_saving() -> bool:
    """Whether a function is being traced for a SavedModel, which must run without probe."""
    return save_context.in_save_context()


def with_gradient(tensor: tf.Tensor, backward: Callable[[Any], Any]) -> tf.Tensor:
    """An equal tensor, whose gradient goes through `backward`.

    Not tf.custom_gradient, which would keep the graph and all its variables for good.
    """
    with untaped():
        result = tf.identity(tensor)
    record.record_operation(
        "ProbeTap",
        [result],
        [tensor],
        lambda gradient: [backward(gradient)],
        lambda tangent: [tangent],
    )
    if not tf.executing_eagerly():
        result.op._gradient_function = lambda op, gradient: backward(gradient)
    return result


def as_autograph_would(function: Callable[..., Any]) -> Callable[..., Any]:
    """For calling `function` from one that is `unconverted`, as if that were not in between."""
    return api.tf_convert(function, ag_ctx.control_status_ctx(), convert_by_default=False)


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


def has_seeded_random_ops() -> bool:
    """Whether the graph being traced has an op that counts its draws from a fixed seed."""
    graph = current_graph()
    operations = graph.get_operations() if graph is not None else []
    return any("seed2" in op.node_def.attr and op.get_attr("seed2") for op in operations)
