"""What one real call of a step did: its eager ops, the functions it ran, and what Python gave them.

A tensor that the call made, or was given as its batch, appears as its id. Others are held.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from probe._tf.private.tracing import Notes, Origin

Frames = tuple[tuple[str, int, str], ...]
"""Each call's file, line and function, innermost first."""


class Exchange(NamedTuple):
    """What an op that must not be run again was given, and gave."""

    inputs: list[Any]
    outputs: list[Any]


@dataclass(eq=False, slots=True)
class EagerOp:
    type: str
    attrs: tuple[Any, ...]
    """Names and values in turn."""
    inputs: list[Any]
    outputs: list[int]
    origin: Origin
    frames: Frames
    exchange: Exchange | None = None


@dataclass(eq=False, slots=True)
class FunctionCall:
    function: Any
    inputs: list[Any]
    outputs: list[int]
    origin: Origin


class Constant(NamedTuple):
    """What is known of a tensor that the call made from Python's numbers."""

    literal: np.ndarray | None
    origin: Origin


@dataclass(eq=False)
class Span:
    """The part of a log or of a graph that is one step."""

    batch: list[Any]
    """In the order of `batch_leaves`. None for a leaf that is no tensor."""
    events: list[Any]
    returned: list[Any]


@dataclass(eq=False)
class CallLog:
    events: list[EagerOp | FunctionCall] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    spans: list[Span] = field(default_factory=list)
    """The whole call comes last, after each eager `strategy.run` in it."""
    constants: dict[int, Constant] = field(default_factory=dict)
    exchanges: dict[str, list[Exchange]] = field(
        default_factory=lambda: collections.defaultdict(list)
    )
    """Of the Python that its functions called, by the op's token."""
    held: dict[int, int] = field(default_factory=dict)
    """The size in bytes of each array that it holds, by any number that tells them apart."""


def call_again(log: CallLog, batch: Any) -> None:
    """Run the very functions that a tf.function's call ran, so that nothing can be traced anew."""
    tensors = dict(zip(log.spans[-1].batch, batch_leaves(batch), strict=True))
    for call in log.events:
        if isinstance(call, FunctionCall):
            inputs = [tensors[item] if isinstance(item, int) else item for item in call.inputs]
            tensors.update(zip(call.outputs, call.function.call_flat(*inputs) or (), strict=False))


def batch_leaves(batch: Any) -> list[Any]:
    """Sparse and ragged tensors are taken apart. An Optional is Keras's stand-in for None."""
    leaves = (x for x in tf.nest.flatten(batch) if not isinstance(x, tf.experimental.Optional))
    parts = (tf.nest.flatten(x, expand_composites=is_composite(x)) for x in leaves)
    return [part for each in parts for part in each if part is not None]


def is_composite(leaf: Any) -> bool:
    """Whether it is data that is made of several tensors."""
    not_data = (tf.Variable, tf.data.Iterator, tf.data.Dataset, tf.experimental.Optional)
    return isinstance(leaf, tf.__internal__.CompositeTensor) and not isinstance(leaf, not_data)


def bytes_of(leaf: Any) -> int:
    if isinstance(leaf, tf.Tensor):
        if leaf.dtype == tf.string:
            return bytes_of(np.asarray(leaf._numpy(), object))
        is_opaque = leaf.dtype in (tf.resource, tf.variant)
        return 0 if is_opaque else leaf.shape.num_elements() * leaf.dtype.size
    if isinstance(leaf, np.ndarray):
        return leaf.nbytes + (sum(map(bytes_of, leaf.flat)) if leaf.dtype == object else 0)
    return len(leaf) if isinstance(leaf, bytes | str) else 0
