"""The non-public TensorFlow and Keras names needed to trace a step and to run its ops singly.

A graph forgets what `explain` needs most: the literals before rounding, the layer that made an
op, and the forward op behind a backward one. `Recorder` notes these while the step is traced.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function import autograph_util, polymorphic_function
from tensorflow.python.framework import function_def_to_graph, ops

RECORDING_SCOPE = "numerics_probe"
_ABSENT = object()
# Hooks are process-wide, so two traces at once would restore each other's.
_HOOKS_LOCK = threading.RLock()


@dataclass(frozen=True)
class Origin:
    """What was running when an op was made."""

    layers: tuple[str, ...] = ()
    optimizer: str = ""
    scales_loss: bool = False
    compiled: bool = False
    backward: bool = False
    forward: Any = None  # the op that this one differentiates


@dataclass
class GradientCall:
    """One call of `tape.gradient` for variables."""

    targets: list[Any]
    seeds: list[Any]
    variables: list[Any]
    gradients: list[Any]


@dataclass
class LayerCall:
    layer: Any
    path: tuple[str, ...]
    outputs: list[Any]


@dataclass(frozen=True)
class Scaler:
    """The loss scaling of a Keras optimizer. `variable` is None where the scale is fixed."""

    name: str
    initial: float
    variable: Any
    unscales_itself: bool


@dataclass
class Notes:
    """What a `Recorder` saw."""

    origins: dict[Any, Origin] = field(default_factory=dict)
    literals: dict[Any, np.ndarray] = field(default_factory=dict)
    layer_calls: list[LayerCall] = field(default_factory=list)
    gradient_calls: list[GradientCall] = field(default_factory=list)
    optimizers: dict[int, Any] = field(default_factory=dict)
    applied: list[tuple[Any, Any]] = field(default_factory=list)  # (gradient, variable), unscaled
    extra_losses: list[Any] = field(default_factory=list)  # what any `layer.losses` returned


class _Attrs(tuple):
    """An op's attributes, which a tape hands unchanged to the op's gradient function."""

    forward: Any = None


class _Current(threading.local):
    origin = Origin()


class Recorder:
    """Takes notes on the ops added to the default graph, and to the graphs nested in it.

    With `inline`, nested `tf.function`s are traced afresh: their cached graphs have no notes.
    """

    def __init__(self, *, inline: bool) -> None:
        self.notes = Notes()
        self._graph = tf.compat.v1.get_default_graph()
        self._inline = inline
        self._current = _Current()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Recorder:
        with contextlib.ExitStack() as self._undo:
            self._undo.enter_context(_HOOKS_LOCK)
            self._hook(ops.Graph, "_create_op_internal", self._create_op)
            self._hook(ops, "_create_graph_constant", self._create_constant)
            self._hook(execute, "record_gradient", self._record_gradient)
            self._hook(type(ops._gradient_registry), "lookup", self._find_gradient_function)
            self._hook(record, "record_operation", self._record_custom_gradient)
            self._hook(tf.GradientTape, "gradient", self._tape_gradient)
            if self._inline:
                self._hook(polymorphic_function.Function, "__call__", self._call_function)
            for keras in _loaded_keras():
                self._hook_keras(keras)
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    @contextlib.contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        before = self._current.origin
        self._current.origin = dataclasses.replace(before, **changes)
        try:
            yield
        finally:
            self._current.origin = before

    def _is_tracing_step(self) -> bool:
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        while graph is not None and graph is not self._graph:
            graph = getattr(graph, "outer_graph", None)
        return graph is not None

    def _hook(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        """Route `owner.name` through `handler(original, ...)`, if this version has the name."""
        found = getattr(owner, name, None)
        if found is None:
            return
        original: Any = found.fget if isinstance(found, property) else found

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if self._is_tracing_step():
                return handler(original, *args, **kwargs)
            return original(*args, **kwargs)

        hooked.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph leaves it alone
        own = vars(owner).get(name, _ABSENT)
        setattr(owner, name, found.getter(hooked) if isinstance(found, property) else hooked)
        if own is _ABSENT:
            self._undo.callback(delattr, owner, name)
        else:
            self._undo.callback(setattr, owner, name, own)

    def _hook_keras(self, keras: Any) -> None:
        self._hook(keras.layers.Layer, "__call__", self._call_layer)
        self._hook(keras.layers.Layer, "losses", self._read_losses)
        bases = [keras.optimizers.Optimizer]
        with contextlib.suppress(AttributeError, ImportError):
            bases.append(keras.optimizers.legacy.Optimizer)
        is_keras_3 = hasattr(bases[0], "scale_loss")
        update = "_backend_apply_gradients" if is_keras_3 else "apply_gradients"
        handlers = {
            "apply": self._call_optimizer,
            "apply_gradients": self._call_optimizer,
            "_tf_apply": self._call_optimizer,
            "scale_loss": self._scale_loss,
            "get_scaled_loss": self._scale_loss,
            update: self._update if is_keras_3 else self._update_pairs,
        }
        for owner in {c for base in bases for c in (*base.__mro__, *_subclasses(base))}:
            for name in handlers.keys() & vars(owner).keys():
                self._hook(owner, name, handlers[name])

    def _create_op(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        op = original(*args, **kwargs)
        self.notes.origins[op] = self._current.origin
        return op

    def _create_constant(self, original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = original(value, *args, **kwargs)
        if tensor.dtype in (tf.float16, tf.bfloat16):
            with contextlib.suppress(TypeError, ValueError), np.errstate(all="ignore"):
                exact, shape = np.asarray(value, np.float32), tuple(tensor.shape)
                fitted = np.broadcast_to(exact, shape) if exact.ndim == 0 else exact.reshape(shape)
                self.notes.literals[tensor.op] = fitted
        return tensor

    def _record_gradient(
        self, original: Any, name: str, inputs: Any, attrs: Any, outputs: Any
    ) -> None:
        if isinstance(attrs, tuple) and len(outputs) and tf.is_symbolic_tensor(outputs[0]):
            attrs = _Attrs(attrs)
            attrs.forward = outputs[0].op
        original(name, inputs, attrs, outputs)

    def _record_custom_gradient(
        self, original: Any, op_type: str, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        backward_function = args[0] if args else kwargs.pop("backward_function")
        changes = {**vars(self._current.origin), "backward": True}

        def differentiate(*gradients: Any) -> Any:
            with self.within(**changes):
                return backward_function(*gradients)

        original(op_type, outputs, inputs, differentiate, *args[1:], **kwargs)

    def _find_gradient_function(self, original: Any, registry: Any, name: str) -> Any:
        function = original(registry, name)
        if function is None or registry is not ops._gradient_registry:
            return function

        def differentiate(op: Any, *gradients: Any) -> Any:
            forward = op if isinstance(op, tf.Operation) else getattr(op.attrs, "forward", None)
            origin = self.notes.origins.get(forward, self._current.origin)
            changes = {**vars(origin), "backward": True, "forward": origin.forward or forward}
            with self.within(**changes):
                return function(op, *gradients)

        return differentiate

    def _tape_gradient(
        self,
        original: Any,
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with self.within(backward=True):
            result = original(tape, target, sources, output_gradients, *args, **kwargs)
        pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(result), strict=False)
        wanted = [(source, gradient) for source, gradient in pairs if handles_of(source)]
        # A tape inside a gradient function, as in recompute_grad, is part of the outer one's work.
        if wanted and not self._current.origin.backward:
            targets, seeds = tf.nest.flatten(target), tf.nest.flatten(output_gradients)
            variables, gradients = map(list, zip(*wanted, strict=True))
            self.notes.gradient_calls.append(GradientCall(targets, seeds, variables, gradients))
        return result

    def _call_function(self, original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if RECORDING_SCOPE in tf.get_current_name_scope():
            return original(function, *args, **kwargs)
        args, kwargs = _cross_function_boundary((conform(function, args), kwargs))
        with self.within(compiled=self._current.origin.compiled or is_compiled(function)):
            return _cross_function_boundary(python_body(function)(*args, **kwargs))

    def _call_layer(self, original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        path = (*self._current.origin.layers, layer.name)
        with self.within(layers=path):
            result = original(layer, *args, **kwargs)
        outputs = [t for t in tf.nest.flatten(result) if tf.is_symbolic_tensor(t)]
        self.notes.layer_calls.append(LayerCall(layer, path, outputs))
        return result

    def _read_losses(self, original: Any, layer: Any) -> Any:
        with self.within(layers=(*self._current.origin.layers, layer.name, "losses")):
            losses = original(layer)
        self.notes.extra_losses += losses
        return losses

    def _call_optimizer(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self.notes.optimizers[id(optimizer)] = optimizer
        with self.within(optimizer=_name_of(optimizer)):
            return original(optimizer, *args, **kwargs)

    def _scale_loss(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self.notes.optimizers[id(optimizer)] = optimizer
        with self.within(scales_loss=True):
            return original(optimizer, *args, **kwargs)

    def _update(self, original: Any, optimizer: Any, gradients: Any, variables: Any) -> Any:
        self.notes.applied += zip(gradients, variables, strict=False)
        return self._call_optimizer(original, optimizer, gradients, variables)

    def _update_pairs(
        self, original: Any, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
    ) -> Any:
        pairs = list(grads_and_vars)
        is_outermost = self._current.origin.optimizer != _name_of(optimizer)
        if is_outermost and not hasattr(optimizer, "inner_optimizer"):
            self.notes.applied += pairs
        return self._call_optimizer(original, optimizer, pairs, *args, **kwargs)


def _loaded_keras() -> list[Any]:
    return [sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules]


def _subclasses(base: Any) -> list[type]:
    return [c for child in base.__subclasses__() for c in (child, *_subclasses(child))]


def _name_of(optimizer: Any) -> str:
    if hasattr(optimizer, "inner_optimizer"):
        return "loss_scale_optimizer"
    return str(getattr(optimizer, "name", None) or type(optimizer).__name__).lower()


def _cross_function_boundary(structure: Any) -> Any:
    """As `tf.function` does: arrays become tensors, and tensors lose what Keras hung on them."""

    def cross(item: Any) -> Any:
        is_array = isinstance(item, np.ndarray | np.generic) and item.dtype != object
        if is_array or isinstance(item, tf.Tensor):
            return tf.raw_ops.Identity(input=tf.convert_to_tensor(item))
        return item

    return tf.nest.map_structure(cross, structure)


def is_keras_model(candidate: Any) -> bool:
    return any(isinstance(candidate, keras.Model) for keras in _loaded_keras())


def is_tf_function(candidate: Any) -> bool:
    return isinstance(candidate, polymorphic_function.Function)


def is_compiled(function: Any) -> bool:
    return is_tf_function(function) and bool(function._jit_compile)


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
    body, options, status = function, None, ag_ctx.Status.ENABLED
    if is_tf_function(function):
        body, options = function.python_function, function._experimental_autograph_options
        status = status if function._autograph else ag_ctx.Status.DISABLED

    def call(*args: Any, **kwargs: Any) -> Any:
        with ag_ctx.ControlStatusCtx(status):
            return autograph_util.py_func_from_autograph(body, options)(*args, **kwargs)

    return tf.autograph.experimental.do_not_convert(call)


def handles_of(variable: Any) -> list[Any]:
    """The resource handles behind a variable, one for each replica; none for anything else."""
    if not isinstance(variable, tf.Variable):
        variable = getattr(variable, "_value", None)  # Keras 3
    if not isinstance(variable, tf.Variable):
        return []
    variable = getattr(variable, "_variable", variable)  # Keras 2's AutoCastVariable
    return [part._handle for part in getattr(variable, "_values", [variable])]


def variable_dtype(handle: Any) -> Any:
    """The dtype behind a resource handle, or None for a resource that is not a variable."""
    data = getattr(handle, "_handle_data", None)
    if data is None or len(data.shape_and_type) != 1:
        return None
    return tf.as_dtype(data.shape_and_type[0].dtype)


def scaler_of(optimizer: Any) -> Scaler | None:
    name = _name_of(getattr(optimizer, "inner_optimizer", optimizer))
    if hasattr(optimizer, "get_scaled_loss"):
        variable = getattr(optimizer._loss_scale, "current_loss_scale", None)
        return Scaler(name, float(optimizer.initial_scale), variable, unscales_itself=False)
    if hasattr(optimizer, "inner_optimizer"):
        variable = getattr(optimizer, "dynamic_scale", None)
        return Scaler(name, float(optimizer.initial_scale), variable, unscales_itself=True)
    factor = getattr(optimizer, "loss_scale_factor", None)
    return None if factor is None else Scaler(name, float(factor), None, unscales_itself=True)


def forget_symbolic_losses(layer: Any) -> None:
    """Drop what `add_loss` kept during the trace, which would break `layer.losses` afterwards."""
    if hasattr(layer, "_loss_ids"):
        layer._losses[:] = [loss for loss in layer._losses if not tf.is_symbolic_tensor(loss)]
    elif hasattr(layer, "_thread_local"):
        layer._thread_local.eager_losses = []


def function_graph(graph: Any, name: str) -> Any:
    """Rebuild the body of a function that was traced before any notes were taken."""
    function = None
    while function is None and graph is not None:
        function, graph = graph._get_function(name), getattr(graph, "outer_graph", None)
    definition = function.cached_definition if function else context.get_function_def(name)
    return function_def_to_graph.function_def_to_graph(definition)


def register_functions(library: Any, owner: Any) -> None:
    """Make a graph's functions known to the runtime, for as long as `owner` lives."""
    for definition in library.function:
        context.context().add_function_def(definition)
        removal = weakref.finalize(owner, context.remove_function, definition.signature.name)
        removal.atexit = False


def run_op(op_type: str, output_count: int, inputs: Sequence[Any], attrs: tuple[Any, ...]) -> Any:
    """Run one kernel eagerly, unseen by any tape. `attrs` alternates names and values."""
    name = op_type.encode()
    return execute.execute(name, output_count, list(inputs), attrs or None, context.context()) or []


def scratch_variable(value: Any) -> Any:
    """The handle of a new variable. It shares `value`'s buffer until the first write."""
    attrs = ("dtype", value.dtype, "shape", value.shape, "shared_name", context.anonymous_name())
    (handle,) = run_op("VarHandleOp", 1, [], attrs)
    run_op("AssignVariableOp", 0, [handle, value], ("dtype", value.dtype))
    return handle
