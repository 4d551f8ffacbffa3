"""One step of loss scaling on TensorFlow, the same for every Keras."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from probe._core.patching import unconverted
from probe._core.warn import logger
from probe._scaler.arrays import Arrays
from probe._scaler.decision import Sizes, Step, decide
from probe._scaler.options import GROWTH_STEPS
from probe._scaler.rule import Memory
from probe._scaler.stall_ring import StallAlarm
from probe._scan.tensors import dense_values
from probe._tf import routes
from probe._tf.peaks import Peaks, may_be_native
from probe._tf.private import graphs
from probe._tf.private.loss_scales import NotCheckpointed
from probe._tf.private.names import SCALER
from probe._tf.private.replicas import Branch, cond_together
from probe._tf.routes.device_ring import device_kind

# Not int32, which TensorFlow keeps on the host.
ARRAYS = Arrays(
    tf.where,
    tf.minimum,
    tf.maximum,
    tf.floor,
    lambda x: tf.cast(tf.bitcast(x, tf.uint32), tf.float32),
    lambda x: tf.bitcast(tf.cast(x, tf.uint32), tf.float32),
)
_UNANNOUNCED = Step(scale=-1.0)
"""Until the optimizer is asked to scale a loss, each apply is a step of its own."""


class Scaler:
    """`scale` is float32, and `memory` holds a `Memory`. `counter` counts as Keras's does."""

    def __init__(
        self, scale: tf.Variable, memory: tf.Variable, counter: tf.Variable, growth_steps: int
    ) -> None:
        SCALER.require()
        self.peaks = Peaks()
        self._scale, self._memory, self._counter = scale, memory, counter
        self._growth_steps = growth_steps
        # On the device, since a loss may be scaled and applied in different functions.
        with tf.init_scope():
            self._step = tf.Variable(_UNANNOUNCED.flat(), trainable=False, name="scale_step")
        self.passing_state = NotCheckpointed(self._step)
        self._losses: dict[int, tuple[tf.Graph | None, Any]] = {}
        self._is_loss_narrow = False
        self._alarm = StallAlarm(memory)

    def note_loss(self, loss: Any) -> None:
        self._is_loss_narrow = getattr(loss, "dtype", None) == "float16"
        with graphs.untaped(), tf.name_scope("loss_scale"):
            self._step.assign(tf.zeros(self._step.shape))
        if not tf.distribute.in_cross_replica_context():
            self._losses[graphs.replica_id()] = graphs.current_graph(), loss

    def scale_in_use(self) -> tf.Tensor:
        """What the last loss was multiplied by, though a part of it may have been applied."""
        with graphs.untaped(), tf.name_scope("loss_scale"):
            scale, step = self._scale.read_value(), Step.of(tf.unstack(self._step.read_value()))
            return tf.where(step.goes_on(scale), step.scale, scale)

    @unconverted
    def apply(self, inner: Any, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        """For Keras 3, whose optimizers are handed scaled gradients."""
        from keras import ops

        # A float8 layer passes its own scales as gradients, which the loss scale never touched.
        is_scaled = [not getattr(v, "overwrite_with_gradient", False) for v in variables]
        pairs = list(zip(grads, is_scaled, strict=True))

        def unscaled(inverse: Any) -> list[Any]:
            return [ops.multiply(g, inverse) if s and g is not None else g for g, s in pairs]

        self.step(
            values_of(g for g, scaled in pairs if scaled),
            [] if all(is_scaled) else values_of(unscaled(1 / self.scale_in_use())),
            lambda inverse: inner.apply(unscaled(inverse), variables),
        )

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
        is_narrow = self._is_loss_narrow or tf.float16 in dtypes
        with graphs.untaped(), tf.name_scope("loss_scale"):
            groups = [scaled, as_applied] if as_applied else [scaled]
            sizes = tf.stack([_size(loss), *(self.peaks.largest(g, device) for g in groups)])
            if tf.distribute.get_strategy().num_replicas_in_sync > 1:
                # The sum of the peaks bounds the sum of the gradients, which is what is applied.
                sizes = tf.distribute.get_replica_context().all_reduce("SUM", sizes)
            limit = min((float(dtype.max) for dtype in dtypes), default=math.inf)
            state = self._scale, self._memory, self._step, self._counter
            applies, inverse, scale, memory, step, count = _decider(device)(
                *(v.read_value() for v in state), sizes, limit, is_narrow, self._growth_steps
            )
            self._scale.assign(scale)
            self._memory.assign(memory)
            self._step.assign(step)

        # XLA makes a select of a cond whose branches are not empty and have no side effect. That
        # spares a GPU a wait, but copies the optimizer's state, so a CPU keeps the cond.
        if as_select := graphs.in_xla() and device_kind(device) != "CPU":
            self._alarm.ring_if_stalled(memory)

        def if_applied() -> None:
            apply(inverse)
            self._counter.assign(count)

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
    memory: tf.Tensor,
    step: tf.Tensor,
    counter: tf.Tensor,
    sizes: tf.Tensor,
    limit: float,
    is_narrow: bool,
    growth_steps: int,
) -> tuple[tf.Tensor, ...]:
    def parts(vector: tf.Tensor) -> list[tf.Tensor]:
        return tf.unstack(tf.cast(vector, tf.float32))

    so_far = Step.of(parts(step))
    applies, remembered, now = decide(
        ARRAYS,
        scale,
        Memory(*parts(memory)),
        so_far,
        Sizes(*parts(sizes)),
        limit=limit,
        is_narrow=is_narrow,
    )
    return (
        applies,
        1 / now.scale,
        now.following,
        tf.cast(tf.stack(remembered), memory.dtype),
        tf.where(so_far.scale < 0, step, tf.stack(now.flat())),
        tf.where(counter + 1 < growth_steps, counter + 1, tf.zeros_like(counter)),
    )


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
                memory, step = tf.constant(Memory(), tf.float64), tf.constant(Step().flat())
                state = tf.ones([]), memory, step, tf.zeros([], tf.int64)
                fused(*state, tf.ones(2, tf.float64), float(tf.float32.max), False, GROWTH_STEPS)
            return fused
        except Exception:
            logger.debug("XLA could not compile the scaling rule", exc_info=True)
    return tf.function(_decide, autograph=False)
