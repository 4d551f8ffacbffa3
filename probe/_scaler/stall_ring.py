"""Learning of a stall on TensorFlow.

Only the device knows of a skip, and asking it would make each step wait. So a stalled step writes
to a ring, which the host can look at for nothing.
"""

from __future__ import annotations

import functools
import itertools
import weakref

import tensorflow as tf

from probe._core import formats
from probe._core.warn import WarnOnce
from probe._recording.ring import NO_RUN
from probe._recording.sites import Site
from probe._scaler.rule import Memory
from probe._scaler.stall import STALL_STEPS, warn_if_stalled
from probe._tf import routes
from probe._tf.peaks import may_be_native
from probe._tf.private import graphs, saving
from probe._tf.routes.native_ring import NativeRing

_CALLS_BETWEEN_READS = 16  # with no native route, the host has to ask
_ADVICE = "probe.explain(step, *batch) names the op and the source line."

_tags = itertools.count()
_rung: set[int] = set()


class StallAlarm:
    def __init__(self, memory: tf.Variable) -> None:
        self._memory, self._warn = memory, WarnOnce()
        self._site = Site(next(_tags), 1, NO_RUN, False)
        self._ring: NativeRing | None = None
        self._calls, self._asks = itertools.count(1), False
        self._heard: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    def listen(self) -> None:
        """Look for a stall now, or before each call of the function that is being traced."""
        if graphs.replica_id() or not may_be_native():
            return
        if tf.executing_eagerly():
            self._look()
        elif (graph := graphs.function_graph()) is not None and graph not in self._heard:
            self._heard.add(graph)
            graphs.before_each_call(graph, self._look, saving.keep_out)

    def ring_if_stalled(self, packed: tf.Tensor) -> None:
        if graphs.replica_id() or not may_be_native():
            return
        with self._warn.on_failure("watch for skipped steps"), graphs.untaped():
            if routes.route_here(self._memory.device) == "plain":
                self._asks = True
                return
            self._ring = _ring_on(self._memory.device)
            skips = Memory(*tf.unstack(packed)).skips
            with tf.name_scope(graphs.NAME_SCOPE):
                is_stalled = tf.cast(skips >= STALL_STEPS, tf.float64)
                self._ring.writer()(self._site, [skips], [is_stalled])

    def _look(self) -> None:
        if self._ring and self._ring.unread():
            _rung.update(self._ring.take().tags.tolist())
        is_due = self._asks and next(self._calls) % _CALLS_BETWEEN_READS == 0
        if is_due or self._site.first_tag in _rung:
            _rung.discard(self._site.first_tag)
            warn_if_stalled(self._warn, Memory(*self._memory.numpy()), _ADVICE)


@functools.cache
def _ring_on(device: str) -> NativeRing:
    ring = NativeRing(device, 1024, routes.route_here)
    ring.open(formats.limits("float16"), 1, is_drained=False)
    return ring
