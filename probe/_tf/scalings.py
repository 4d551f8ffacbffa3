"""Knowing the scale that a step's loss was multiplied by."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from probe._core.patching import argument
from probe._core.warn import WarnOnce
from probe._core.weak import weakly
from probe._tf.keeping import Recall, kept, kept_loss
from probe._tf.private import graphs
from probe._tf.private.loss_scales import loss_scale_of

SCALING_METHODS = ("scale_loss", "get_scaled_loss")


class _Scaling(NamedTuple):
    scale: Recall
    loss: Recall
    scaled_loss: Callable[[], Any]


class Scalings:
    """Notes the scale as it is used, because the optimizer may change it before `record`."""

    def __init__(self, warn: WarnOnce, is_ours: Callable[[Any], bool]) -> None:
        self._warn, self._is_ours = warn, is_ours
        self._latest: dict[tuple[int, int], _Scaling] = {}

    def scale_loss(
        self, method: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """An interceptor for SCALING_METHODS."""
        scaled = method(optimizer, *args, **kwargs)
        if self._is_ours(optimizer) and not tf.distribute.in_cross_replica_context():
            with self._warn.on_failure("read the loss scale"):
                loss = argument(args, kwargs, 0, "loss")
                scaling = _Scaling(kept(_scale_now(optimizer)), kept_loss(loss), weakly(scaled))
                self._latest[id(optimizer), graphs.replica_id()] = scaling
        return scaled

    def unscaled(self, loss: Any) -> Recall:
        """The loss that an optimizer scaled to give this one; failing that, this one."""
        found = (each.loss for each in list(self._latest.values()) if each.scaled_loss() is loss)
        return next(found, None) or kept_loss(loss)

    def take_scale(self, optimizer: Any) -> Any:
        scaling = self._latest.pop((id(optimizer), graphs.replica_id()), None)
        scale = scaling.scale() if scaling else None
        return _scale_now(optimizer) if scale is None else scale


def _scale_now(optimizer: Any) -> Any:
    scale = loss_scale_of(optimizer)
    with graphs.untaped():
        return scale.now() if scale else 1.0
