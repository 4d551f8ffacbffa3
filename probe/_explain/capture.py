"""Trace a step, without running it."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from probe._tf.private import functions, keras_parts, tracing


@dataclass
class Trace:
    """A step's graph. If the step raised `error` part-way, the graph holds what came before."""

    function: Any = None
    arguments: list[Any] = field(default_factory=list)
    compiled: bool = False
    notes: tracing.Notes = field(default_factory=tracing.Notes)
    returned: list[Any] = field(default_factory=list)
    offered_losses: list[tuple[str, list[Any]]] = field(default_factory=list)  # by model name
    error: Exception | None = None


def capture(step: Any, batch: Sequence[Any], *, inline: bool = True) -> Trace:
    """Trace a function, a `tf.function` or a compiled Keras model's own step on `batch`."""
    if not tf.executing_eagerly():
        raise RuntimeError("A step cannot be explained inside a tf.function; call this outside it.")
    if keras_parts.is_keras_model(step):
        body, data = _model_step(step, batch)
        return _trace(body, data, bool(step.jit_compile), inline, tf.convert_to_tensor)
    if not callable(step):
        raise TypeError(
            "step must be a function, a tf.function or a compiled Keras model, "
            f"not {type(step).__name__}"
        )
    body, compiled = functions.python_body(step), functions.is_compiled(step)
    trace = _trace(body, functions.conform(step, batch), compiled, inline, tf.convert_to_tensor)
    has_arrays = any(isinstance(leaf, np.ndarray) for leaf in tf.nest.flatten(batch))
    if trace.error and has_arrays and not functions.is_tf_function(step):
        # Eager code may rely on being handed NumPy arrays, whose dtype gives way to a tensor's.
        retry = _trace(body, batch, compiled, inline, None)
        if len(retry.notes.origins) > len(trace.notes.origins) or not retry.error:
            return retry
    return trace


def _model_step(model: Any, batch: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
    if getattr(model, "optimizer", None) is None:
        raise ValueError(
            f"Model {model.name!r} has no optimizer. Call model.compile(optimizer, loss) first, "
            "or pass your own training step."
        )
    if not 1 <= len(batch) <= 3:
        raise TypeError(
            f"A model takes one batch, as x, y and optionally sample_weight; got {len(batch)} items"
        )

    def as_fit_would(leaf: Any) -> Any:
        if isinstance(leaf, tf.data.Dataset):
            raise TypeError("Pass one batch, not a dataset: explain(model, *next(iter(dataset)))")
        if not tf.is_tensor(leaf) and hasattr(leaf, "__array__"):
            array = np.asarray(leaf)
            return array.astype(tf.keras.backend.floatx()) if array.dtype == np.float64 else array
        return leaf

    def step(*data: Any) -> Any:
        packed = data if len(data) > 1 else data[0]
        return model.distribute_strategy.run(
            functions.python_body(model.train_step), args=(packed,)
        )

    return step, tf.nest.map_structure(as_fit_would, list(batch))


def _trace(
    body: Callable[..., Any],
    batch: Sequence[Any],
    compiled: bool,
    inline: bool,
    convert_array: Callable[[Any], Any] | None,
) -> Trace:
    leaves = tf.nest.flatten(list(batch))
    if convert_array:
        leaves = [convert_array(x) if isinstance(x, np.ndarray | np.generic) else x for x in leaves]
    positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor)]
    trace = Trace(arguments=[leaves[i] for i in positions], compiled=compiled)

    def traced_step(*placeholders: Any) -> None:
        symbolic = dict(zip(positions, placeholders, strict=True))
        arguments = [symbolic.get(i, leaf) for i, leaf in enumerate(leaves)]
        with tracing.Recorder(inline=inline) as recorder, recorder.within(compiled=compiled):
            trace.notes, trace.error = recorder.notes, None
            try:
                result = body(*tf.nest.pack_sequence_as(list(batch), arguments))
                trace.returned = [t for t in tf.nest.flatten(result) if tf.is_symbolic_tensor(t)]
            except Exception as error:
                trace.error = error
            trace.offered_losses = _offered_losses(trace.notes)

    with _undisturbed():
        # Loops are laid out differently for XLA, in a way that only XLA can run.
        for_xla = compiled and not inline
        function = tf.function(traced_step, autograph=False, jit_compile=for_xla or None)
        trace.function = function.get_concrete_function(*trace.arguments)
    for call in trace.notes.layer_calls:
        keras_parts.forget_symbolic_losses(call.layer)
    return trace


def _offered_losses(notes: tracing.Notes) -> list[tuple[str, list[Any]]]:
    """`model.losses` of each outermost model. Reading it here must not count as the step's use."""
    used = list(notes.extra_losses)
    models = {id(call.layer): call.layer for call in notes.layer_calls if len(call.path) == 1}
    offered = []
    for model in models.values():
        # Losses added inside a branch or another function cannot be reached from here.
        with contextlib.suppress(TypeError, ValueError):
            offered.append((model.name, list(model.losses)))
    notes.extra_losses = used
    return offered


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Tracing runs the step's Python: keep it from drawing seeds or repeating its warnings."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
