"""Follow each inf and NaN from the op that made it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from probe._explain.replay.kernels import to_numpy
from probe._explain.replay.measures import is_finite
from probe._explain.replay.replayer import Event
from probe._explain.trace.program import Node


@dataclass(frozen=True)
class Taint:
    """`maker` gave the first non-finite value, or `was_given` one. `nan_at` gave the first NaN."""

    maker: Node
    was_given: bool
    nan_at: Node | None
    largest_input: float


class Tracker:
    """An observer. Infinities that come to nothing, such as a mask's, are never asked about."""

    def __init__(self) -> None:
        self._taints: dict[int, tuple[weakref.ref[Any], Taint]] = {}

    def of(self, tensor: Any) -> Taint | None:
        reference, taint = self._taints.get(id(tensor), (None, None))
        return taint if reference and reference() is tensor else None

    def __call__(self, event: Event) -> None:
        taints = [taint for taint in map(self.of, event.inputs) if taint]
        inherited = max(taints, key=lambda taint: taint.nan_at is not None, default=None)
        for result in event.results:
            taint = inherited if result.dtype == tf.variant else None
            if result.dtype.is_floating and not is_finite(array := to_numpy(result)):
                taint = inherited or _first_taint(event)
                if taint.nan_at is None and np.isnan(array).any():
                    taint = Taint(taint.maker, taint.was_given, event.node, taint.largest_input)
            if taint:
                self._taints[id(result)] = (weakref.ref(result), taint)


def _first_taint(event: Event) -> Taint:
    inputs = [to_numpy(tensor) for tensor in event.inputs if tensor.dtype.is_floating]
    largest = max((float(np.abs(array).max(initial=0)) for array in inputs), default=0.0)
    return Taint(event.node, not all(map(is_finite, inputs)), None, largest)
