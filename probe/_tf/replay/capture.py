"""Trace a step, without running it."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from probe._keras import keras_parts
from probe._tf.private import functions, keras_state, tracing
from probe._tf.private.names import REPLAY
from probe._tf.replay.generators import private_generators
from probe._tf.replay.kept import Kept


@dataclass
class Trace:
    """A step's graph. If the step raised `error` part-way, the graph holds what came before."""

    function: Any = None
    arguments: list[Any] = field(default_factory=list)
    argument_names: list[str] = field(default_factory=list)
    compiled: bool = False
    is_inference: bool = False
    notes: tracing.Notes = field(default_factory=tracing.Notes)
    returned: list[Any] = field(default_factory=list)
    offered_losses: list[tuple[str, list[Any]]] = field(default_factory=list)  # by model name
    error: Exception | None = None
    again: Any = None  # traces the same step afresh; None where its Python may not run
    kept: Kept | None = None  # with None, every replay calls the step's Python itself


def capture(
    step: Any, batch: Sequence[Any], *, training: bool | None = True, inline: bool = True
) -> Trace:
    """Trace a function, a `tf.function`, a Keras model or a loaded SavedModel on `batch`.

    Where `training` is None, a model trains if the batch is enough for that.
    """
    keras_parts.require_tensorflow("probe.explain", step, batch)
    REPLAY.require()
    if not tf.executing_eagerly():
        raise RuntimeError("A step cannot be explained inside a tf.function; call this outside it.")
    if keras_parts.is_keras_model(step):
        trace = _capture_model(step, batch, training, inline)
    elif saved := functions.serving_function(step):
        trace = _capture_function(saved, tf.nest.map_structure(as_fit_would, list(batch)), inline)
        trace.is_inference = True
    else:
        trace = _capture_function(step, batch, inline)
        trace.is_inference = training is False
    trace.again = functools.partial(capture, step, batch, training=training, inline=inline)
    return trace


def _capture_function(step: Any, batch: Sequence[Any], inline: bool) -> Trace:
    if not callable(step):
        raise TypeError(
            "step must be a function, a tf.function, a Keras model or a loaded SavedModel, "
            f"not {type(step).__name__}"
        )
    compiled, names = functions.is_compiled(step), parameter_names(step)
    trace = _trace(step, functions.conform(step, batch), names, compiled, inline)
    has_arrays = any(isinstance(leaf, np.ndarray) for leaf in tf.nest.flatten(batch))
    if trace.error and has_arrays and not functions.is_tf_function(step):
        # Eager code may rely on being handed NumPy arrays, whose dtype gives way to a tensor's.
        retry = _trace(step, batch, names, compiled, inline, keeps_arrays=True)
        if len(retry.notes.origins) > len(trace.notes.origins) or not retry.error:
            return retry
    return trace


def parameter_names(step: Any) -> list[str]:
    try:
        parameters = inspect.signature(step).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def leaf_names(name: str, item: Any) -> list[str]:
    """In the order of `tf.nest.flatten`."""
    if not tf.nest.is_nested(item):
        return [name]
    if isinstance(item, Mapping | list | tuple):
        keys = sorted(item) if isinstance(item, Mapping) else range(len(item))
        return [leaf for key in keys for leaf in leaf_names(f"{name}[{key!r}]", item[key])]
    return [name] * len(tf.nest.flatten(item))


