"""A float16 mean over 65536 values divides by float16(65536) = inf, giving 0 both ways.

Source: https://github.com/tensorflow/tensorflow/issues/115732 (also #56890)
Culprit: layer `global_mean`, op Mean and its gradient. Pass: forward (CPU kernel) and backward.
Symptom: loss constant at 0.16, weights never move, no step skipped.
Fix: take the mean in float32.
"""

import keras
import numpy as np
import tensorflow as tf

from tests.cases.case import Case, mse, scaled, seeded


class GlobalMean(keras.layers.Layer):
    def call(self, x):
        return tf.reduce_mean(x, axis=1)


def build(fixed):
    with seeded() as rng:
        model = keras.Sequential(
            [
                keras.Input((65536, 1)),
                keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="gain"),
                GlobalMean(dtype="float32" if fixed else None, name="global_mean"),
            ]
        )
    level = np.array([[-0.2], [0.2]], "float32")
    x = level[:, None] + 0.05 * rng.normal(size=(2, 65536, 1)).astype("float32")
    batches = [(x, 2 * level)] * 12
    return Case(
        model, mse, scaled(keras.optimizers.SGD(3.0)), batches, fixed, "global_mean", "forward"
    )
