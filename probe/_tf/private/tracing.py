"""Taking notes while a step is traced.

A graph forgets what `explain` needs most: the literals before rounding, the layer that made an
op, and the forward op behind a backward one. `NoteTaker` notes these while the step is traced.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from probe._core.patching import Patches, unconverted
from probe._core.private import imported
from probe._explain.program.graph import Origin
from probe._keras.keras_parts import (
    is_keras_2,
    loaded_packages,
    optimizer_methods,
    optimizer_name,
)
from probe._tf.private.functions import conform, is_compiled, python_body
from probe._tf.private.graphs import NAME_SCOPE, current_graph
from probe._tf.private.variables import handles_of

execute = imported("tensorflow.python.eager.execute")
record = imported("tensorflow.python.eager.record")
polymorphic_function = imported("tensorflow.python.eager.polymorphic_function.polymorphic_function")
ops = imported("tensorflow.python.framework.ops")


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


@dataclass
class Equivalent:
    """`compute(inputs)` gives `result` with none of probe's own ops, which no replay runs."""

    result: Any
    compute: Callable[[list[Any]], Any]
    inputs: list[Any]


Relayer = Callable[[tuple[str, ...]], tuple[str, ...]]


@dataclass
class Notes:
    """What a `NoteTaker` saw."""

    origins: dict[Any, Origin] = field(default_factory=dict)
    literals: dict[Any, np.ndarray] = field(default_factory=dict)
    layer_calls: list[LayerCall] = field(default_factory=list)
    gradient_calls: list[GradientCall] = field(default_factory=list)
    optimizers: dict[int, Any] = field(default_factory=dict)
    applied: list[tuple[Any, Any]] = field(default_factory=list)  # (gradient, variable), unscaled
    extra_losses: list[Any] = field(default_factory=list)  # what any `layer.losses` returned
    added_losses: list[LayerCall] = field(default_factory=list)  # what `add_loss` was given
    equivalents: list[Equivalent] = field(default_factory=list)

    def take_over(self, other: Notes, convert: Callable[[Any], Any], relayer: Relayer) -> None:
        """All but the notes on ops. `convert` gives what stands for a tensor here."""

        def each(items: Iterable[Any]) -> list[Any]:
            return [
                tf.IndexedSlices(convert(item.values), convert(item.indices))
                if isinstance(item, tf.IndexedSlices)
                else convert(item)
                for item in items
            ]

        def calls(listed: list[LayerCall]) -> list[LayerCall]:
            return [LayerCall(c.layer, relayer(c.path), each(c.outputs)) for c in listed]

        self.layer_calls += calls(other.layer_calls)
        self.added_losses += calls(other.added_losses)
        self.gradient_calls += [
            GradientCall(each(c.targets), each(c.seeds), c.variables, each(c.gradients))
            for c in other.gradient_calls
        ]
        self.optimizers |= other.optimizers
        self.applied += [(*each([gradient]), variable) for gradient, variable in other.applied]
        self.extra_losses += each(other.extra_losses)
        self.equivalents += [
            Equivalent(convert(e.result), e.compute, each(e.inputs)) for e in other.equivalents
        ]


class _Attrs(tuple):
    """An op's attributes, which a tape hands unchanged to the op's gradient function."""

    forward: Any = None


class _Current(threading.local):
    origin = Origin()


_noted_graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()


def is_for_replay() -> bool:
    """Whether what is being traced will be replayed op by op, and never run."""
    graph = current_graph()
    while graph is not None and graph not in _noted_graphs:
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