def _capture_model(model: Any, batch: Sequence[Any], training: bool | None, inline: bool) -> Trace:
    if not 1 <= len(batch) <= 3:
        raise TypeError(
            f"A model takes one batch, as x, y and optionally sample_weight; got {len(batch)} items"
        )
    data = tf.nest.map_structure(as_fit_would, list(batch))
    is_compiled = getattr(model, "optimizer", None) is not None
    has_targets = len(batch) > 1 and batch[1] is not None
    if not is_compiled and (training or has_targets):
        raise ValueError(
            f"Model {model.name!r} has no optimizer. Call model.compile(optimizer, loss) first, "
            "or pass your own training step."
        )

    def traced(method: Callable[..., Any]) -> Trace:
        def step(*items: Any) -> Any:
            packed = items if len(items) > 1 else items[0]
            return model.distribute_strategy.run(functions.python_body(method), args=(packed,))

        compiled = is_compiled and bool(model.jit_compile)
        return _trace(step, data, ["x", "y", "sample_weight"], compiled, inline)

    if training or (training is None and has_targets):
        return traced(model.train_step)
    # A model may learn with no targets, from add_loss or by a train_step of its own.
    needs_no_targets = is_compiled and not (model.loss and keras_parts.has_stock_train_step(model))
    if training is None and needs_no_targets and not (trace := traced(model.train_step)).error:
        return trace

    def infer(data: Any) -> Any:  # AutoGraph would warn of a partial.
        return _evaluate(model, data) if has_targets else _predict(model, data)

    trace = traced(infer)
    trace.is_inference = True
    return trace


def _predict(model: Any, data: Any) -> Any:
    return model.predict_step(data)


def _evaluate(model: Any, data: Any) -> Any:
    """The loss alone, where `test_step` would give metrics that other batches have gone into."""
    if type(model).test_step.__module__.partition(".")[0] not in keras_parts.PACKAGES:
        return model.test_step(data)
    x, y, *weights = data
    return model.compute_loss(x, y, _predict(model, (x,)), *weights)


def as_fit_would(leaf: Any) -> Any:
    if isinstance(leaf, tf.data.Dataset):
        raise TypeError("Pass one batch, not a dataset: explain(model, *next(iter(dataset)))")
    if not tf.is_tensor(leaf) and hasattr(leaf, "__array__"):
        array = np.asarray(leaf)
        return array.astype(tf.keras.backend.floatx()) if array.dtype == np.float64 else array
    return leaf


def _trace(
    step: Callable[..., Any],
    batch: Sequence[Any],
    names: list[str],
    compiled: bool,
    inline: bool,
    *,
    keeps_arrays: bool = False,
) -> Trace:
    leaves = tf.nest.flatten(list(batch))
    if not keeps_arrays:
        leaves = [
            tf.convert_to_tensor(x) if isinstance(x, np.ndarray | np.generic) else x for x in leaves
        ]
    positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor)]
    names = [*names, *map(str, range(len(names), len(batch)))]
    named = [leaf for pair in zip(names, batch, strict=False) for leaf in leaf_names(*pair)]
    trace = Trace(
        arguments=[leaves[i] for i in positions],
        argument_names=[named[i] for i in positions],
        compiled=compiled,
    )

    def traced_step(*placeholders: Any) -> None:
        symbolic = dict(zip(positions, placeholders, strict=True))
        arguments = [symbolic.get(i, leaf) for i, leaf in enumerate(leaves)]
        with tracing.NoteTaker(inline=inline) as taker, taker.within(compiled=compiled):
            trace.notes, trace.error = taker.notes, None
            try:
                result = functions.python_body(step)(
                    *tf.nest.pack_sequence_as(list(batch), arguments)
                )
                trace.returned = [t for t in tf.nest.flatten(result) if tf.is_symbolic_tensor(t)]
            except Exception as error:
                trace.error = error
            trace.offered_losses = _offered_losses(trace.notes)

    # AutoGraph takes half the time of tracing a large model, and most steps do not need it.
    for converts in (False, True):
        with _undisturbed(), functions.autograph(converts) as attempt:
            # Loops are laid out differently for XLA, in a way that only XLA can run.
            for_xla = compiled and not inline
            function = tf.function(traced_step, autograph=False, jit_compile=for_xla or None)
            trace.function = function.get_concrete_function(*trace.arguments)
        for call in trace.notes.layer_calls:
            keras_state.forget_symbolic_losses(call.layer)
        if not trace.error and not attempt.needs_autograph:
            break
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
    was_collecting = gc.isenabled()
    gc.disable()  # A trace makes millions of objects, and frees few.
    try:
        with private_generators(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        if was_collecting:
            gc.enable()
