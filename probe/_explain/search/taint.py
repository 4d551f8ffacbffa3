"""Follow each inf and NaN from the op that made it."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from probe._explain.replay.replayer import Event
from probe._explain.trace.program import Value
from probe._tf.replay.kernels import is_finite, to_numpy


class Taint(NamedTuple):
    """`made` gave the first non-finite value, and `nan` the first NaN.

    `given` is an input of `made` that was non-finite before the step.
    """

    made: Event
    given: Value | None
    nan: Event | None = None


class Tracker:
    """An observer. Infinities that come to nothing, such as a mask's, are never asked about."""

    def __init__(self) -> None:
        self._taints: dict[int, tuple[weakref.ref[Any], Taint]] = {}

    def of(self, tensor: Any) -> Taint | None:
        reference, taint = self._taints.get(id(tensor), (None, None))
        return taint if reference and reference() is tensor else None

    def __call__(self, event: Event) -> None:
        taints = [taint for taint in map(self.of, event.inputs) if taint]
        inherited = max(taints, key=lambda taint: taint.nan is not None, default=None)
        for result in event.results:
            taint = inherited if result.dtype is tf.variant else None
            if result.dtype.is_floating and not is_finite(array := to_numpy(result)):
                taint = inherited or Taint(event, _spoiled_input(event))
                if taint.nan is None and np.isnan(array).any():
                    taint = taint._replace(nan=event)
            if taint:
                self._taints[id(result)] = (weakref.ref(result), taint)


def _spoiled_input(event: Event) -> Value | None:
    pairs = zip(event.node.inputs, event.inputs, strict=True)
    return next((v for v, x in pairs if x.dtype.is_floating and not is_finite(to_numpy(x))), None)
