"""What it takes to go back to any recent call of one step: its batch, and the variables before it.

Copying every variable at every step would cost too much, so most calls keep only their batch. They
are reached by running the step again from the last call that kept everything.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from probe._attach.catching import store
from probe._attach.catching.store import OnDisk, Store, Values, size_of
from probe._tf.batch_data import kept_copy, map_leaves
from probe._tf.private import accesses
from probe._tf.private.accesses import Access
from probe._tf.private.call_log import CallLog, bytes_of

_COPY_BYTES_PER_SECOND = 1e9  # with the page faults of a new buffer, on a slow machine
_SHARE_OF_TIME = 0.005
_FREE_BYTES = 1 << 20  # less than the cost of asking for the copy
_LONGEST_RERUN = 200
_MOST_ON_DISK = 4
_BYTES_AN_EVENT = 1000


@dataclass(eq=False)
class Entry:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    steps: Callable[[int], range]
    """Which of a run's steps it made, as they were counted."""
    log: CallLog = field(default_factory=CallLog)
    place: tuple[int, int] = (0, 1)
    """Which of its call's batches it is, and of how many."""
    values: Values = field(default_factory=dict)
    """From just before it: all if it `is_snapshot`, and otherwise those changed from outside."""
    is_snapshot: bool = False
    size: int = 0
    on_disk: int = 0
    """How much of its `size`."""

    @property
    def batch(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def move_to_host(self) -> None:
        """So that a GPU holds little beyond what has yet to be reviewed. Any thread may call it."""

        def move(leaf: Any) -> Any:
            is_on_gpu = isinstance(leaf, tf.Tensor) and "GPU" in leaf.device
            return tf.identity(leaf) if is_on_gpu and leaf.dtype != tf.resource else leaf

        if self.size > _FREE_BYTES:
            with tf.device("/CPU:0"):
                self.args = map_leaves(move, self.args)
                self.values.update({key: move(value) for key, value in self.values.copy().items()})


class Journal:
    """Only the thread that runs the step changes it."""

    def __init__(self, store: Store, ignored_state: Sequence[str] = ()) -> None:
        self.entries: collections.deque[Entry] = collections.deque()
        self.handles: dict[int, tf.Tensor] = {}
        """The variables that the step uses, and that anything has written."""
        self.other_state: set[str] = set()
        """What keeps the step from being run again with the same result, and no other effect."""
        self.memory, self.state_bytes = 0, 0
        self.store = store
        store.journals.add(self)
        self._held: Collection[int] = ()
        self._ignored_state = tuple(ignored_state)
        self._used: set[int] = set()
        self._changed_outside: set[int] = set()
        self._is_running, self._thread = False, threading.get_ident()
        self._snapshot_at, self._calls_since, self._bytes_since = 0.0, 0, 0

    @property
    def is_large(self) -> bool:
        return 2 * self.state_bytes > store.MEMORY_BOUND  # a snapshot is kept until the next is

    def read(self, keys: Collection[int] | None = None) -> Values:
        """The variables as they are now, in a form that may be kept."""
        handles = self.handles if keys is None else {key: self.handles[key] for key in list(keys)}
        values: Values = {**accesses.read_all(handles)}
        return self.store.to_disk(values) if self.is_large and values else values

    @contextlib.contextmanager
    def running(self, entries: list[Entry], *, is_eager: bool) -> Iterator[None]:
        """One call of the step. It has several entries if it runs several batches."""
        if is_eager:
            self.other_state.add("Python")
        first = entries[0]
        first.is_snapshot = self._is_snapshot_due()
        first.values = self.read(None if first.is_snapshot else self._changed_outside)
        self._changed_outside.clear()
        if first.is_snapshot:
            self._snapshot_at, self._calls_since, self._bytes_since = time.monotonic(), 0, 0
        self._calls_since += len(entries)
        for entry in entries:
            (entry.args, entry.kwargs), size = kept_copy((entry.args, entry.kwargs))
            self._count(entry, size, entry.values)
            self._bytes_since += 0 if entry.is_snapshot else entry.size
        self.entries += entries
        self._is_running, self._thread = True, threading.get_ident()
        try:
            yield
        except BaseException:
            # It may have run in part, so it cannot be run again.
            self._changed_outside.update(self.handles)
            raise
        finally:
            self._is_running = False
            self._count_log(first)

    def _count(self, entry: Entry, size: int, values: Values) -> None:
        on_disk = sum(value.size for value in values.values() if isinstance(value, OnDisk))
        size += sum(map(size_of, values.values()))
        entry.size, entry.on_disk = entry.size + size, entry.on_disk + on_disk
        self.memory += size - on_disk

    def _count_log(self, entry: Entry) -> None:
        """What the call before held too, such as a constant of the model's, costs nothing more."""
        held, before = entry.log.held, self._held
        size = sum(size for key, size in held.items() if key not in before)
        self._count(entry, size + _BYTES_AN_EVENT * len(entry.log.events), {})
        self._held = held.keys()

    def _is_snapshot_due(self) -> bool:
        if not self.entries or self.other_state or self.state_bytes <= _FREE_BYTES:
            return True
        if self._calls_since >= _LONGEST_RERUN or self._bytes_since > store.MEMORY_BOUND // 8:
            return True
        allowance = _SHARE_OF_TIME * (time.monotonic() - self._snapshot_at)
        return allowance >= self.state_bytes / _COPY_BYTES_PER_SECOND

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
        key = id(handle)
        self.handles[key] = handle
        self.state_bytes += bytes_of(value := accesses.read(handle))
        values: Values = {key: value}
        for entry in self.entries:
            if entry.is_snapshot:
                entry.values |= values
        if self.entries:
            self._count(self.entries[0], 0, values)

    def forget_before(self, entry: Entry, margin: int = 0, margin_bytes: int = 0) -> None:
        """Keeps a `margin` of entries before it, as far as they fit, and their snapshot."""
        if entry not in self.entries:
            return
        index = self.entries.index(entry)
        while index and margin and margin_bytes > 0:
            index, margin = index - 1, margin - 1
            margin_bytes -= self.entries[index].size
        for _ in range(self.snapshot_before(index)):
            gone = self.entries.popleft()
            self.memory -= gone.size - gone.on_disk

    def snapshot_before(self, index: int) -> int:
        return next((i for i in range(index, 0, -1) if self.entries[i].is_snapshot), 0)

    def forget_oldest(self) -> bool:
        """The oldest snapshot, unless it is the last."""
        later = (entry for i, entry in enumerate(self.entries) if i and entry.is_snapshot)
        if second := next(later, None):
            self.forget_before(second)
        return second is not None

    def spill(self) -> None:
        for entry in self.entries:
            before = sum(bytes_of(value) for value in entry.values.values())
            if before > _FREE_BYTES or (before and self.is_large):
                entry.values = self.store.to_disk(entry.values)
                freed = before - sum(bytes_of(value) for value in entry.values.values())
                freed = min(freed, entry.size - entry.on_disk)
                entry.on_disk, self.memory = entry.on_disk + freed, self.memory - freed

    def shrink(self) -> None:
        """Until all journals together fit in memory. The largest gives way first."""
        if self.is_large:
            self.spill()
            while sum(e.is_snapshot for e in self.entries) > _MOST_ON_DISK and self.forget_oldest():
                pass
        if self.store.room() < 0:
            # Another thread's journal is left alone: it comes here after its own next call.
            thread = threading.get_ident()
            own = [j for j in self.store.journals if j._thread == thread and not j._is_running]
            for journal in sorted(own, key=lambda journal: -journal.memory):
                while self.store.room() < 0 and journal.forget_oldest():
                    pass
            for journal in sorted(own, key=lambda journal: -journal.memory):
                if self.store.room() < 0:
                    journal.spill()
            for journal in own:
                if self.store.room() < 0 and journal is not self:
                    journal.clear()

    def clear(self) -> None:
        self.entries.clear()
        self.memory = 0
