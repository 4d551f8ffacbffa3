"""Make a trace of what a real step did. None of the user's Python runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from probe._keras import keras_parts
from probe._tf.private.call_log import CallLog, batch_leaves
from probe._tf.private.functions import python_tokens
from probe._tf.private.tracing import Notes, Origin
from probe._tf.private.transcript import Transcript, traced_span
from probe._tf.private.variables import handles_of, variable_dtype
from probe._tf.replay.capture import Trace, leaf_names
from probe._tf.replay.kept import Kept


def trace_of_call(log: CallLog, batch: Mapping[str, Any]) -> Trace | None:
    """Of a function, whose arguments are given by name. None if its training went unseen."""
    trace, transcript = _transcribe(
        batch, lambda t, leaves, given: t.of_log(log, log.spans[-1], leaves, given)
    )
    has_replicas = len(log.spans) > 1  # run eagerly, they have threads of their own
    is_partial = transcript.lacks_notes or has_replicas
    if is_partial and not (trace.notes.gradient_calls or trace.notes.applied):
        return None
    trace.kept = Kept(log.exchanges | transcript.exchanges)
    origins = trace.notes.origins.values()
    trace.compiled = bool(origins) and all(origin.compiled for origin in origins)
    return trace


def trace_of_batch(
    log: CallLog, batch: Mapping[str, Any], index: int, count: int, compiled: bool
) -> Trace | None:
    """Of batch `index`, of the `count` that one call of Keras's train function took."""
    if eager := log.spans[:-1]:
        span = eager[min(index, len(eager) - 1)]
        trace, transcript = _transcribe(
            batch, lambda t, leaves, given: t.of_log(log, span, leaves, given)
        )
    elif traced := traced_span(log):
        caller = Origin(compiled=compiled)
        trace, transcript = _transcribe(
            batch, lambda t, leaves, _: t.of_span(traced, leaves, caller)
        )
        trace.compiled = compiled
    else:
        return None
    trace.kept = kept_of(log, index, count)
    trace.kept.exchanges |= transcript.exchanges
    return trace


def kept_of(log: CallLog, index: int = 0, count: int = 1) -> Kept:
    """Each batch of a call is taken to call Python as often as any other."""
    return Kept(
        {
            token: calls[len(calls) * index // count : len(calls) * (index + 1) // count]
            for token, calls in log.exchanges.items()
        }
    )


def with_kept(trace: Trace, kept: Kept) -> Trace:
    """For another trace of the step that `kept` is of."""
    trace.kept = kept.renamed(python_tokens(trace.function.graph))
    return trace


def arguments_for(trace: Trace, batch: Mapping[str, Any]) -> list[Any] | None:
    """Another batch, as the trace takes it. None if it has other shapes."""
    tensors = list(_flattened(batch)[2].values())
    is_alike = [(t.shape, t.dtype) for t in tensors] == [
        (t.shape, t.dtype) for t in trace.arguments
    ]
    return tensors if is_alike else None


def _flattened(batch: Mapping[str, Any]) -> tuple[list[Any], list[str], dict[int, Any]]:
    """Its leaves, their names, and the tensors among them by their place."""
    leaves, names = list[Any](), list[str]()
    for name, item in batch.items():
        for leaf_name, leaf in zip(leaf_names(name, item), tf.nest.flatten(item), strict=True):
            leaves += (parts := batch_leaves(leaf))
            names += [leaf_name] * len(parts)
    tensors = {i: t for i, leaf in enumerate(leaves) if (t := _as_tensor(leaf)) is not None}
    return leaves, names, tensors


def _transcribe(batch: Mapping[str, Any], write: Any) -> tuple[Trace, Transcript]:
    leaves, names, tensors = _flattened(batch)
    trace = Trace(arguments=list(tensors.values()), argument_names=[names[i] for i in tensors])
    made = list[Transcript]()

    def step(*placeholders: Any) -> None:
        symbolic = dict(zip(tensors, placeholders, strict=True))
        arrays = [(leaves[i], p) for i, p in symbolic.items() if not tf.is_tensor(leaves[i])]
        made.append(transcript := Transcript())
        each = [symbolic.get(i) for i in range(len(leaves))]
        trace.returned = write(transcript, each, functools.partial(_converted_from, arrays))
        trace.notes = transcript.notes
        trace.offered_losses = _offered_losses(transcript)

    trace.function = tf.function(step, autograph=False).get_concrete_function(*trace.arguments)
    return trace, made[0]


def _as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OMm":
        return None if leaf.dtype.names else tf.convert_to_tensor(leaf)
    return leaf if isinstance(leaf, tf.Tensor) else None


def _is_real(dtype: Any) -> bool:
    return dtype.is_floating or dtype.is_integer or dtype.is_bool


def _converted_from(arrays: Sequence[tuple[Any, Any]], tensor: Any, is_argument: bool) -> Any:
    """A lone number that equals one of the batch may be any constant."""
    for array, placeholder in arrays if _is_real(tensor.dtype) else ():
        is_alike = array.shape == tuple(tensor.shape) and _is_real(placeholder.dtype)
        if is_alike and (is_argument or array.size > 1):
            found = np.asarray(tensor.numpy())
            if np.asarray(array).astype(found.dtype).tobytes() == found.tobytes():
                return placeholder
    return None


def _offered_losses(transcript: Transcript) -> list[tuple[str, list[Any]]]:
    """A regularizer may be the user's Python, so its variable stands for what it would give."""
    notes: Notes = transcript.notes
    offered = []
    for model in {id(c.layer): c.layer for c in notes.layer_calls if len(c.path) == 1}.values():
        added = [t for c in notes.added_losses if c.path[:1] == (model.name,) for t in c.outputs]
        for variable in keras_parts.regularized_variables(model):
            handle = handles_of(variable)[0]
            captured, dtype = transcript.capture(handle), variable_dtype(handle)
            added.append(tf.raw_ops.ReadVariableOp(resource=captured, dtype=dtype))
        offered.append((model.name, added))
    return offered
