"""The ops that write a step to the rings, and the drain that takes it to its run."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from probe._capture import ring
from probe._capture.assembly import Assembler
from probe._capture.channel import Channel
from probe._capture.pacer import Launch, Pacer
from probe._core import formats, record
from probe._core.warn import WarnOnce
from probe._recording.options import Options
from probe._storage import chunks
from probe._storage.writer import SeriesKey
from probe._tf import routes
from probe._tf.private import graphs

TapWriter = Callable[[Hashable, tf.Tensor, tf.Tensor | None], Any]
"""Takes a name, a tensor and whether to record it. Gives the op that does."""


@dataclass
class _Replica:
    ring: ring.Ring
    assembler: Assembler = field(default_factory=Assembler)
    step_counters: dict[int, tf.Tensor] = field(default_factory=dict)  # by channel


class Recorder:
    """A ring for each replica, shared by one or more runs.

    What was tapped goes to the run whose step ends next.
    """

    def __init__(self, options: Options, before_launch: Callable[[], None]) -> None:
        self.channels: list[Channel] = []
        self.warn = WarnOnce()
        self.expected_rows = 0
        """A hint of a step's size, for the rings not yet made."""
        self._options = options
        self._before_launch = before_launch
        self._limits = formats.limits(options.target)
        self._series: list[SeriesKey] = []
        self._series_numbers: dict[SeriesKey, int] = {}
        self._replicas: dict[int, _Replica] = {}
        self._launches: weakref.WeakKeyDictionary[tf.Graph, Launch] = weakref.WeakKeyDictionary()
        self.pacer = Pacer(self._drain)

    def new_channel(self, label: str = "") -> int:
        self.channels.append(Channel(self._options, label, self._series, self.warn))
        return len(self.channels) - 1

    def expect(self, rows: int) -> None:
        """Say that the code being run or traced is about to write this many rows."""
        graph = graphs.function_graph()
        if graph is None:
            self._announce(Launch(rows))
            return
        if graph not in self._launches:
            launch = self._launches[graph] = Launch()
            graphs.before_each_call(graph, lambda: self._announce(launch))
        self._launches[graph].rows += rows

    def _announce(self, launch: Launch) -> None:
        if self._replicas:
            self._before_launch()
            self.pacer.announce(launch)

    def tap_writer(self, channel: int | None, device: str | None) -> TapWriter:
        """Adds single tensors to the step under way, here or in the gradient of what is here.

        The gradient of a cond or a loop can reach only the variables that it captured.
        """
        replica = self._replica(device, 1)
        handles = ring.Handles(*map(graphs.captured, replica.ring.handles))
        counter = None
        if channel is not None and self._options.every > 1:
            counter = graphs.captured(self._step_counter(replica, channel))

        def add(name: Hashable, tensor: tf.Tensor, enabled: tf.Tensor | None) -> Any:
            with _scope(replica):
                if counter is not None:
                    due = self._due(ring.read_int64(counter))
                    enabled = due if enabled is None else enabled * due
                records = self._scan([tensor], enabled, replica)
                return replica.ring.append(handles, records, [self._number(name, tensor)], enabled)

        return add

    def end_step(
        self,
        channel: int,
        gradients: Mapping[str, tf.Tensor | None],
        loss: Any,
        loss_scale: Any,
        optimizer_skips: bool,
        device: str | None,
    ) -> None:
        numbers = {name: self._number(name, tensor) for name, tensor in gradients.items()}
        present = {numbers[name]: t for name, t in gradients.items() if t is not None}
        self.channels[channel].without_gradient |= set(numbers.values()) - present.keys()
        fixed = np.zeros(record.WIDTH, np.int64)
        flags = optimizer_skips * chunks.OPTIMIZER_SKIPS | (loss is not None) * chunks.HAS_LOSS
        fixed[[ring.FLAGS, ring.GRADIENTS]] = flags, len(present)

        replica = self._replica(device, len(present) + 1)
        with _scope(replica):
            counter = self._step_counter(replica, channel)
            step = ring.read_int64(counter)
            enabled = self._due(step)
            records = self._scan(list(present.values()), enabled, replica) if present else None
            measured = tf.stack([step, _float_bits(loss), _float_bits(loss_scale)])
            row = tf.reshape(tf.concat([measured, fixed[ring.FLAGS :]], 0), [1, -1])
            done = replica.ring.append(
                replica.ring.handles, records, list(present), enabled, (row, ~channel)
            )
            with ring.after(done):
                ring.add_int64(counter, 1)

    def _due(self, step: tf.Tensor) -> tf.Tensor | None:
        every = self._options.every
        return None if every == 1 else tf.cast(tf.equal(step % every, 0), tf.int64)

    def _scan(
        self, tensors: list[tf.Tensor], enabled: tf.Tensor | None, replica: _Replica
    ) -> tf.Tensor:
        flag = tf.constant(1, tf.int64) if enabled is None else enabled
        return routes.scan(tensors, self._limits, flag, replica.ring.device)

    def _number(self, name: Hashable, tensor: tf.Tensor | None) -> int:
        key = (name, None if tensor is None else tensor.dtype.name)
        if key not in self._series_numbers:
            self._series_numbers[key] = len(self._series)
            self._series.append(key)
        return self._series_numbers[key]

    def _replica(self, device: str | None, rows: int) -> _Replica:
        if graphs.is_tf1():
            raise RuntimeError("TensorFlow 1 sessions are not supported")
        number = graphs.replica_id()
        if number not in self._replicas:
            capacity = ring.capacity_for(max(rows, self.expected_rows))
            if tf.distribute.has_strategy() or not device:
                device = graphs.ambient_device()
            self._replicas[number] = _Replica(ring.Ring(capacity, device))
            self.pacer.capacity = min(r.ring.capacity for r in self._replicas.values())
        return self._replicas[number]

    def _step_counter(self, replica: _Replica, channel: int) -> tf.Tensor:
        if channel not in replica.step_counters:
            with self.pacer.lock:
                next_step = self.channels[channel].open_replica(graphs.replica_id())
            replica.step_counters[channel] = replica.ring.new_counter(next_step)
        return replica.step_counters[channel]

    def _drain(self) -> int:
        drained = 0
        with self.warn.on_failure("collect records"):
            for number, replica in list(self._replicas.items()):
                for part in replica.ring.drain():
                    drained += replica.ring.capacity if part.lost_before else len(part.rows)
                    if steps := replica.assembler.feed(part):
                        for channel in set(steps.channels.tolist()):
                            self.channels[channel].add(number, steps, steps.channels == channel)
            for run in self.channels:
                if any(writer.is_due() for writer in run.writers.values()):
                    run.flush()
        return drained

    def finish(self) -> None:
        """Write what has been drained, and let the rings go."""
        with self.pacer.lock, self.warn.on_failure("write the last records"):
            for channel in self.channels:
                if not channel.writers:
                    channel.open_replica(0)
                channel.flush()
        self._replicas.clear()


@contextlib.contextmanager
def _scope(replica: _Replica) -> Iterator[None]:
    with tf.name_scope(graphs.NAME_SCOPE), tf.device(replica.ring.device), graphs.untaped():
        yield


def _float_bits(value: Any) -> tf.Tensor:
    """A number, or a tensor's mean, as the bits of a float64. None gives NaN."""
    value = np.nan if value is None else value
    if isinstance(value, int | float):
        return tf.constant(np.float64(value).view(np.int64))
    tensor = tf.cast(value, tf.float64)
    return tf.bitcast(tensor if tensor.shape.rank == 0 else tf.reduce_mean(tensor), tf.int64)
