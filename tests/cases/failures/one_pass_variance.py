"""The variance is taken as mean(x^2) - mean(x)^2, which cancels to below zero on rows with a large
mean.

Source: https://github.com/patrick-kidger/equinox/pull/314 (such rows:
  https://github.com/ml-explore/mlx/issues/2238)
Culprit: layer `norm`, op Sub; Rsqrt then gives the NaN. Pass: forward. All in float32.
Symptom: NaN weights after step 0. On this CPU the ReLU turns NaN into 0, so the loss stays finite,
  and stalls.
Fix: subtract the mean first, and then square. Clamping at 0 stops the NaN, but leaves the variance
  wrong.
"""

import keras
import tensorflow as tf

from tests.cases.case import STEPS, Case, mse, seeded


class Norm(keras.layers.Layer):
    def __init__(self, two_pass, **kwargs):
        super().__init__(**kwargs)
        self.two_pass = two_pass

    def call(self, x):
        mean = tf.reduce_mean(x, -1, keepdims=True)
        if self.two_pass:
            variance = tf.reduce_mean(tf.square(x - mean), -1, keepdims=True)
        else:
            variance = tf.reduce_mean(tf.square(x), -1, keepdims=True) - tf.square(mean)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5)


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((16,)),
                Norm(fixed, name="norm"),
                keras.layers.Dense(16, activation="relu", name="hidden"),
                keras.layers.Dense(1, name="head"),
            ]
        )
    batches = []
    for _ in range(STEPS):
        z = rng.normal(size=(64, 16))
        z = (z - z.mean(1, keepdims=True)) / z.std(1, keepdims=True)
        batches.append(((1500 + 0.5 * z).astype("float32"), z[:, :1].astype("float32")))
    return Case(model, mse, keras.optimizers.Adam(0.03), batches, fixed, "norm", "forward")
