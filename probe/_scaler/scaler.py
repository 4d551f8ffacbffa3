"""One step of loss scaling, the same for every Keras."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from probe._core.formats import checked_scale
from probe._core.warn import logger
from probe._scaler import rule
from probe._scaler.stall import StallAlarm
from probe._scan.tensors import dense_values
from probe._tf import routes
from probe._tf.peaks import Peaks, may_be_native
from probe._tf.private import graphs
from probe._tf.private.replicas import Branch, cond_together
from probe._tf.routes.device_ring import device_kind

INITIAL_SCALE = 16.0
"""Only the first step uses it, and is skipped if a gradient is 4,096 or more."""


def check_options(initial_scale: Any, dynamic: Any) -> float:
    if not dynamic:
        raise ValueError(
            "probe.LossScaleOptimizer has no fixed scale; for one, use Keras's own loss scaling"
        )
    scale = (
        INITIAL_SCALE if initial_scale is None else checked_scale(initial_scale, "initial_scale")
    )
    lowest, highest = rule.bounds(is_narrow=False)
    if not lowest <= math.log2(scale) <= highest:
        raise ValueError(f"initial_scale must be from 2**{lowest} to 2**{highest}, not {scale:g}")
    return scale


class Scaler:
    """`scale` is float32, `memory` holds a `rule.Memory`, and `counter` the steps since a skip."""

    def __init__(self, scale: tf.Variable, memory: tf.Variable, counter: tf.Variable) -> None:
        self.peaks = Peaks()
        self._scale, self._memory, self._counter = scale, memory, counter
        self._losses: dict[int, tuple[tf.Graph | None, Any]] = {}
        self._alarm = StallAlarm(memory)

    def note_loss(self, loss: Any) -> None:
        if not tf.distribute.in_cross_replica_context():
            self._losses[graphs.replica_id()] = graphs.current_graph(), loss

    def step(
        self,
        scaled: list[tf.Tensor],
        as_applied: list[tf.Tensor],
        apply: Callable[[tf.Tensor], object],
        skip: Branch = lambda: None,
    ) -> None:
        """Sets the next scale, and either skips or calls `apply` with the inverse of this one.

        The `scaled` gradients give the scale. They are applied once unscaled, unless there are
        gradients `as_applied`: then those are.
        """
        if tf.distribute.in_cross_replica_context():
            raise ValueError("apply gradients inside strategy.run, where each replica has its own")
        self._alarm.listen()
        device, loss = self._scale.device, self._take_loss()
        dtypes = {tensor.dtype for tensor in (*scaled, *as_applied)}
        is_narrow = tf.float16 in {loss.dtype, *dtypes}
        with graphs.untaped(), tf.name_scope("loss_scale"):
            groups = [scaled, as_applied] if as_applied else [scaled]
            sizes = tf.stack([_size(loss), *(self.peaks.largest(g, device) for g in groups)])
            if tf.distribute.get_strategy().num_replicas_in_sync > 1:
                # The sum of the peaks bounds the sum of the gradients, which is what is applied.
                sizes = tf.distribute.get_replica_context().all_reduce("SUM", sizes)
            limit = min((float(dtype.max) for dtype in dtypes), default=math.inf)
            applies, inverse, scale, memory = _decider(device)(
                self._scale.read_value(), self._memory.read_value(), sizes, limit, is_narrow
            )
            self._scale.assign(scale)
            self._memory.assign(memory)

        # XLA makes a select of a cond whose branches are not empty and have no side effect. That
        # spares a GPU a wait, but copies the optimizer's state, so a CPU keeps the cond.
        if as_select := graphs.in_xla() and device_kind(device) != "CPU":
            self._alarm.ring_if_stalled(memory)

        def if_applied() -> None:
            apply(inverse)
            self._counter.assign_add(1)

        def if_skipped() -> None:
            skip()
            self._counter.assign(0)
            if not as_select:
                self._alarm.ring_if_stalled(memory)

        cond_together(applies, if_applied, if_skipped)

    def _take_loss(self) -> tf.Tensor:
        """A loss that another function scaled is out of reach, and counts as steady and finite."""
        graph, loss = self._losses.pop(graphs.replica_id(), (None, None))
        return tf.convert_to_tensor(loss if loss is not None and graphs.is_within(graph) else 1.0)


def values_of(gradients: Iterable[Any]) -> list[tf.Tensor]:
    return [dense_values(g, f"gradient {i}") for i, g in enumerate(gradients) if g is not None]


def _size(loss: tf.Tensor) -> tf.Tensor:
    size = tf.abs(loss)
    if loss.dtype == tf.float16:  # its sum can overflow though the gradients would fit
        size = tf.where(tf.math.is_inf(size), tf.float16.max, size)
    size = tf.cast(size, tf.float64)
    return size if size.shape.rank == 0 else tf.reduce_sum(size)


def _decide(
    scale: tf.Tensor,
    packed: tf.Tensor,
    sizes: tf.Tensor,
    limit: float,
    is_narrow: bool,
) -> tuple[tf.Tensor, ...]:
    memory, wide = rule.Memory(*tf.unstack(packed)), tf.cast(scale, tf.float64)
    loss, peak, *as_applied = tf.unstack(sizes)
    # Under a scale of 1, unscaling can itself overflow.
    largest = as_applied[0] if as_applied else peak / wide
    applies = largest <= limit
    if as_applied:
        peak = tf.where(applies & (peak > 0), peak, largest * wide)
    skips = tf.cast(~applies, tf.float64)
    memory = memory._replace(
        skips=skips * (memory.skips + 1),
        bad_losses=skips * (memory.bad_losses + tf.cast(~(loss < math.inf), tf.float64)),
    )
    following, memory = rule.next_scale(wide, memory, peak, loss, is_narrow)
    return applies, 1 / scale, tf.cast(following, tf.float32), tf.stack(memory)


def _decider(device: str) -> Callable[..., tuple[tf.Tensor, ...]]:
    if graphs.in_xla() or not may_be_native():
        return _decide
    return _compiled(device_kind(device), routes.requested() != "plain")


@functools.cache
def _compiled(kind: str, tries_xla: bool) -> Callable[..., tuple[tf.Tensor, ...]]:
    """XLA makes one launch of the rule's many small ops, where it works."""
    if tries_xla:
        fused = tf.function(_decide, jit_compile=True, autograph=False)
        try:
            with tf.init_scope(), tf.device(kind):
                memory, sizes = tf.constant(rule.Memory(), tf.float64), tf.ones(2, tf.float64)
                fused(tf.ones([]), memory, sizes, float(tf.float32.max), False)
            return fused
        except Exception:
            logger.debug("XLA could not compile the scaling rule", exc_info=True)
    return tf.function(_decide, autograph=False)
