"""A ring of TensorFlow variables, for where neither native route works. It does as the op does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from probe._core import formats, record
from probe._core.native import REBUILD
from probe._recording.ring import LOSS_SCALE, NO_RUN, RUN_SLOTS, Rows
from probe._recording.sites import Site
from probe._tf.private import graphs
from probe._tf.private.ordering import OrderedVariable, after
from probe._tf.routes import plain
from probe._tf.routes.device_ring import Finish, Resource, Write, keep_values

_SETTINGS = 1 + formats.LIMIT_WORDS  # `every`, which is 0 while it is closed, and the limits


class PlainRing:
    waits_by_thread = False

    def __init__(self, device: str, capacity: int) -> None:
        self.device, self.capacity = device, capacity
        self._written = OrderedVariable(0, tf.int64, device, is_exclusive=True)
        with tf.init_scope(), tf.device(device):
            shapes = [
                [capacity, record.WIDTH + 1],
                [RUN_SLOTS],
                [_SETTINGS],
            ]  # the tag is last
            made = [graphs.hidden_variable(tf.zeros(shape, tf.int64)) for shape in shapes]
        self._rows, self._steps, self._settings = made
        self._read = self._longest_append = 0
        self._leaves_steps_out = False

    def open(self, limits: tuple[int, ...], every: int) -> None:
        if len(limits) > formats.LIMIT_WORDS:
            raise RuntimeError(
                f"a target with a scale of its own needs probe's kernels. To build them: {REBUILD}"
            )
        self._read = int(self._written.value())
        self._leaves_steps_out = every > 1
        self._configure([every, *limits])

    def close(self) -> None:
        self._configure([0] * _SETTINGS)

    def _configure(self, settings: list[int]) -> None:
        with tf.init_scope(), tf.device(self.device):
            value = tf.constant(settings, tf.int64)
            tf.raw_ops.AssignVariableOp(resource=self._settings, value=value)

    def set_step(self, run: int, step: int) -> None:
        with tf.init_scope(), tf.device(self.device):
            # By adding, since other runs may be counting meanwhile.
            change = _only(run) * (step - _read(self._steps).numpy())
            tf.raw_ops.AssignAddVariableOp(resource=self._steps, value=change)

    def set_run(self, site: Site, run: int) -> None:
        """Traced ops cannot change, so such a tap scans every step."""

    def keep(self, site: Site, updated: Sequence[Resource], others: Sequence[Resource]) -> Finish:
        return keep_values(self.writer(), updated)

    def wait(self) -> None:
        """Each reading waits already."""

    def unread(self) -> int:
        return int(self._written.value()) - self._read

    def take(self) -> Rows:
        end = int(self._written.value())
        start = min(max(self._read, self._oldest_intact()), end)
        with tf.init_scope(), tf.device(self.device):
            places = np.arange(start, end) % self.capacity
            rows = tf.raw_ops.ResourceGather(resource=self._rows, indices=places, dtype=tf.int64)
        # Steps may have lapped these rows while they were being copied.
        intact = min(max(start, self._oldest_intact()), end)
        rows, lost, self._read = rows.numpy()[intact - start :], intact > self._read, end
        return Rows(np.ascontiguousarray(rows[:, :-1]), rows[:, -1], lost)

    def _oldest_intact(self) -> int:
        return int(self._written.value()) + self._longest_append - self.capacity

    def writer(self) -> Write:
        variables = self._written.handle, self._rows, self._steps, self._settings
        written, rows, steps, settings = map(graphs.captured, variables)

        def write(site: Site, tensors: Sequence[tf.Tensor], extras: Sequence[tf.Tensor]) -> Any:
            count = len(tensors)
            if count >= self.capacity:
                raise ValueError(f"{count:,} tensors do not fit a buffer made for far fewer")
            self._longest_append = max(self._longest_append, count + 1)
            start = self._written.read(written)
            with after(None if tf.executing_eagerly() else start):
                every, *limits = tf.unstack(_read(settings), _SETTINGS)
                step = _read(steps)[site.run % RUN_SLOTS]
            is_open = tf.cast(every > 0, tf.int64)
            is_due = every > 0
            if site.run != NO_RUN:
                is_due &= tf.equal((step - int(site.follows_end)) % tf.maximum(every, 1), 0)
            if extras and not site.ends_step:
                is_due &= extras[0] > 0

            end, done = start + tf.cast(is_due, tf.int64) * count, None
            if tensors:
                # A cond makes a GPU wait, so it is used only where it would often spare a scan.
                records = _scan_if(is_due if self._leaves_steps_out else None, tensors, limits)
                done = self._put(rows, start, records, site.first_tag)
            if site.ends_step:
                with after(done):
                    done = self._put(rows, end, _step_row(step, *extras), site.first_tag + count)
                with after(done):
                    change = is_open * _only(site.run)
                    done = tf.raw_ops.AssignAddVariableOp(resource=steps, value=change)
                end += is_open
            with after(done):
                return self._written.assign(written, end)

        return write

    def measure(
        self, site: Site, tensors: Sequence[tf.Tensor], extras: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        self.writer()(site, tensors, extras)
        return plain.peaks(tensors)

    def _put(self, handle: tf.Tensor, start: tf.Tensor, rows: tf.Tensor, first_tag: int) -> Any:
        count, place = rows.shape[0], start % self.capacity
        rows = tf.concat([rows, first_tag + np.arange(count)[:, None]], 1)
        if graphs.in_xla():
            places = (place + np.arange(count)) % self.capacity
            return tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=places, updates=rows)
        # Outside XLA, a GPU would scatter integers by taking the whole ring to the host and back.
        fits, done = tf.minimum(self.capacity - place, count), None
        for begin, part in ((place, rows[:fits]), (0 * place, rows[fits:])):
            bounds = tf.stack([begin, begin + tf.shape(part, tf.int64)[0], 1])
            with after(done):
                done = tf.raw_ops.ResourceStridedSliceAssign(
                    ref=handle, begin=bounds[:1], end=bounds[1:2], strides=bounds[2:], value=part
                )
        return done


def _read(handle: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)


def _scan_if(is_due: Any, tensors: Sequence[tf.Tensor], limits: plain.Limits) -> tf.Tensor:
    if is_due is None:
        return plain.scan(tensors, limits)
    nothing = tf.zeros([len(tensors), record.WIDTH], tf.int64)
    return tf.cond(is_due, lambda: plain.scan(tensors, limits), lambda: nothing)


def _only(run: int) -> np.ndarray:
    return (np.arange(RUN_SLOTS) == run % RUN_SLOTS).astype(np.int64)


def _step_row(step: tf.Tensor, loss: tf.Tensor, loss_scale: tf.Tensor) -> tf.Tensor:
    means = [tf.reduce_mean(tf.cast(tensor, tf.float64)) for tensor in (loss, loss_scale)]
    fields = tf.stack([step, *(tf.bitcast(mean, tf.int64) for mean in means)])
    return tf.concat([fields, np.zeros(record.WIDTH - LOSS_SCALE - 1, np.int64)], 0)[None]
