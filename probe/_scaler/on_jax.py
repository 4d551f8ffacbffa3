"""One step of loss scaling on Keras's JAX backend. It adds no effect to the step."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from probe._core.warn import WarnOnce
from probe._scaler.arrays import Arrays
from probe._scaler.decision import Sizes, Step, decide
from probe._scaler.rule import Memory
from probe._scaler.stall import warn_if_stalled

ARRAYS = Arrays(
    lambda condition, a, b: jnp.where(condition, a, b).astype(jnp.float32),
    jnp.minimum,
    jnp.maximum,
    jnp.floor,
    lambda x: x.view(jnp.uint32).astype(jnp.float32),
    lambda x: x.astype(jnp.uint32).view(jnp.float32),
)


class _Eager:
    """Stands for the trace of a value that has none."""


class Scaler:
    """Its variables are Keras's: as on TensorFlow, and `step`, which holds a `Step`."""

    def __init__(self, scale: Any, memory: Any, counter: Any, growth_steps: int, step: Any) -> None:
        self._state = scale, memory, step, counter
        self._growth_steps = growth_steps
        self._losses = _Losses()
        self.alarm = _StallAlarm(memory)

    def note_loss(self, loss: Any) -> None:
        self._losses.note(loss)

    def apply(self, inner: Any, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        """Reads and assigns variables, so `stateless_apply` calls it in a StatelessScope."""
        # A float8 layer passes its own scales as gradients, which the loss scale never touched.
        is_scaled = [not getattr(v, "overwrite_with_gradient", False) for v in variables]
        pairs = list(zip(grads, is_scaled, strict=True))
        scaled, others = (
            _values_of([g for g, s in pairs if s is wanted]) for wanted in (True, False)
        )
        dtypes = {values.dtype.name for values in (*scaled, *others)}
        peak = _peak(scaled)
        loss, is_first = self._losses.take(_trace_of(peak))
        # With no loss to go by, a step ends once all the variables have had their gradients.
        share = sum(g is not None for g in grads) / len(inner._trainable_variables)
        applies, inverse, *state = _decide(
            *(variable.value for variable in self._state),
            Sizes(_size(loss), peak, _peak(others) if others else None),
            is_first,
            min((float(jnp.finfo(dtype).max) for dtype in dtypes), default=math.inf),
            self._losses.is_narrow or "float16" in dtypes,
            self._growth_steps,
            math.ceil(share * 2**20) / 2**20 if is_first is None else 1.0,
        )
        changing = [*inner._trainable_variables, *inner.variables]

        def updated(values: list[Any]) -> list[Any]:
            unscaled = [_times(g, inverse) if s else g for g, s in pairs]
            with keras.StatelessScope(list(zip(changing, values, strict=True))) as scope:
                inner.apply(unscaled, variables)
            return [scope.get_current_value(variable) for variable in changing]

        values = [variable.value for variable in changing]
        if _trace_of(applies) is not _Eager:
            values = jax.lax.cond(applies, updated, list, values)
        else:  # an eager cond would compile anew at each step
            values = updated(values) if applies else values
            self.alarm.look(state[1])
        for variable, value in zip([*changing, *self._state], [*values, *state], strict=True):
            variable.assign(value)


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8, 9))
def _decide(
    scale: jax.Array,
    memory: jax.Array,
    step: jax.Array,
    counter: jax.Array,
    sizes: Sizes,
    is_first: bool | None,
    limit: float,
    is_narrow: bool,
    growth_steps: int,
    share: float,
) -> tuple[jax.Array, ...]:
    so_far = Step.of(list(step))
    has_ended = so_far.share >= 1 if is_first is None else is_first
    so_far = so_far._replace(scale=jnp.where(has_ended, 0, so_far.scale))
    if sizes.as_applied is not None:  # so far, only of the gradients that are not scaled
        used = jnp.where(so_far.goes_on(scale), so_far.scale, scale)
        sizes = sizes._replace(as_applied=jnp.maximum(sizes.as_applied, sizes.scaled / used))
    applies, remembered, now = decide(
        ARRAYS, scale, Memory(*memory), so_far, sizes, limit=limit, is_narrow=is_narrow, share=share
    )
    count = jnp.where(applies & (counter + 1 < growth_steps), counter + 1, 0)
    state = now.following, jnp.stack(remembered), jnp.stack(now.flat()), count
    return applies, 1 / now.scale, *state


