"""Both factors of a low-rank adapter start at zero, and the gradient of each is a product with the
other.

Source: https://github.com/KU-VGI/LFS-GAN/issues/2
Culprit: layer `adapter`, the initial `down` and `up` and the gradient of their MatMul. Pass:
  backward. All in float32.
Symptom: neither factor ever moves; the loss stalls at 0.63 (fixed: 0.008).
Fix: start one factor at random.
"""

import keras
import tensorflow as tf

from tests.cases.case import Case, mse, regression, seeded


class Adapter(keras.layers.Layer):
    """A frozen projection plus a trained low-rank correction."""

    def __init__(self, initializer, **kwargs):
        super().__init__(**kwargs)
        self.base = self.add_weight(
            shape=(8, 4), initializer="glorot_uniform", trainable=False, name="base"
        )
        self.down = self.add_weight(shape=(8, 2), initializer=initializer, name="down")
        self.up = self.add_weight(shape=(2, 4), initializer="zeros", name="up")

    def call(self, x):
        return tf.matmul(x, self.base) + tf.matmul(tf.matmul(x, self.down), self.up)


def build(fixed):
    with seeded("float32") as rng:
        model = keras.Sequential(
            [
                keras.Input((8,)),
                Adapter("glorot_uniform" if fixed else "zeros", name="adapter"),
                keras.layers.Dense(1, name="head"),
            ]
        )
    return Case(
        model,
        mse,
        keras.optimizers.Adam(0.03),
        regression(rng, steps=60),
        fixed,
        "adapter",
        "backward",
    )
