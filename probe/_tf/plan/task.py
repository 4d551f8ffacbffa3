"""What a plan is judged on: a loss and its gradients, or else the model's outputs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from probe._keras.keras_parts import PACKAGES
from probe._tf.plan.casts import is_float_tensor
from probe._tf.private import layer_kinds
from probe._tf.replay.capture import as_fit_would


@dataclass(frozen=True)
class Task:
    """`compute` is a function of the batch. It gives the loss, or else the outputs."""

    model: Any
    batch: list[Any]
    compute: Callable[..., Any]
    has_loss: bool

    def step(self, scale: Any, *batch: Any) -> Any:
        if not self.has_loss:
            return list(filter(is_float_tensor, tf.nest.flatten(self.compute(*batch))))
        with tf.GradientTape() as tape:
            loss = _checked(self.compute(*batch))
            scaled = tf.cast(loss, tf.float32) * scale
        tape.gradient(scaled, self.model.trainable_variables)
        return loss

    def unscaled_step(self) -> Callable[..., Any]:
        """With the signature of `compute`, so that findings use the user's names for the batch."""
        step: Any = functools.partial(self.step, 1.0)
        step.__signature__ = inspect.signature(self.compute)
        return step


def make_task(model: Any, batch: Sequence[Any], loss: Callable[..., Any] | None) -> Task:
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the batch that calls the model, not {loss!r}")
    if not batch and loss is None:
        raise TypeError("plan needs a batch: plan(model, x, y)")
    if any(isinstance(item, tf.data.Dataset) for item in batch):
        raise TypeError("Pass one batch, not a dataset: plan(model, *next(iter(dataset)))")
    data = tf.nest.map_structure(as_fit_would, list(batch))
    if any(0 in np.shape(leaf)[:1] for leaf in tf.nest.flatten(data) if hasattr(leaf, "__array__")):
        raise ValueError("The batch is empty.")
    if loss is not None:
        return Task(model, data, loss, has_loss=True)
    if _has_compiled_loss(model, has_targets=len(batch) > 1):
        if len(batch) > 3:
            raise TypeError(
                f"A compiled model takes x, y and optionally sample_weight; got {len(batch)} items"
            )

        def compiled_loss(x: Any, y: Any = None, sample_weight: Any = None) -> Any:
            return model.compute_loss(x, y, model(x, training=True), sample_weight)

        return Task(model, data, compiled_loss, has_loss=True)
    return Task(model, data, _outputs(model, len(batch)), has_loss=False)


def _has_compiled_loss(model: Any, has_targets: bool) -> bool:
    if not hasattr(model, "compute_loss") or getattr(model, "optimizer", None) is None:
        return False
    if model.loss:
        return has_targets
    is_overridden = model.compute_loss.__module__.partition(".")[0] not in PACKAGES
    return is_overridden or bool(model.losses)


def _outputs(model: Any, items: int) -> Callable[..., Any]:
    """Items past the model's inputs are targets, which are of no use without a loss."""
    if layer_kinds.is_graph(model):
        if 1 < items == len(layer_kinds.declared_inputs(model)):
            return lambda *batch: model(list(batch))
        return lambda x, *_: model(x)
    parameters = inspect.signature(model.call).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return lambda *batch: model(*batch[: max(len(required), 1)])


@tf.autograph.experimental.do_not_convert
def _checked(loss: Any) -> Any:
    if not (isinstance(loss, tf.Tensor) and loss.dtype.is_floating):
        raise TypeError(f"loss must give a floating-point tensor, not {type(loss).__name__}")
    if loss.shape.is_fully_defined() and loss.shape.num_elements() != 1:
        raise ValueError(f"loss must give a scalar, not shape {loss.shape}; take its mean")
    return loss
