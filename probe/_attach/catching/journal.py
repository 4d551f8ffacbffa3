"""What it takes to go back to any recent call of one step: its batch, and the variables before it.

Copying every variable at every step would cost too much, so most calls keep only their batch. They
are reached by running the step again from the last call that kept everything.
"""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from probe._tf.private import accesses
from probe._tf.private.accesses import Access

MEMORY_BOUND = 4 << 30
_COPY_BYTES_PER_SECOND = 1e9  # with the page faults of a new buffer, on a slow machine
_SHARE_OF_TIME = 0.005
_FREE_BYTES = 1 << 20  # less than the cost of asking for the copy
_LONGEST_RERUN = 200

Values = dict[int, tf.Tensor]
"""By the id of a variable's handle."""


@dataclass(eq=False)
class Entry:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    steps: Callable[[int], range]
    """Which of a run's steps it made, as they were counted."""
    values: Values = field(default_factory=dict)
    """From just before it: all if it `is_snapshot`, and otherwise those changed from outside."""
    is_snapshot: bool = False
    size: int = 0

    def move_to_host(self) -> None:
        """So that a GPU holds little beyond what has yet to be reviewed. Any thread may call it."""

        def move(leaf: Any) -> Any:
            is_on_gpu = isinstance(leaf, tf.Tensor) and "GPU" in leaf.device
            return tf.identity(leaf) if is_on_gpu and leaf.dtype != tf.resource else leaf

        if self.size > _FREE_BYTES:
            with tf.device("/CPU:0"):
                self.args = tf.nest.map_structure(move, self.args)
                self.values.update({key: move(value) for key, value in self.values.copy().items()})


class Journal:
    """Only the thread that runs the step changes it."""

    def __init__(self, ignored_state: Sequence[str] = ()) -> None:
        self.entries: collections.deque[Entry] = collections.deque()
        self.handles: dict[int, tf.Tensor] = {}
        """The variables that the step uses, and that anything has written."""
        self.other_state: set[str] = set()
        """What keeps the step from being run again with the same result, and no other effect."""
        self.size = 0
        self._ignored_state = tuple(ignored_state)
        self._used: set[int] = set()
        self._changed_outside: set[int] = set()
        self._state_bytes = 0
        self._is_running = False
        self._snapshot_at, self._calls_since, self._bytes_since = 0.0, 0, 0

    @property
    def is_too_large(self) -> bool:
        return 2 * self._state_bytes > MEMORY_BOUND  # one snapshot is kept until the next is made

    @contextlib.contextmanager
    def running(self, entries: list[Entry], *, is_eager: bool) -> Iterator[None]:
        """One call of the step. It has several entries if it runs several batches."""
        if is_eager:
            self.other_state.add("Python")
        first = entries[0]
        first.is_snapshot = self._is_snapshot_due()
        keys = self.handles if first.is_snapshot else self._changed_outside
        first.values = accesses.read_all({key: self.handles[key] for key in list(keys)})
        self._changed_outside.clear()
        if first.is_snapshot:
            self._snapshot_at, self._calls_since, self._bytes_since = time.monotonic(), 0, 0
        self._calls_since += len(entries)
        for entry in entries:
            entry.args, entry.kwargs = tf.nest.map_structure(_kept, (entry.args, entry.kwargs))
            entry.size = _bytes_of([entry.args, entry.kwargs, entry.values])
            self.size += entry.size
            self._bytes_since += 0 if entry.is_snapshot else entry.size
        self.entries += entries
        self._is_running = True
        try:
            yield
        except BaseException:
            # It may have run in part, so it cannot be run again.
            self._changed_outside.update(self.handles)
            raise
        finally:
            self._is_running = False

    def _is_snapshot_due(self) -> bool:
        if not self.entries or self.other_state or self._state_bytes <= _FREE_BYTES:
            return True
        if self._calls_since >= _LONGEST_RERUN or self._bytes_since > MEMORY_BOUND // 8:
            return True
        allowance = _SHARE_OF_TIME * (time.monotonic() - self._snapshot_at)
        return allowance >= self._state_bytes / _COPY_BYTES_PER_SECOND

    def note(self, access: Access, *, is_ours: bool) -> None:
        """`is_ours` if the step itself is about to make the access."""
        is_ours &= self._is_running
        if is_ours and access.other_state is None and "Python" not in self.other_state:
            return  # variables are being made, while the step is traced
        if is_ours:
            self._used.update(map(id, access.used))
            ignored = self._ignored_state
            self.other_state.update(
                t for t in access.other_state or () if not t.startswith(ignored)
            )
        for handle in access.written:
            key = id(handle)
            if key in self._used and key not in self.handles:
                self._follow(handle)
            if not is_ours and key in self.handles:
                self._changed_outside.add(key)

    def _follow(self, handle: tf.Tensor) -> None:
        """It has not changed since the journal began, so every snapshot shares its value."""
        if not accesses.is_initialised(handle):
            return
        value = accesses.read(handle)
        self.handles[id(handle)] = handle
        self._state_bytes += _bytes_of(value)
        for entry in self.entries:
            if entry.is_snapshot:
                entry.values[id(handle)] = value
        if self.entries:
            self.entries[0].size += _bytes_of(value)
            self.size += _bytes_of(value)

    def forget_before(self, entry: Entry, margin: int = 0, margin_bytes: int = 0) -> None:
        """Keeps a `margin` of entries before it, as far as they fit, and their snapshot."""
        if entry not in self.entries:
            return
        index = self.entries.index(entry)
        while index and margin and margin_bytes > 0:
            index, margin = index - 1, margin - 1
            margin_bytes -= self.entries[index].size
        for _ in range(self.snapshot_before(index)):
            self.size -= self.entries.popleft().size

    def snapshot_before(self, index: int) -> int:
        return next((i for i in range(index, 0, -1) if self.entries[i].is_snapshot), 0)

    def shrink_to(self, size: int) -> None:
        """Forgets the oldest snapshots, but never the last."""
        while self.size > size:
            later = (e for i, e in enumerate(self.entries) if i and e.is_snapshot)
            if (second := next(later, None)) is None:
                return
            self.forget_before(second)

    def clear(self) -> None:
        self.entries.clear()
        self.size = 0


def _kept(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf  # a loader may use it again


def _bytes_of(structure: Any) -> int:
    def size(leaf: Any) -> int:
        if isinstance(leaf, tf.Tensor) and leaf.dtype not in (tf.resource, tf.variant, tf.string):
            return leaf.shape.num_elements() * leaf.dtype.size
        return leaf.nbytes if isinstance(leaf, np.ndarray) else 0

    return sum(map(size, tf.nest.flatten(structure, expand_composites=True)))
