"""How well each scaler trains each task."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import probe
from bench.loss_scaling.tasks import BATCH, MIDWAY, STEPS, Task

SCALERS: dict[str, Callable[[Any], Any]] = {
    "float32": lambda inner: inner,
    "Keras": keras.optimizers.LossScaleOptimizer,
    "probe": probe.LossScaleOptimizer,
}
_LEAST_RIGHT_PEAK = 2.0**-4  # values a thousand times smaller are still normal in float16
_HELD_OUT = 4096


class Outcome(NamedTuple):
    loss: float
    """Unweighted, on clean data that it was not trained on."""
    skipped: int
    """Of the clean steps."""
    until_right: float
    """Steps before the first that is not skipped, and has large enough gradients."""


def train(task: Task, scaler: str, seed: int) -> Outcome:
    keras.utils.set_random_seed(seed)
    keras.mixed_precision.set_global_policy("float32" if scaler == "float32" else "mixed_float16")
    model, loss_of, sample = task.problem(np.random.default_rng(seed))
    # Adam then makes the same updates at any weight, and soon forgets an earlier one.
    inner = keras.optimizers.Adam(
        keras.optimizers.schedules.CosineDecay(0.01, STEPS),
        beta_2=0.999 if task.weights[0] == task.weights[1] else 0.7,
        beta_1=0.9 if task.weights[0] == task.weights[1] else 0.5,
        epsilon=1e-7 * min(task.weights),
        global_clipnorm=task.clip,
    )
    optimizer, variables = SCALERS[scaler](inner), model.trainable_variables
    optimizer.build(variables)

    @tf.function(autograph=False)
    def step(x: tf.Tensor, y: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            scaled = optimizer.scale_loss(weight * loss_of(x, y))
        grads = tape.gradient(scaled, variables)
        optimizer.apply(grads, variables)
        return tf.concat([tf.reshape(grad, [-1]) for grad in grads], 0)

    peaks = np.zeros(STEPS)
    for index in range(STEPS):
        factors = task.factors if index in task.spoilt else (1, 1)
        x, y = (np.float32(part * by) for part, by in zip(sample(BATCH), factors, strict=True))
        if scaler == "float32" and np.isnan(x).any():
            continue  # nothing else would keep it from the weights
        peaks[index] = np.abs(step(x, y, np.float32(task.weights[index >= MIDWAY]))).max()
    right = np.flatnonzero((np.isfinite(peaks) & (peaks >= _LEAST_RIGHT_PEAK))[task.settles_from :])
    return Outcome(
        float(loss_of(*(tf.constant(part, tf.float32) for part in sample(_HELD_OUT)))),
        np.count_nonzero(~np.isfinite(np.delete(peaks, task.spoilt))),
        right[0] if len(right) else np.inf,
    )
