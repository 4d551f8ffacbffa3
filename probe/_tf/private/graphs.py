"""Graphs, tapes and replicas."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import uuid
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from probe._core.patching import Patches
from probe._core.private import imported
from probe._core.warn import WarnOnce
from probe._tf.private import names

trace_type = imported("tensorflow.core.function.trace_type")
ag_ctx = imported("tensorflow.python.autograph.core.ag_ctx")
api = imported("tensorflow.python.autograph.impl.api")
context = imported("tensorflow.python.eager.context")
record = imported("tensorflow.python.eager.record")
control_flow_util = imported("tensorflow.python.ops.control_flow_util")
resource_variable_ops = imported("tensorflow.python.ops.resource_variable_ops")
random_seed = imported("tensorflow.python.framework.random_seed")
save_context = imported("tensorflow.python.saved_model.save_context")

NAME_SCOPE = "numerics_probe"
"""Holds every op that recording adds."""
_warn = WarnOnce()
_waiting: weakref.WeakKeyDictionary[tf.Graph, set[Hashable]] = weakref.WeakKeyDictionary()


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


@names.TELLING_XLA.otherwise(True)
def _is_compiled(graph: tf.Graph) -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(graph)


def in_xla() -> bool:
    graph = current_graph()
    return graph is not None and _is_compiled(graph)


def in_vectorized_map() -> bool:
    """Whether a body of tf.vectorized_map or tape.jacobian is being traced."""
    frame = inspect.currentframe() if current_graph() is not None else None
    while frame is not None and frame.f_code.co_name != "_pfor_impl":
        frame = frame.f_back
    return frame is not None


@names.TAPS.otherwise(False)
def tape_is_recording() -> bool:
    return record.could_possibly_record()


def hidden_variable(initial: tf.Tensor) -> tf.Tensor:
    """The handle of a variable that no strategy, tape or checkpoint knows about."""
    if names.BARE_VARIABLES.works():
        handle = resource_variable_ops.ResourceVariable(initial, trainable=False)._handle
    else:
        handle = tf.raw_ops.VarHandleOp(
            dtype=initial.dtype, shape=initial.shape, shared_name=uuid.uuid4().hex
        )
        tf.raw_ops.AssignVariableOp(resource=handle, value=initial)
    handle._is_probes = True
    return handle


def is_hidden(handle: tf.Tensor) -> bool:
    return hasattr(handle, "_is_probes")


def captured(handle: tf.Tensor) -> tf.Tensor:
    graph = current_graph()
    return handle if graph is None else graph.capture(handle)


@names.LAUNCHES.otherwise(None)
def before_each_call(graph: Any, action: Callable[[], None], note: Callable[[Any], None]) -> None:
    """Run `action` in the caller's thread whenever `graph`, or one that calls it, is launched.

    Each of these graphs is given to `note`, while it is traced.
    """
    note(graph)

    def no_inputs() -> list[tf.Tensor]:
        # Not capture_call_time_value, which would hand this on to a loop body that cannot take it.
        if (caller := function_graph()) is not None:
            before_each_call(caller, action, note)
        elif tf.executing_eagerly():
            action()
        return []

    _capture_by_reference(graph, id(action), no_inputs, [])


def asked_at_each_call(graph: tf.Graph, question: Callable[[], bool], device: str) -> tf.Tensor:
    """A float64 1 or 0 in `graph`: the answer at the time that `graph` is called or inlined."""
    names.LAUNCHES.require()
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
    if not names.REPLICAS.works():
        return int(tf.get_static_value(replica.replica_id_in_sync_group))  # which costs an op
    return int(replica._replica_id_in_sync_group)


def cluster() -> str | None:
    """Describes the workers of the strategy in force, if it has several."""
    with contextlib.suppress(AttributeError):
        jobs = tf.distribute.get_strategy().cluster_resolver.cluster_spec().as_dict()
        if sum(map(len, jobs.values())) > 1:
            return repr(sorted(jobs.items()))
    return None


@names.SAVING.otherwise(False)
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
    if not names.AUTOGRAPH.works():
        return function
    return api.tf_convert(function, ag_ctx.control_status_ctx(), convert_by_default=False)


@names.PAUSING_TAPES.otherwise(contextlib.nullcontext())
def untaped() -> AbstractContextManager[None]:
    return record.stop_recording()


def ambient_device() -> str | None:
    """Where an op made here would be placed, if a device scope says."""
    if current_graph() is not None:
        return tf.constant(0.0).device or None
    return (names.DEVICE_SCOPES.works() and context.context().device_name) or None


def is_within(graph: tf.Graph | None) -> bool:
    """Whether a tensor made in `graph` (None: eagerly) belongs to the pass now being built."""
    current = current_graph()
    while current is not graph and getattr(current, "is_control_flow_graph", False):
        current = current.outer_graph  # type: ignore[union-attr]
    return current is graph


def untraced_copy(function: Any) -> Any:
    """A tf.function like this one, which has yet to be traced."""
    return function._clone(function.python_function) if names.RETRACING.works() else function


@names.FINISHED_GRAPHS.otherwise(None)
def when_built(graph: Any, action: Callable[[Any], None]) -> None:
    """Give `graph` to `action` once it has all its ops. Asking twice is like asking once."""
    waiting = _waiting.setdefault(graph, set())

    def act() -> None:
        waiting.discard(action)
        with _warn.on_failure("go over a traced step"):
            action(graph)

    if action not in waiting:
        with contextlib.suppress(RuntimeError):  # it is finished already
            graph._add_scope_exit_callback(act)
            waiting.add(action)


@contextlib.contextmanager
def reseeded(offset: int) -> Iterator[list[int]]:
    """Move the seed of each random op that this thread traces. Gives those that were moved."""
    thread, moved = threading.get_ident(), []

    def get_seed(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        seed, own = method(*args, **kwargs)
        if not isinstance(seed, int) or threading.get_ident() != thread or tf.executing_eagerly():
            return seed, own
        moved.append(seed)
        return seed + (offset << 31), own  # TensorFlow's own seeds are under 2**31

    with Patches() as patches:
        if offset and names.SEEDS.works():
            patches.add(random_seed, "get_seed", get_seed)
        yield moved
