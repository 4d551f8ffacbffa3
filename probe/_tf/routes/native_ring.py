"""A native ring, written by the op or the XLA custom call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from probe._recording import native_ring
from probe._recording.ring import NO_RUN
from probe._recording.sites import Site
from probe._tf.private import graphs
from probe._tf.private.ordering import OrderedVariable
from probe._tf.routes import op, xla
from probe._tf.routes.device_ring import Finish, Resource, Write, device_kind, keep_values


class NativeRing(native_ring.NativeRing):
    def __init__(self, device: str, capacity: int, route_here: Callable[[str], str]) -> None:
        super().__init__(capacity, on_gpu=device_kind(device) == "GPU")
        self.device, self._route_here = device, route_here
        self._sites: weakref.WeakKeyDictionary[Site, Any] = weakref.WeakKeyDictionary()
        # Holds nothing. Each write uses it, and that is what keeps them in order.
        self._turn = OrderedVariable(0.0, tf.float32, device)
        if self.is_on_gpu:
            self._start()

    def _start(self) -> None:
        """Load and allocate now, because within a step that can deadlock against NCCL.

        /GPU:k need not be CUDA's device k, so a call that records nothing shows the ring its GPU.
        """
        route = self._route_here(self.device)
        site = self.connect(Site(0, 0, NO_RUN, False), is_fleeting=route == "op")
        with tf.init_scope(), tf.device(self.device):
            handle, gate = self._turn.handle, [tf.constant(0.0, tf.float64)]
            if route == "op":
                op.record(site.id, handle, gate)
            else:
                self._turn.assign(handle, xla.record(site.id, self._turn.read(handle), [], gate))
            self.wait()

    def wait(self) -> None:
        if self.is_on_gpu:
            self._turn.value()  # a copy to the host waits for the work before it

    def set_run(self, site: Site, run: int) -> None:
        if site in self._sites:
            self._sites[site].set_run(run)

    def writer(self) -> Write:
        turn, handle = self._turn, graphs.captured(self._turn.handle)

        def write(site: Site, tensors: Sequence[tf.Tensor], extras: Sequence[tf.Tensor]) -> Any:
            route, number = self._address(site)
            if route == "xla":
                given = number, turn.read(handle), tensors, extras, self.keeps_order
                return turn.assign(handle, xla.record(*given))
            with turn.after_last_write():
                return turn.note_write(op.record(number, handle, [*tensors, *extras]))

        return write

    def measure(
        self, site: Site, tensors: Sequence[tf.Tensor], extras: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        turn, handle = self._turn, graphs.captured(self._turn.handle)
        route, number = self._address(site)
        if route == "xla":
            peaks = xla.measure(number, turn.read(handle), tensors, extras, self.keeps_order)
            turn.assign(handle, tf.cast(tf.reduce_max(peaks), tf.float32))
            return peaks
        with turn.after_last_write():
            peaks = op.measure(number, handle, tensors, extras)
        turn.note_write(None if tf.executing_eagerly() else peaks.op)
        return peaks

    def keep(self, site: Site, updated: Sequence[Resource], others: Sequence[Resource]) -> Finish:
        is_here = all(variable.handle.device == self.device for variable in [*updated, *others])
        is_float32 = all(variable.dtype == tf.float32 for variable in updated)
        if not (is_here and is_float32 and self._route_here(self.device) == "op"):
            return keep_values(self.writer(), updated)
        turn, handle = self._turn, graphs.captured(self._turn.handle)
        with turn.after_last_write():
            kept = op.keep(self._address(site)[1], handle, _handles(updated))

        def finish(site: Site, others: Sequence[Resource]) -> None:
            if any(variable.handle.device != self.device for variable in others):
                raise RuntimeError(f"the optimizer was built away from {self.device}")
            number, variables = self._address(site)[1], _handles([*updated, *others])
            with turn.after_last_write():
                turn.note_write(op.record_state(number, handle, variables, kept, len(updated)))

        return finish

    def _address(self, site: Site) -> tuple[str, int]:
        """The route from here, and the site's number."""
        route = self._route_here(self.device)
        if route == "plain":
            raise RuntimeError("a run that began outside XLA cannot go on with plain ops")
        is_fleeting = route == "op" and tf.executing_eagerly()
        if site not in self._sites:
            self._sites[site] = self.connect(site, is_fleeting=is_fleeting)
        return route, self._sites[site].id


def _handles(variables: Sequence[Resource]) -> list[tf.Tensor]:
    return [graphs.captured(variable.handle) for variable in variables]
