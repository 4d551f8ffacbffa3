"""What a step needs of a ring."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import tensorflow as tf

from probe._recording.ring import Ring
from probe._recording.sites import Site

Write = Callable[[Site, Sequence[tf.Tensor], Sequence[tf.Tensor]], tf.Operation | None]
"""Records a site's tensors, and gives the op that does. The second list is the loss and its scale
for a site that ends a step. For a tap it may be a float64 scalar: 0 to record nothing."""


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

    def set_run(self, site: Site, run: int) -> None:
        """Let a tap skip the steps that this run leaves out, though it is already traced."""


@functools.cache
def device_kind(device: str) -> str:
    return tf.DeviceSpec.from_string(device).device_type