class _Losses:
    """Hands the loss from `scale_loss`, which can change no state, to the same trace's applies."""

    def __init__(self) -> None:
        self.is_narrow = False
        self._waiting: Any = None
        self._applied_in: weakref.ref[Any] | None = None
        self._is_split = False
        """Whether a compiled function scales losses that others apply. Its calls go unseen."""

    def note(self, loss: Any) -> None:
        while hasattr(loss, "primal"):  # it is being differentiated
            loss = loss.primal
        self._is_split |= _trace_of(self._waiting) not in (_Eager, _trace_of(loss))
        self._waiting, self._applied_in = loss, None
        self.is_narrow = getattr(loss, "dtype", None) == "float16"

    def take(self, trace: Any) -> tuple[Any, bool | None]:
        """The loss, and whether this is its first apply.

        One that is out of reach counts as steady and finite, and gives None.
        """
        loss, self._waiting = self._waiting, None
        if loss is not None and _trace_of(loss) is trace:
            self._applied_in = weakref.ref(trace)
            return loss, True
        self._is_split |= _trace_of(loss) is not _Eager
        is_same = self._applied_in is not None and self._applied_in() is trace
        return 1.0, False if is_same and not (trace is _Eager and self._is_split) else None


class _StallAlarm:
    """Looks at the memory whenever a loop hands it back to Keras, as `fit` does after an epoch."""

    def __init__(self, memory: Any) -> None:
        self._warn = WarnOnce()
        self._copy: jax.Array | None = None
        assign = memory.assign

        def assign_and_look(value: Any) -> Any:
            if isinstance(value, jax.Array) and _trace_of(value) is _Eager:
                self.look(value)
            return assign(value)

        memory.assign = assign_and_look

    def look(self, memory: jax.Array) -> None:
        """With no wait: what the device has yet to compute is left for the next look."""
        with self._warn.on_failure("watch for skipped steps"):
            if self._copy is not None and not self._copy.is_ready():
                return
            self.finish()
            self._copy = memory.copy()  # the next step may donate the original
            self._copy.copy_to_host_async()

    def finish(self) -> None:
        if self._copy is not None:
            warn_if_stalled(self._warn, Memory(*np.asarray(self._copy)))


def _trace_of(value: Any) -> Any:
    if not isinstance(value, jax.core.Tracer):
        return _Eager
    # Before JAX 0.4.36 each op has a trace of its own, and they share their `main`.
    return getattr(value._trace, "main", None) or value._trace


def _values_of(gradients: list[Any]) -> list[jax.Array]:
    """A sparse gradient gives the values that it stores."""
    arrays = (g.data if hasattr(g, "todense") else g for g in gradients if g is not None)
    return list(map(jnp.asarray, arrays))


def _peak(arrays: list[jax.Array]) -> jax.Array:
    # NaN is made inf first, since a maximum across devices need not pass it on.
    peaks = [jnp.max(jnp.where(jnp.isnan(a), jnp.inf, jnp.abs(a)), initial=0) for a in arrays]
    return jnp.max(jnp.asarray([peak.astype(jnp.float32) for peak in peaks] or [0.0], jnp.float32))


def _size(loss: Any) -> jax.Array:
    size = jnp.abs(jnp.asarray(loss))
    if size.dtype == jnp.float16:  # its sum can overflow though the gradients would fit
        size = jnp.minimum(size, jnp.finfo(jnp.float16).max)
    return jnp.sum(size, dtype=jnp.float32)


def _times(gradient: Any, factor: jax.Array) -> Any:
    return None if gradient is None else keras.ops.multiply(gradient, factor)
