"""Opening up a tf.function, and running its ops singly."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from probe._core.patching import Patches
from probe._core.private import imported

ag_ctx = imported("tensorflow.python.autograph.core.ag_ctx")
iterator_ops = imported("tensorflow.python.data.ops.iterator_ops")
context = imported("tensorflow.python.eager.context")
execute = imported("tensorflow.python.eager.execute")
autograph_util = imported("tensorflow.python.eager.polymorphic_function.autograph_util")
function_def_to_graph = imported("tensorflow.python.framework.function_def_to_graph")
func_graph = imported("tensorflow.python.framework.func_graph")
ops = imported("tensorflow.python.framework.ops")
struct_pb2 = imported("tensorflow.core.protobuf.struct_pb2")

FUNCTION: Any = type(tf.function(lambda: None))
"""The class of a tf.function."""
CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
PYTHON_CALLS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}


def is_tf_function(candidate: Any) -> bool:
    return isinstance(candidate, FUNCTION)


def is_compiled(function: Any) -> bool:
    return is_tf_function(function) and bool(function._jit_compile)


def serving_function(candidate: Any) -> Callable[..., Any] | None:
    """What runs an object from `tf.saved_model.load`; None for anything else."""
    if not hasattr(candidate, "signatures") or not hasattr(candidate, "graph_debug_info"):
        return None
    if callable(candidate) or hasattr(candidate, "serve"):
        return getattr(candidate, "serve", candidate)
    if "serving_default" not in candidate.signatures:
        raise ValueError(
            "This SavedModel has no default signature. Pass the function to explain, such as "
            f"loaded.signatures[name]; it has {list(candidate.signatures)}"
        )
    signature = candidate.signatures["serving_default"]
    names = list(signature.structured_input_signature[1])

    def serve(*inputs: Any) -> Any:
        is_named = len(inputs) == 1 and isinstance(inputs[0], dict)
        return signature(**(inputs[0] if is_named else dict(zip(names, inputs, strict=True))))

    return serve


def conform(function: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    """Convert arguments to the dtypes of a `tf.function`'s input signature, if it has one."""
    signature = (function.input_signature if is_tf_function(function) else None) or ()
    converted = [
        tf.convert_to_tensor(arg, spec.dtype) if isinstance(spec, tf.TensorSpec) else arg
        for arg, spec in zip(args, signature, strict=False)
    ]
    return (*converted, *args[len(converted) :])


def python_body(function: Any) -> Callable[..., Any]:
    """The Python that `tf.function` would trace for a function or a `tf.function`."""
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        return function
    body, options, converts = function, None, _autograph.converts
    if is_tf_function(function):
        body, options = function.python_function, function._experimental_autograph_options
        converts = converts and function._autograph

    def call(*args: Any, **kwargs: Any) -> Any:
        with ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED if converts else ag_ctx.Status.DISABLED):
            run = autograph_util.py_func_from_autograph(body, options) if converts else body
            return run(*args, **kwargs)

    return tf.autograph.experimental.do_not_convert(call)


class _Autograph(threading.local):
    converts = True
    needs_autograph = False


_autograph = _Autograph()


@contextlib.contextmanager
def autograph(converts: bool) -> Iterator[_Autograph]:
    """Say whether `python_body` uses AutoGraph, and learn whether the code that ran needed it."""

    def refuse(original: Any, *args: Any, **kwargs: Any) -> Any:
        if _autograph.converts or tf.executing_eagerly():
            return original(*args, **kwargs)
        _autograph.needs_autograph = True  # in case the step catches the error
        raise TypeError("this needs AutoGraph")

    _autograph.converts, _autograph.needs_autograph = converts, False
    try:
        with Patches() as patches:
            patches.add(tf.Tensor, "_disallow", refuse)
            # Without AutoGraph, a loop over a dataset would be traced for ever.
            patches.add(iterator_ops.OwnedIterator, "__next__", refuse)
            yield _autograph
    finally:
        _autograph.converts = True


def rebuilt_body(graph: Any, name: str) -> Any:
    """Rebuild the body of a function that was traced before any notes were taken."""
    function = None
    while function is None and graph is not None:
        function, graph = graph._get_function(name), getattr(graph, "outer_graph", None)
    definition = function.cached_definition if function else context.get_function_def(name)
    return function_def_to_graph.function_def_to_graph(definition)


def running_order(graph: Any) -> list[Any]:
    """Creation order, except where a loop's gradient has given an old op newer inputs."""
    ordered: dict[Any, None] = {}
    pending = graph.get_operations()[::-1]
    while pending:
        op = pending[-1]
        needed = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        waiting = [other for other in needed if other not in ordered]
        if waiting:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def is_random(op_type: str) -> bool:
    return "Random" in op_type or "TruncatedNormal" in op_type or "Multinomial" in op_type


def _functions_of(graph: Any) -> list[Any]:
    """All that it calls, at any depth."""
    found, pending = {}, list(graph._functions.values())
    while pending:
        if (function := pending.pop()).name not in found:
            found[function.name] = function
            pending += function.children
    return list(found.values())


def called_graphs(graph: Any) -> Iterator[Any]:
    yield graph
    yield from (function.graph for function in _functions_of(graph))


def called_nodes(graph: Any) -> Iterator[Any]:
    return (node for each in _functions_of(graph) for node in each.cached_definition.node_def)


def python_tokens(graph: Any) -> list[str]:
    """What names each of its calls of Python, in the order that they were traced."""
    own = (op.node_def for op in graph.get_operations() if op.type in PYTHON_CALLS)
    nodes = (node for node in (*own, *called_nodes(graph)) if node.op in PYTHON_CALLS)
    return sorted({node.attr["token"].s.decode() for node in nodes}, key=lambda t: (len(t), t))


def has_function(graph: Any, name: str) -> bool:
    return graph._is_function(name)


def imported_graph(definition: bytes) -> Any:
    graph = func_graph.FuncGraph("imported")
    with graph.as_default():
        tf.graph_util.import_graph_def(tf.compat.v1.GraphDef.FromString(definition), name="")
    return graph


def name_functions_apart() -> None:
    """In a fork, so that no function that it makes has the name of one that its parent will."""
    offset, uid = int.from_bytes(os.urandom(5), "big"), ops.uid
    ops.uid = lambda: offset + uid()


def register_functions(library: Any, owner: Any) -> None:
    """Make a graph's functions known to the runtime, for as long as `owner` lives."""
    for definition in library.function:
        context.context().add_function_def(definition)
        removal = weakref.finalize(owner, context.remove_function, definition.signature.name)
        removal.atexit = False


def run_op(op_type: str, output_count: int, inputs: Sequence[Any], attrs: tuple[Any, ...]) -> Any:
    """Run one kernel eagerly, for any tape to see. `attrs` alternates names and values."""
    given = list(inputs)
    results = execute.execute(
        op_type.encode(), output_count, given, attrs or None, context.context()
    )
    if results:
        execute.record_gradient(op_type, given, attrs, results)
    return results or []


def read_only_array(tensor: Any) -> Any:
    """An eager tensor's values, without the copy that `numpy()` makes."""
    return tensor._numpy()


def serialized_spec(composite: Any) -> bytes:
    spec = tf.type_spec_from_value(composite)
    return tf.__internal__.saved_model.encode_structure(spec).SerializeToString()


def parsed_spec(data: bytes) -> Any:
    return tf.__internal__.saved_model.decode_proto(struct_pb2.StructuredValue.FromString(data))
