"""What Keras keeps on its models and tensors, on TensorFlow."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from probe._tf.private import names


@contextlib.contextmanager
def one_step_a_call(model: Any) -> Iterator[None]:
    """Keras 3 stops where its batches end. Keras 2 would begin another step, and fail in it."""
    count = getattr(model, "_steps_per_execution", None)
    if not isinstance(count, tf.Variable):
        yield
        return
    usual = count.read_value()
    try:
        count.assign(1)
        yield
    finally:
        count.assign(usual)


def carry_over(source: tf.Tensor, copy: tf.Tensor) -> None:
    """Give `copy` what Keras's masking and losses would have read from `source`."""
    if (
        not tf.executing_eagerly()
        and source.op.type in ("Softmax", "Sigmoid")
        and names.LOGITS.works()
    ):
        copy._keras_logits = source.op.inputs[0]
    for attribute, value in list(vars(source).items()):
        if attribute.startswith("_keras"):
            setattr(copy, attribute, value)


def forget_symbolic_losses(layer: Any) -> None:
    """Drop what `add_loss` kept during the trace, which would break `layer.losses` afterwards."""
    if hasattr(layer, "_loss_ids"):
        layer._losses[:] = [loss for loss in layer._losses if not tf.is_symbolic_tensor(loss)]
    elif hasattr(layer, "_thread_local"):
        layer._thread_local.eager_losses = []
