"""What a step needs of a ring."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from probe._recording.ring import Ring
from probe._recording.sites import Site

Write = Callable[[Site, Sequence[tf.Tensor], Sequence[tf.Tensor]], tf.Operation | None]
"""Records a site's tensors, and gives the op that does. The second list is the loss and its scale
for a site that ends a step. For a tap it may be a float64 scalar: 0 to record nothing."""


class Resource(NamedTuple):
    """A variable on one device."""

    handle: tf.Tensor
    dtype: tf.DType

    def read(self) -> tf.Tensor:
        with tf.device(self.handle.device):
            return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)


Finish = Callable[[Site, Sequence[Resource]], object]
"""Records the changes of the variables that were kept, their values, and those of some others."""


class DeviceRing(Ring, Protocol):
    device: str

    def writer(self) -> Write:
        """For use here, or in the gradient of what is here.

        The gradient of a cond or a loop can reach only the variables that it captured.
        """

    def measure(
        self, site: Site, tensors: Sequence[tf.Tensor], extras: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        """Writes here, and gives what `routes.peaks` would. A native ring scans once for both."""

    def keep(self, site: Site, updated: Sequence[Resource], others: Sequence[Resource]) -> Finish:
        """Call it before an update, with the `others` known so far. Its site has no tensors."""

    def set_run(self, site: Site, run: int) -> None:
        """Let a tap skip the steps that this run leaves out, though it is already traced."""


def keep_values(write: Write, updated: Sequence[Resource]) -> Finish:
    """With ordinary ops. XLA fuses them into the update; elsewhere each is a launch."""
    before = [variable.read() for variable in updated]

    def finish(site: Site, others: Sequence[Resource]) -> None:
        after = [variable.read() for variable in [*updated, *others]]
        write(site, [*map(tf.subtract, after, before), *after], [])

    return finish


@functools.cache
def device_kind(device: str) -> str:
    return tf.DeviceSpec.from_string(device).device_type