class Hooks:
    """Stands in front of TensorFlow and Keras to take notes. A subclass says when, and where."""

    def __init__(self) -> None:
        self._current = _Current()

    @property
    def notes(self) -> Notes:
        raise NotImplementedError

    def is_noting(self) -> bool:
        raise NotImplementedError

    def _hook_tensorflow(self, patches: Patches) -> None:
        hook = functools.partial(self._hook, patches)
        hook(ops.Graph, "_create_op_internal", self._create_op)
        hook(ops, "_create_graph_constant", self._create_constant)
        hook(execute, "record_gradient", self._record_gradient)
        hook(type(ops._gradient_registry), "lookup", self._find_gradient_function)
        hook(record, "record_operation", self._record_custom_gradient)
        hook(tf.GradientTape, "gradient", self._tape_gradient)

    @contextlib.contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        before = self._current.origin
        self._current.origin = dataclasses.replace(before, **changes)
        try:
            yield
        finally:
            self._current.origin = before

    def _hook(self, patches: Patches, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        """Route `owner.name` through `handler(original, ...)`, if this version has the name."""

        @unconverted
        def intercept(original: Any, *args: Any, **kwargs: Any) -> Any:
            if self.is_noting():
                return handler(original, *args, **kwargs)
            return original(*args, **kwargs)

        if hasattr(owner, name):
            patches.add(owner, name, intercept)

    def hook_keras(self, patches: Patches, keras: Any) -> None:
        self._hook(patches, keras.layers.Layer, "__call__", self._call_layer)
        self._hook(patches, keras.layers.Layer, "losses", self._read_losses)
        self._hook(patches, keras.layers.Layer, "add_loss", self._add_loss)
        is_keras_3 = not is_keras_2(keras)
        update = "_backend_apply_gradients" if is_keras_3 else "apply_gradients"
        handlers = {
            "apply": self._call_optimizer,
            "apply_gradients": self._call_optimizer,
            "_tf_apply": self._call_optimizer,
            "scale_loss": self._scale_loss,
            "get_scaled_loss": self._scale_loss,
            "get_unscaled_gradients": self._unscale,
            update: self._update if is_keras_3 else self._update_pairs,
        }
        for owner, name in optimizer_methods(keras, *handlers):
            self._hook(patches, owner, name, handlers[name])

    def _create_op(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        op = original(*args, **kwargs)
        self.notes.origins[op] = self._current.origin
        return op

    def _create_constant(self, original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = original(value, *args, **kwargs)
        if (literal := literal_of(value, tensor)) is not None:
            self.notes.literals[tensor.op] = literal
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
            forward, origin = self._forward_of(op)
            changes = {**vars(origin), "backward": True, "forward": origin.forward or forward}
            with self.within(**changes):
                return function(op, *gradients)

        return differentiate

    def _forward_of(self, op: Any) -> tuple[Any, Origin]:
        """`op` is what a gradient function is given."""
        forward = op if isinstance(op, tf.Operation) else getattr(op.attrs, "forward", None)
        return forward, self.notes.origins.get(forward, self._current.origin)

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

    def _call_layer(self, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        path = (*self._current.origin.layers, layer.name)
        with self.within(layers=path):
            result = original(layer, *args, **kwargs)
        outputs = [t for t in tf.nest.flatten(result) if isinstance(t, tf.Tensor)]
        self.notes.layer_calls.append(LayerCall(layer, path, outputs))
        return result

    def _read_losses(self, original: Any, layer: Any) -> Any:
        with self.within(layers=(*self._current.origin.layers, layer.name, "losses")):
            losses = original(layer)
        self.notes.extra_losses += losses
        return losses

    def _add_loss(self, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        losses = [t for t in tf.nest.flatten([args, kwargs]) if isinstance(t, tf.Tensor)]
        self.notes.added_losses.append(LayerCall(layer, self._current.origin.layers, losses))
        return original(layer, *args, **kwargs)

    def _call_optimizer(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self.notes.optimizers[id(optimizer)] = optimizer
        with self.within(optimizer=optimizer_name(optimizer)):
            return original(optimizer, *args, **kwargs)

    def _scale_loss(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self.notes.optimizers[id(optimizer)] = optimizer
        with self.within(scales_loss=True):
            return original(optimizer, *args, **kwargs)

    def _unscale(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self.within(unscales=True):
            return original(*args, **kwargs)

    def _update(self, original: Any, optimizer: Any, gradients: Any, variables: Any) -> Any:
        self.notes.applied += zip(gradients, variables, strict=False)
        return self._call_optimizer(original, optimizer, gradients, variables)

    def _update_pairs(
        self, original: Any, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
    ) -> Any:
        pairs = list(grads_and_vars)
        is_outermost = self._current.origin.optimizer != optimizer_name(optimizer)
        if is_outermost and not hasattr(optimizer, "inner_optimizer"):
            self.notes.applied += pairs
        return self._call_optimizer(original, optimizer, pairs, *args, **kwargs)


class NoteTaker(Hooks):
    """Takes notes on the ops added to the default graph, and to the graphs nested in it.

    With `inline`, nested `tf.function`s are traced afresh: their cached graphs have no notes.
    """

    def __init__(self, *, inline: bool) -> None:
        super().__init__()
        self._notes, self._graph = Notes(), tf.compat.v1.get_default_graph()
        self._inline, self._patches = inline, Patches()

    @property
    def notes(self) -> Notes:
        return self._notes

    def __enter__(self) -> NoteTaker:
        with contextlib.ExitStack() as on_failure:
            patches = on_failure.enter_context(self._patches)
            self._hook_tensorflow(patches)
            if self._inline:
                _noted_graphs.add(self._graph)
                self._hook(patches, polymorphic_function.Function, "__call__", self._call_function)
            for keras in loaded_packages():
                self.hook_keras(patches, keras)
            on_failure.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.remove_all()

    def is_noting(self) -> bool:
        graph = current_graph()
        while graph is not None and graph is not self._graph:
            graph = getattr(graph, "outer_graph", None)
        return graph is not None

    def _call_function(self, original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if NAME_SCOPE in tf.get_current_name_scope():
            return original(function, *args, **kwargs)
        args, kwargs = _cross_function_boundary((conform(function, args), kwargs))
        with self.within(compiled=self._current.origin.compiled or is_compiled(function)):
            return _cross_function_boundary(python_body(function)(*args, **kwargs))


def literal_of(value: Any, tensor: Any) -> np.ndarray | None:
    """What a tensor was made of, before it was rounded to 16 bits, or to 0, 1 or inf in float32."""
    if type(value) is float and tensor.dtype is tf.float32 and value not in (0, 1):
        is_lost = not 1e-38 < abs(value) < 3e38 or abs(value - 1) < 3e-8
        return np.full(tuple(tensor.shape), value) if is_lost else None
    if tensor.dtype in (tf.float16, tf.bfloat16):
        with contextlib.suppress(TypeError, ValueError), np.errstate(all="ignore"):
            exact, shape = np.array(value, np.float32), tuple(tensor.shape)
            return np.broadcast_to(exact, shape) if exact.ndim == 0 else exact.reshape(shape)
    return None


def frames_of(op: Any) -> Any:
    """The calls that made an op, outermost first. A copy has those of its original."""
    return getattr(op, "_probe_frames", None) or op.traceback or ()


def _cross_function_boundary(structure: Any) -> Any:
    """As `tf.function` does: arrays become tensors, and tensors lose what Keras hung on them."""

    def cross(item: Any) -> Any:
        is_array = isinstance(item, np.ndarray | np.generic) and item.dtype != object
        if is_array or isinstance(item, tf.Tensor):
            return tf.raw_ops.Identity(input=tf.convert_to_tensor(item))
        return item

    return tf.nest.map_structure(cross, structure)
