"""The log on the device, where records wait to be drained.

Each row has a tag. A tag of 0 or more names the series of the record in that row. A negative tag
marks the end of a step, and names its channel; that row holds the step's fields instead.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from probe._core import record
from probe._tf.private import graphs

STEP, LOSS, LOSS_SCALE, FLAGS, GRADIENTS = range(5)

_SMALLEST, _LARGEST, _STEPS_HELD = 1 << 14, 1 << 16, 256
_SLICE_ROWS = 2048  # stays in the cache between being gathered and being packed


def capacity_for(rows_per_step: int) -> int:
    return max(_SMALLEST, min(_STEPS_HELD * rows_per_step, _LARGEST), 4 * rows_per_step)


def read_int64(handle: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)


def add_int64(handle: tf.Tensor, amount: tf.Tensor | int) -> tf.Operation | None:
    value = tf.convert_to_tensor(amount, tf.int64)
    return tf.raw_ops.AssignAddVariableOp(resource=handle, value=value)


def after(*operations: tf.Operation | tf.Tensor | None) -> tf.control_dependencies:
    return tf.control_dependencies([op for op in operations if op is not None])


class Handles(NamedTuple):
    rows: tf.Tensor
    tags: (
        tf.Tensor
    )  # apart from the rows, since joining them costs more than scanning small tensors
    written: tf.Tensor


class Slice(NamedTuple):
    rows: np.ndarray
    tags: np.ndarray
    lost_before: bool


class Ring:
    """One replica's log. Steps write it without waiting, so a late reader loses the oldest rows."""

    def __init__(self, capacity: int, device: str | None) -> None:
        self.capacity = capacity
        with tf.init_scope(), tf.device(device) if device else contextlib.nullcontext():
            shapes: list[list[int]] = [[capacity, record.WIDTH], [capacity], []]
            self.handles = Handles(*(graphs.hidden_variable(tf.zeros(s, tf.int64)) for s in shapes))
        self.device: str = self.handles.rows.device
        self._read = 0
        self._longest_append = 0
        # TensorFlow does not order stateful ops in every graph that it builds for a gradient.
        self._last_append: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()

    def new_counter(self, start: int) -> tf.Tensor:
        with tf.init_scope(), tf.device(self.device):
            return graphs.hidden_variable(tf.constant(start, tf.int64))

    def append(
        self,
        handles: Handles,
        records: tf.Tensor | None,
        series: Sequence[int],
        enabled: tf.Tensor | None,
        step_end: tuple[tf.Tensor, int] | None = None,
    ) -> tf.Operation | None:
        """Add `records` unless `enabled` is 0, and then the row and tag `step_end`.

        `handles` are this ring's, or a graph's captures of them.
        """
        count = len(series)
        if count >= self.capacity:
            raise ValueError(f"{count:,} tensors do not fit a buffer made for far fewer")
        self._longest_append = max(self._longest_append, count + 1)
        graph = graphs.current_graph()
        with after(None if graph is None else self._latest_writer(graph)):
            start = read_int64(handles.written)
        added = tf.constant(count, tf.int64) if enabled is None else enabled * count
        writes = []
        if records is not None:
            writes = self._write(handles, start + np.arange(count), records, series)
        if step_end is not None:
            row, tag = step_end
            with after(*writes):
                writes = self._write(handles, tf.reshape(start + added, [1]), row, [tag])
            added += 1
        with after(*writes):
            done = add_int64(handles.written, added)
        if graph is not None and done is not None:
            self._last_append[graph] = done.name
        return done

    def _latest_writer(self, graph: tf.Graph) -> tf.Operation | None:
        name = self._last_append.get(graph)
        last = graph.get_operation_by_name(name) if name else None
        if any(other is not graph for other in self._last_append):
            return graphs.chain_calls(graph, last, self.handles.written)
        return last

    def _write(
        self, handles: Handles, positions: tf.Tensor, rows: tf.Tensor, tags: Sequence[int]
    ) -> list[tf.Operation | None]:
        indices = positions % self.capacity
        updates = (handles.rows, rows), (handles.tags, tf.constant(np.array(tags, np.int64)))
        return [
            tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=indices, updates=update)
            for handle, update in updates
        ]

    def drain(self) -> Iterator[Slice]:
        """The unread rows, cut at the ends of steps where possible."""
        end = self._count_written()
        while self._read < end:
            start = max(self._read, min(self._oldest_intact(end), end - 1))
            tags = self._gather(self.handles.tags, start, min(start + _SLICE_ROWS, end))
            step_ends = np.flatnonzero(tags < 0)
            stop = start + (int(step_ends[-1]) + 1 if len(step_ends) else len(tags))
            rows = self._gather(self.handles.rows, start, stop)
            # Steps may have lapped these rows while they were being copied.
            intact = max(start, min(self._oldest_intact(self._count_written()), stop))
            lost, self._read = intact > self._read, stop
            yield Slice(rows[intact - start :], tags[intact - start : stop - start], lost)

    def _oldest_intact(self, written: int) -> int:
        return written + self._longest_append - self.capacity

    def _count_written(self) -> int:
        with tf.init_scope(), tf.device(self.device):
            return int(read_int64(self.handles.written))

    def _gather(self, handle: tf.Tensor, start: int, stop: int) -> np.ndarray:
        with tf.init_scope(), tf.device(self.device):
            indices = np.arange(start, stop) % self.capacity
            found = tf.raw_ops.ResourceGather(resource=handle, indices=indices, dtype=tf.int64)
            return np.asarray(memoryview(found))
