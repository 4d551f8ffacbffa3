"""The largest gradient, for probe's loss scaler: from the scan that recorded it, if one did."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from probe._core.warn import WarnOnce
from probe._tf import routes
from probe._tf.private import graphs, tracing, witness
from probe._tf.routes import plain

_warn = WarnOnce()


class _Scanned(NamedTuple):
    graph: tf.Graph | None
    tensors: list[tf.Tensor]
    peaks: tf.Tensor


class Peaks:
    def __init__(self) -> None:
        self._offered: dict[int, _Scanned] = {}

    def offer(self, tensors: Iterable[tf.Tensor | None], peaks: tf.Tensor) -> None:
        present = [tensor for tensor in tensors if tensor is not None]
        self._offered[graphs.replica_id()] = _Scanned(graphs.current_graph(), present, peaks)

    def largest(self, tensors: Sequence[tf.Tensor], device: str) -> tf.Tensor:
        """A float64 magnitude, which is inf if any value is inf or NaN."""
        offered = self._offered.pop(graphs.replica_id(), None)
        if offered and graphs.is_within(offered.graph) and are_same(offered.tensors, tensors):
            return _largest(offered.peaks, tensors)
        if not tensors:
            return tf.zeros([], tf.float64)
        if may_be_native():
            with _warn.on_failure("scan the gradients natively, so plain ops will"):
                with tf.name_scope(graphs.NAME_SCOPE):
                    peaks = routes.peaks(tensors, device)
                return _largest(peaks, tensors)
        return tf.reduce_max(plain.peaks(tensors))


def _largest(peaks: tf.Tensor, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    witness.note_equivalent(peaks, plain.peaks, list(tensors))
    return tf.reduce_max(peaks)


def peaks_of(optimizer: Any) -> Peaks | None:
    """None unless it is probe's own loss scaler."""
    return getattr(getattr(optimizer, "_probe_scaler", None), "peaks", None)


def may_be_native() -> bool:
    """A SavedModel must run without probe, and a replay knows only TensorFlow's own ops."""
    return not (graphs.is_saving() or tracing.is_for_replay())


def are_same(these: Iterable[Any], those: Iterable[Any]) -> bool:
    return set(map(id, these)) == set(map(id, those))
